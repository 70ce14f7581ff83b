"""How far a checkpoint has moved from the policy that its run started from."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from grpoflow.core.records import Completion, Floats, Group
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import ArmStore
from grpoflow.store.seals import Check
from grpoflow.study.setups import Setup

if TYPE_CHECKING:
    from torch import Tensor

    from grpoflow.core.interfaces import Adapter

#: The positions whose whole distributions are held at once.
_POSITIONS = 256


class Forgetting:
    """KL(checkpoint ‖ start) at temperature 1, in nats a token, along the checkpoint's own completions.

    Each position's KL is summed over the whole vocabulary, so it needs no random sample and holds for greedy ones too.
    """

    def __init__(self, arm: ArmStore, seed: int, shared: Shared) -> None:
        self._arm, self._run, self._config, self._shared = arm, arm.run(seed), arm.config_of(seed), shared

    def measure(self, setup: Setup, groups: Sequence[Group], step: int) -> Floats:
        """Each completion's mean over its tokens. `setup` is that of the task or the suite whose prompts these are."""
        if not step:
            return np.zeros(sum(len(group.completions) for group in groups))
        from grpoflow.models.fetch import locate
        from grpoflow.models.renderer import Renderer

        adapter, model, _ = self._policy
        adapter.load(model, self._run.stored_weights(step).require(Check.BYTES))
        renderer = Renderer(locate(self._arm.store, setup.model), setup.task, setup.loading.trust_remote_code)
        prompts, divergence = renderer.render([group.example for group in groups]), functools.cache(self._divergence)
        pairs = zip(prompts, groups, strict=True)
        return np.array([divergence(*_tokens(ids, said)) for ids, group in pairs for said in group.completions])

    @functools.cached_property
    def _policy(self) -> tuple["Adapter", Any, dict[str, "Tensor"]]:
        """The adapter, the model, and the trainable weights of step 0."""
        from grpoflow.adapters import build_adapter
        from grpoflow.adapters.base import trainable
        from grpoflow.models.device import require_gpu
        from grpoflow.models.fetch import locate
        from grpoflow.models.loading import load_base

        config, start = self._config, self._run.stored_weights(0).require(Check.BYTES)
        require_gpu(config.resources)
        source = locate(self._arm.store, config.model)
        adapter = build_adapter(config.adapter, source.revision, self._arm.store.study.code, start)
        model = adapter.build(load_base(source, config.train, self._shared)).eval()
        adapter.load(model, start)
        return adapter, model, {name: weight.detach().clone() for name, weight in trainable(model).items()}

    def _divergence(self, tokens: tuple[int, ...], written: tuple[bool, ...]) -> float:
        import torch

        from grpoflow.models.positions import prompt_lengths

        _, model, start = self._policy
        ids, prompt = torch.tensor([tokens[:-1]], device=model.device), written.index(True)
        own_T = torch.tensor(written[prompt:], device=model.device)
        given = {"input_ids": ids, "use_cache": False, "logits_to_keep": len(own_T)}
        with torch.no_grad(), prompt_lengths(ids.new_tensor([[prompt]])):
            now, before = (
                output.logits[0, -len(own_T) :][own_T].split(_POSITIONS)
                for output in (model(**given), torch.func.functional_call(model, start, kwargs=given))
            )
        total = 0.0
        for ours, theirs in zip(now, before, strict=True):
            ours_TV, theirs_TV = ours.float().log_softmax(dim=1), theirs.float().log_softmax(dim=1)
            total += float((ours_TV.exp() * (ours_TV - theirs_TV)).sum())
        return total / sum(written)


def _tokens(prompt: tuple[int, ...], said: Completion) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """A rollout's tokens, and which of them the policy wrote."""
    if said.episode:
        return said.episode.token_ids, said.episode.loss_mask
    return (*prompt, *said.token_ids), (False,) * len(prompt) + (True,) * len(said.token_ids)
