"""The sample stage: completions of held-out prompts from each evaluated checkpoint of a cohort's runs."""

import logging
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpoflow.cohort import Cohort, Member
from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Group, WeightsVersion
from grpoflow.engines.orders import Batcher
from grpoflow.planning.shared import Shared
from grpoflow.store.artifact import Artifact, State
from grpoflow.store.formats import describe_damage
from grpoflow.store.layout import Samples
from grpoflow.store.seals import Check
from grpoflow.study.plan import vllm_obstacle
from grpoflow.system.locks import claim

if TYPE_CHECKING:
    from grpoflow.rollouts.sampler import Draw, Drawn, Sampler

log = logging.getLogger(__name__)


def sample(cohort: Cohort, only: Collection[tuple[str, int]] | None = None) -> None:
    """In each round every run draws one of its files, and all as one batch. `only` names some by split and step.

    A file is drawn by the first run to reach it, here or in another job, so the untrained model is sampled once.
    """
    runs = []
    for member in cohort.unfinished():
        with member.working():
            wanted = {
                what: own for what, own in member.arm.samples(member.seed).items() if only is None or what in only
            }
            runs.append(_Evaluation(member, wanted, cohort.shared))
    while runs := [run for run in runs if not run.member.is_over]:
        with ExitStack() as leases:
            draws: dict[tuple[_Evaluation, tuple[str, int]], Draw] = {}
            for run in runs:
                with run.member.working():
                    if claimed := run.claim_next(leases, wait=run is runs[-1] and not draws):
                        draws[run, claimed] = run.draw_of(*claimed)
            if draws:
                from grpoflow.rollouts.sampler import draw

                for (run, claimed), drawn in zip(draws, draw(list(draws.values())), strict=True):
                    with run.member.working():
                        run.write(*claimed, drawn)


class _Evaluation:
    """One run's samples. One engine serves all its checkpoints, and starts only if there is something to sample."""

    def __init__(self, member: Member, wanted: Samples, shared: Shared) -> None:
        self.member, self._shared, self._run = member, shared, member.arm.run(member.seed)
        self._wanted = dict(sorted(wanted.items(), key=lambda item: item[0][1]))
        self._engine: tuple[str, Engine, Batcher] | None = None
        self._samplers: dict[str, Sampler] = {}

    def claim_next(self, leases: ExitStack, wait: bool) -> tuple[str, int] | None:
        """The split and step of a file that is to be drawn and is now held. The run ends when it has none left."""
        for what, samples in list(self._wanted.items()):
            with ExitStack() as held:
                if samples.state(Check.CHANGED) is not State.WHOLE and not claim(samples.folder, held, wait):
                    continue
                if (state := samples.state(Check.CHANGED)) is not State.WHOLE:
                    if state is State.DAMAGED:
                        log.warning("warning: %s, and is sampled again", describe_damage(samples.path))
                    leases.push(held.pop_all())
                    return what
            del self._wanted[what]
        if not self._wanted:
            self.member.end()
        return None

    def draw_of(self, split: str, step: int) -> "Draw":
        """What to sample for a file."""
        from grpoflow.rollouts.sampler import Draw

        arm, weights = self.member.arm, self._run.stored_weights(step).require(Check.BYTES)
        setup, data, own_split = arm.source(split)
        data.arrow.require(Check.CHANGED)
        examples = data.examples(own_split)[: setup.eval.most_prompts(own_split)]
        occasion = ("eval", None if arm.is_untrained(step) else self.member.seed, step)
        return Draw(self._sampler(split, weights), examples, WeightsVersion(step, weights), occasion)

    def write(self, split: str, step: int, drawn: "Drawn") -> None:
        """Store a file."""
        assert self._engine
        samples, groups = self._wanted.pop((split, step)), [asdict(each.group) for each in drawn.groups()]
        self.member.vouch_for(samples, [self.member.arm.config.model])
        for scores in self.member.arm.scores(samples, split).values():  # those of lost samples need not fit these
            scores.stored.discard()
        samples.write({"engine": self._engine[0], "seconds": drawn.seconds, "groups": groups})
        log.info("%s: sampled step %d on %d %s prompts", self.member.label, step, len(groups), split)

    def _sampler(self, split: str, weights: Path) -> "Sampler":
        from grpoflow.models.fetch import locate
        from grpoflow.models.renderer import Renderer
        from grpoflow.rollouts.sampler import Sampler

        arm, setup = self.member.arm, self.member.arm.source(split)[0]
        if (name := split if setup.is_suite else "") not in self._samplers:
            renderer = Renderer(
                locate(arm.store, setup.model), setup.task, setup.loading.trust_remote_code, self._shared
            )
            self._engine = self._engine or self._start_engine(weights, renderer.context)
            sizes = (setup.eval.samples, setup.eval, arm.config.eval_engine.batch_size)
            sampler = self._samplers[name] = Sampler.of(arm.store.study, setup, renderer, *sizes, self.member.stack)
            _, sampler.engine, sampler.batcher = self._engine
        return self._samplers[name]

    def _start_engine(self, weights: Path, context: int | None) -> tuple[str, Engine, Batcher]:
        from grpoflow.adapters import build_adapter
        from grpoflow.engines.build import build_for_run
        from grpoflow.engines.spec import EngineSpec, resolve_engine
        from grpoflow.models import loading
        from grpoflow.models.device import require_gpu
        from grpoflow.models.fetch import locate

        arm, study = self.member.arm, self.member.arm.store.study
        config = arm.config_of(self.member.seed)
        require_gpu(config.resources)
        self.member.watch()
        settings, reason = resolve_engine(
            arm.eval_engine(self._run), vllm_obstacle(config), loading.device().type == "cuda"
        )
        log.info("engine: %s, because %s", settings.kind, reason if config.eval.engine else "the run trained with it")
        source = locate(arm.store, config.model)
        adapter = build_adapter(config.adapter, source.revision, study.code, weights)
        log_file = study.results / "logs" / "vllm" / f"sample.{arm.name}-seed-{self.member.seed}.log"

        def load_model() -> Any:
            return adapter.build(loading.load_base(source, config.train, self._shared))

        spec = EngineSpec.of_policy(config, source, context, adapter, load_model, log_file)
        engine, batcher = build_for_run(settings, spec, self._shared)
        return settings.kind, self.member.stack.enter_context(closing(engine)), batcher


def read_groups(samples: Artifact) -> list[Group]:
    """What `sample` wrote."""
    return list(map(Group.from_record, samples.read()["groups"]))
