"""A model that answers questions under given system prompts, and is never trained."""

import json
from collections.abc import Sequence

from grpoflow.config.tasks import FrozenConfig
from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Completion, Example, Request, Sampling, WeightsVersion
from grpoflow.models.renderer import Renderer
from grpoflow.system.hashing import derive_seed


class FrozenModel:
    """Each question has one seed, so that answers differ only by their system prompts."""

    def __init__(self, engine: Engine, renderer: Renderer, config: FrozenConfig) -> None:
        self._engine, self._renderer = engine, renderer
        self._sampling = Sampling(config.max_tokens, config.temperature, renderer.stop_ids)

    def respond(self, items: Sequence[tuple[str | None, str]]) -> list[Completion]:
        """Answer each (system prompt, question) in one batch. One that leaves no room to answer is truncated."""
        distinct = list(dict.fromkeys(items))
        prompts = self._renderer.render([self._chat(*item) for item in distinct])
        room = (self._renderer.context or 2**62) - self._sampling.max_tokens
        asked = [(item, ids) for item, ids in zip(distinct, prompts, strict=True) if len(ids) <= room]
        requests = [Request(ids, derive_seed("frozen", question)) for (_, question), ids in asked]
        samples = self._engine.generate(requests, WeightsVersion(0), self._sampling) if requests else ()
        answers = {asked[sample.index][0]: self._renderer.completion(sample) for sample in samples}
        return [answers.get(item, Completion("", truncated=True)) for item in items]

    def _chat(self, system: str | None, question: str) -> Example:
        """Special tokens are taken out of a system prompt, or it could open turns of its own."""
        tokens = [token.content for token in self._renderer.tokenizer.added_tokens_decoder.values() if token.special]
        for token in tokens:
            system = system and system.replace(token, " ")
        turns = [*([("system", system)] if system else []), ("user", question)]
        return Example("", question, json.dumps([{"role": role, "content": text} for role, text in turns]))
