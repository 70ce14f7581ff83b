"""Samples a group of completions for each prompt, in training and in evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpoflow.config.hashing import derive_seed
from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Completion, Example, Group, Policy, Request, Sample, Sampling
from grpoflow.models.renderer import Renderer


@dataclass(frozen=True)
class Drawn:
    """A group, and the tokens behind it."""

    group: Group
    prompt_ids: tuple[int, ...]
    samples: list[Sample]


@dataclass(frozen=True)
class GroupSampler:
    """An engine, with the settings that stay the same from call to call."""

    engine: Engine
    renderer: Renderer
    size: int
    max_tokens: int
    temperature: float

    def draw(
        self,
        examples: Sequence[Example],
        policy: Policy,
        *occasion: object,
        finished: Callable[[Example, Completion], None] | None = None,
    ) -> list[Drawn]:
        """Each sample's seed comes from `occasion`, its prompt's id and its index, which pairs the arms."""
        prompts = self.renderer.render(examples)
        requests = [
            Request(ids, derive_seed(*occasion, example.id, index))
            for example, ids in zip(examples, prompts, strict=True)
            for index in range(self.size)
        ]
        sampling = Sampling(self.max_tokens, self.temperature, self.renderer.stop_ids)
        done: dict[int, tuple[Sample, Completion]] = {}
        for sample in self.engine.generate(requests, policy, sampling):
            done[sample.index] = sample, self.renderer.completion(sample)
            if finished:
                finished(examples[sample.index // self.size], done[sample.index][1])
        chunks = [
            [done[row] for row in range(start, start + self.size)] for start in range(0, len(requests), self.size)
        ]
        return [
            Drawn(Group(example, [completion for _, completion in chunk]), ids, [sample for sample, _ in chunk])
            for example, ids, chunk in zip(examples, prompts, chunks, strict=True)
        ]
