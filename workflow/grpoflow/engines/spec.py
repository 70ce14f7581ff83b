"""What an engine is to sample from, and which engine `auto` resolves to."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpoflow.config.adapters import AdapterConfig
from grpoflow.config.engines import EngineConfig
from grpoflow.config.settings import Arm
from grpoflow.config.training import TrainConfig
from grpoflow.core.interfaces import Adapter
from grpoflow.errors import UserError
from grpoflow.study.setups import Setup

if TYPE_CHECKING:
    from grpoflow.models.fetch import Pretrained


@dataclass(frozen=True)
class EngineSpec:
    """What an engine samples from."""

    source: "Pretrained"
    loading: TrainConfig
    #: Gives the model with its adapter. Evaluation loads it only for an engine that asks.
    model: Callable[[], Any]
    #: The most tokens of a prompt and its completion.
    longest: int
    log_file: Path
    #: None for a frozen model.
    adapter: Adapter | None = None
    adapter_config: AdapterConfig | None = None
    #: In training, a folder on the results' file system through which new weights are handed over.
    scratch: Path | None = None
    shares_gpu: bool = False
    #: The model's own limit on `longest`.
    context: int | None = None
    #: How many runs' adapters it serves at once.
    adapters: int = 1

    @staticmethod
    def longest_of(arm: Arm, context: int | None, training: bool) -> int:
        """The most tokens of one of an arm's prompts and its completion. Evaluation has its suites' too."""
        setups = [Setup.of(arm)] if training else Setup.measuring(arm).with_suites
        longest = max(each.rollout_tokens for each in setups)
        return min(longest, context or longest)

    @classmethod
    def of_policy(
        cls,
        arm: Arm,
        source: "Pretrained",
        context: int | None,
        adapter: Adapter,
        model: Callable[[], Any],
        log_file: Path,
        scratch: Path | None = None,
    ) -> "EngineSpec":
        """The spec of an arm's policy. Training gives `scratch`; evaluation, which loads checkpoints, does not."""
        training = scratch is not None
        longest = cls.longest_of(arm, context, training)
        return cls(source, arm.train, model, longest, log_file, adapter, arm.adapter, scratch, training, context)


def find_vllm(config: EngineConfig) -> Path | None:
    """The Python that runs vLLM. Links are not resolved, since that would leave its environment."""
    if config.python:
        found = shutil.which(config.python)
        return Path(found).absolute() if found else None
    return Path(sys.executable) if find_spec("vllm") else None


def require_vllm(config: EngineConfig) -> Path:
    """The Python that runs vLLM, which must be there."""
    if found := find_vllm(config):
        return found
    if config.python:
        raise UserError(f"engine.python: {config.python} is not a program")
    raise UserError(
        "engine: vLLM is not installed; install the vllm extra (pip install '.[vllm]'), or set engine.python"
    )


def resolve_engine(config: EngineConfig, obstacle: str | None, has_gpu: bool) -> tuple[EngineConfig, str]:
    """The settings with `auto` settled, and the reason. `obstacle` is why vLLM could not sample the policy."""
    if not config.is_auto:
        return config, "the study asks for it"
    obstacle = obstacle or (None if has_gpu else "there is no GPU")
    obstacle = obstacle or (None if find_vllm(config) else "vLLM is not installed")
    return config.resolved(not obstacle), obstacle or "there is a GPU, and vLLM can serve the adapter"
