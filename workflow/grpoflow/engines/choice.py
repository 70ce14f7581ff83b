"""Which engine a setting comes to, and building it."""

import logging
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
from grpoflow.core.interfaces import Adapter, Engine
from grpoflow.errors import UserError

if TYPE_CHECKING:
    from grpoflow.models.fetch import Pretrained

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """An engine's kind, never `auto`, and why it was taken."""

    kind: str
    reason: str


@dataclass(frozen=True)
class Setting:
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
    ) -> "Setting":
        """An arm's policy: the trainer's if there is a `scratch`, and else its checkpoints."""
        longest = arm.task.max_prompt_tokens + arm.train.max_tokens
        longest = min(longest, context or longest)
        return cls(source, arm.train, model, longest, log_file, adapter, arm.adapter, scratch, scratch is not None)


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


def choose(config: EngineConfig, obstacle: str | None, has_gpu: bool) -> Choice:
    """Settle `auto`. `obstacle` is why vLLM could not sample the policy."""
    if config.kind != "auto":
        return Choice(config.kind, "the study asks for it")
    if obstacle:
        return Choice("torch", obstacle)
    if not has_gpu:
        return Choice("torch", "there is no GPU")
    if not find_vllm(config):
        return Choice("torch", "vLLM is not installed")
    return Choice("vllm", "there is a GPU, and vLLM can serve the adapter")


def build_engine(config: EngineConfig, choice: Choice, setting: Setting) -> Engine:
    """The chosen engine. The caller closes it."""
    log.info("engine: %s, because %s", choice.kind, choice.reason)
    if choice.kind == "torch":
        from grpoflow.engines.torch_engine import TorchEngine

        return TorchEngine(setting.model(), setting.adapter, config.batch_size, config.cuda_graphs)
    from grpoflow.engines.vllm_engine import VllmEngine

    return VllmEngine(config, setting)
