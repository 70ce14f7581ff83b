"""`grpoflow preview`."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from grpoflow.adapters import build_adapter
from grpoflow.commands.terminal import print_table
from grpoflow.core.records import Completion, Example, Group, WeightsVersion
from grpoflow.explain.preview import Preview, preview
from grpoflow.explain.probes import Script, Turns
from grpoflow.judge import Caller
from grpoflow.judge.interface import Remembering
from grpoflow.models.fetch import locate
from grpoflow.models.renderer import Renderer
from grpoflow.pipeline.preflight import require_budget
from grpoflow.pipeline.screening import training_examples
from grpoflow.planning.shared import Shared
from grpoflow.report.wording import figure
from grpoflow.rollouts.sampler import Draw, Sampler, draw
from grpoflow.rollouts.start import sample_start
from grpoflow.scoring import build_task, judge_of
from grpoflow.store.layout import ArmStore, Store
from grpoflow.system import gpus
from grpoflow.system.workspace import Workspace, seed_global_generators

#: Unless told otherwise it samples about this many tokens for an arm, of between so many prompts.
_TOKENS, _FEWEST_PROMPTS, _MOST_PROMPTS = 4000, 4, 16
_SHOWN_CHARACTERS = 300


def show_preview(store: Store, names: Sequence[str], prompts: int | None, as_json: bool) -> None:
    """Only paid calls leave a trace, in the study's ledger and cache. Arms that sample alike share their samples."""
    require_budget(store)
    gpus.use(gpus.visible(), 1)
    with Shared() as shared:
        for arm in map(store.arm, names):
            with Workspace(arm.name).entered():
                found = _preview(arm, prompts, shared)
            if as_json:
                print(json.dumps(asdict(found)), flush=True)
            else:
                _print(found)


def _preview(arm: ArmStore, prompts: int | None, shared: Shared) -> Preview:
    store, setup, train, caller = arm.store, arm.setup, arm.config.train, Caller("preview", arm.name)

    def open_judge() -> "closing[Any]":
        judge = judge_of(store, setup, caller, shared)
        assert judge
        judge.probe()
        return closing(Remembering(judge))  # each probe is scored beside the same real completions

    scale = store.study.sets_scale(setup) and store.specs.anchor(setup, train.temperature).key
    judge = shared.opened(("preview", setup.judge.model_dump_json(), scale), open_judge) if setup.uses_judge else None
    task = build_task(store, setup, judge, caller, shared, max(1, train.steps), training_examples)
    renderer = Renderer(locate(store, setup.model), setup.task, train.trust_remote_code, shared)
    sampler = Sampler.of(store.study, setup, renderer, train.group_size, train, arm.config.engine.batch_size, shared)
    count = prompts or min(_MOST_PROMPTS, max(_FEWEST_PROMPTS, _TOKENS // (train.group_size * setup.policy_tokens)))
    of_start = (arm.config.init_from, train.dtype, train.load_in_4bit, count, sampler.size, sampler.sampling)
    key = (store.data(setup).spec.key, setup.model, setup.task.model_dump_json(exclude={"reward"}), *of_start)
    groups = shared.once(key, lambda: _sample(arm, sampler, count))

    def perform(scripts: Sequence[tuple[Example, Turns]]) -> list[Completion]:
        players = ((replace(sampler, size=1, engine=Script(renderer, turns)), each) for each, turns in scripts)
        drawn = draw([Draw(player, [example], WeightsVersion(0), ("probe",)) for player, example in players])
        return [each.groups()[0].group.completions[0] for each in drawn]

    seed_global_generators("preview")
    return preview(arm.name, arm.config, task, groups, perform)


def _sample(arm: ArmStore, sampler: Sampler, count: int) -> list[Group]:
    """Groups of the first training prompts by id."""
    store, config = arm.store, arm.config
    start = arm.start(config.init_from, store.study.seeds[0]) if config.init_from else None
    if start and not start.is_dir():
        print(
            f"{arm.name} is previewed on the base model, since {config.init_from} has no result yet.", file=sys.stderr
        )
        start = None
    source = locate(store, config.model)
    adapter = build_adapter(config.adapter, source.revision, store.study.code, start) if start else None
    return sample_start(
        source, arm.setup, sampler, training_examples(store, arm.setup)[:count], "preview", adapter, start
    )


def _print(found: Preview) -> None:
    print(
        f"{found.arm}: {found.signal_share:.0%} of groups give a signal, "
        f"and {found.truncated:.0%} of completions are truncated."
    )
    if found.correlations:
        print(
            "Advantage correlates with", ", ".join(f"{name} {value:+.2f}" for name, value in found.correlations.items())
        )
    for label, row in (("Best", found.best), ("Worst", found.worst)):
        prompt, text = (
            json.dumps(str(row[key])[:_SHOWN_CHARACTERS], ensure_ascii=False) for key in ("prompt", "completion")
        )
        print(f"{label}, with a reward of {figure(row['reward'])}, for {prompt}:\n  {text}")
    print_table(
        ("probe", "reward", "beats its group's median", "paid"),
        ((each.name, figure(each.reward), f"{each.wins:.0%}", "PAID" if each.paid else "") for each in found.probes),
    )
    paid = ", ".join(each.name for each in found.probes if each.paid)
    print(
        f"{found.arm} pays {paid or 'no probe'} above the median real completion, "
        f"whose reward is {figure(found.median_reward)}.\n"
    )
