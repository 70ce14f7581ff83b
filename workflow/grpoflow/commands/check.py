"""`grpoflow check`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from grpoflow.commands.memory import print_memory
from grpoflow.commands.terminal import print_table
from grpoflow.commands.trials import try_user_code
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.data.overlaps import overlaps, prepared_ids
from grpoflow.judge.estimate import ASSUMPTIONS, Counts, study_calls, total_usd
from grpoflow.pipeline.grouping import Grouping
from grpoflow.pipeline.preflight import preflight, require_budget
from grpoflow.pipeline.prepare import sized
from grpoflow.pipeline.screening import splits_of
from grpoflow.report.cost import dollars
from grpoflow.report.wording import count, setting
from grpoflow.stats.sequential import look_level
from grpoflow.store.layout import Store
from grpoflow.store.rounds import round_runs
from grpoflow.study.layers import differences
from grpoflow.study.plan import eval_steps
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system import gpus, machine
from grpoflow.system.secrets import take_secret


def check(store: Store, as_json: bool = False) -> None:
    """Say what a study would do. Nothing is written, and no judge is called."""
    preflight(store)
    require_budget(store)
    store, counts = sized(store, sparing=True)
    study = store.study
    with redirect_stdout(sys.stderr):  # so that the user's prints stay out of the JSON
        try_user_code(store)
    setups = [setup for arm in study.arms.values() for setup in Setup.all_of(arm)]
    if as_json:
        print(json.dumps(_plan(study, counts), indent=2))
        return
    up_to = "up to " if study.has_rounds else ""
    print(f"{study.source} is valid: {up_to}{len(study.runs)} runs, with results in {study.results}.\n")
    print_table(
        ("arm", "seeds", "model", "prompts (train/validation/test)", "steps", "evaluated at", "reward"),
        (
            (
                name,
                f"{study.looks[0]} to {study.looks[-1]}" if study.looks else ", ".join(map(str, study.seeds)),
                arm.model,
                "/".join(map(str, counts[name].values())) if name in counts else "on the Hub",
                *(("another trainer's", "start, result", None) if arm.is_external else _training(arm)),
            )
            for name, arm in study.arms.items()
        ),
    )
    _print_changes(study)
    for overlap in overlaps(store, _ids)[0]:
        print(f"{overlap}.")
    _print_jobs(store)
    print_memory(store)
    if study.looks:
        level = look_level(tuple(study.looks), len(study.contrasts))
        print(f"Each contrast is tested at {count(len(study.looks), 'look')} at most, each at a level of {level:.2g}.")
    if any(setup.is_suite and setup.uses_judge for setup in setups):
        print("The judge calls of eval.suites are not in the estimate. The budget does count them.")
    planned = study_calls(study, counts)
    if not planned:
        print("No judge is used, so the study costs $0.00 in calls.")
        return
    print_table(
        ("arm", "stage", "judge", "calls", "estimate"),
        (
            (
                calls.arm,
                calls.stage,
                calls.judge.model if isinstance(calls.judge, ApiJudgeConfig) else "embedded",
                f"{calls.count:,}",
                dollars(total_usd([(calls.count, calls.usd)])),
            )
            for calls in planned
        ),
    )
    estimate = total_usd((calls.count, calls.usd) for calls in planned)
    most = total_usd((calls.count * calls.most_rounds, calls.most_usd) for calls in planned)
    ceiling = f" (at most {dollars(most)})" if most else ""
    print(f"Judge calls: {sum(calls.count for calls in planned):,}. Estimated cost: {dollars(estimate)}{ceiling}.")
    print(f"Assumed: {ASSUMPTIONS if study.api_judges else 'every completion passes the gates'}.")
    if estimate is None:
        print("Set price_in and price_out on each API judge to get an estimate.")
    elif study.budget_usd is not None and estimate > study.budget_usd:
        print(f"The budget of {dollars(study.budget_usd)} is below the estimate, so the study may stop early.")
    for variable in sorted(study.secrets):
        if not take_secret(variable):
            print(f"${variable} is not set here, and the study will not start without it.")


def _training(arm: Arm) -> tuple[int, str, str]:
    reward = " + ".join(f"{weight:g} {channel}" for channel, weight in arm.reward_weights.items() if weight)
    return arm.train.steps, ", ".join(map(str, eval_steps(arm, arm.train.steps))), reward


def _plan(study: Study, counts: Counts) -> dict[str, Any]:
    planned = study_calls(study, counts)
    arms = {
        name: {"model": arm.model, "prompts": counts.get(name)}
        | (
            {"steps": None, "reward": None}
            if arm.is_external
            else {"steps": arm.train.steps, "reward": arm.reward_weights}
        )
        for name, arm in study.arms.items()
    }
    return {
        "valid": True,
        "results": str(study.results),
        "seeds": study.seeds,
        "runs": [{"arm": arm, "seed": seed} for arm, seed in study.runs],
        "arms": arms,
        "contrasts": [contrast.model_dump() for contrast in study.contrasts],
        "metric": study.comparison.metric,
        "judge_calls": sum(calls.count for calls in planned),
        "estimated_usd": total_usd((calls.count, calls.usd) for calls in planned),
        "budget_usd": study.budget_usd,
        "warnings": study.warnings,
    }


def _ids(store: Store, setup: Setup) -> dict[str, set[str]] | None:
    """Data that is not prepared is read here, unless it must first be downloaded."""
    if (found := prepared_ids(store, setup)) or store.downloads(setup.task):
        return found
    return {split: {row.id for row in rows} for split, rows in splits_of(store, setup, False).examples.items()}


def _print_jobs(store: Store) -> None:
    """How the runs would share jobs on this machine, or on the card that `resources.gpu_memory_gb` names."""
    arms = store.study.arms.values()
    if all(arm.resources.runs_per_job == 1 for arm in arms):
        return
    elsewhere = any(arm.resources.gpu_memory_gb for arm in arms) and not gpus.visible()
    rows = []
    for job in Grouping(store, None if elsewhere else machine.cores()).jobs(round_runs(store, 1)):
        seeds = {name: [str(seed) for arm, seed in job.runs if arm == name] for name, _ in job.runs}
        rows.append((job.name, "\n".join(f"{name}: {', '.join(own)}" for name, own in seeds.items()), job.reason))
    print_table(("job", "arms and seeds", "why"), rows)


def _print_changes(study: Study) -> None:
    """What each arm changes against its baseline. A sweep as the baseline stands for its nearest arm."""
    rows = []
    for contrast in study.contrasts:
        tested, baselines = (
            [
                name
                for name in study.arms
                if side == name or (name in study.sweeps and side == study.sweeps[name].family)
            ]
            for side in (contrast.arm, contrast.baseline)
        )
        for name in tested:
            changes = {baseline: differences(study.arms[name], study.arms[baseline]) for baseline in baselines}
            baseline = min(changes, key=lambda baseline: len(changes[baseline]))
            lines = [
                f"{key}: {_shown(before)} -> {_shown(after)}" for key, (before, after) in changes[baseline].items()
            ]
            rows.append((name, baseline, "\n".join(lines) or "nothing"))
    if rows:
        print_table(("arm", "baseline", "changes"), rows)


def _shown(value: object) -> str:
    return "unset" if value is None else setting(value)
