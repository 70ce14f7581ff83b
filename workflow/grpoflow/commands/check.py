"""`grpoflow check`."""

from grpoflow.commands.terminal import print_table
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.core.secrets import take_secret
from grpoflow.core.store import Store
from grpoflow.judge.estimate import ASSUMPTIONS, study_calls, total_usd
from grpoflow.pipeline.preflight import preflight
from grpoflow.pipeline.prepare import sized
from grpoflow.report.cost import dollars


def check(store: Store) -> None:
    """Say what a study would do. Nothing is written, and no judge is called."""
    preflight(store)
    store, counts = sized(store, sparing=True)
    study = store.study
    print(f"{study.source} is valid: {len(study.runs)} runs, with results in {study.results}.\n")
    print_table(
        ("arm", "seeds", "model", "prompts (train/validation/test)", "steps", "evaluated at", "reward"),
        (
            (
                name,
                ", ".join(map(str, study.seeds)),
                arm.model,
                "/".join(map(str, counts[name].values())) if name in counts else "on the Hub",
                arm.train.steps,
                ", ".join(map(str, arm.eval_steps(arm.train.steps))),
                " + ".join(f"{weight:g} {channel}" for channel, weight in arm.weights.items() if weight),
            )
            for name, arm in study.arms.items()
        ),
    )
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
    most = total_usd((calls.count, calls.most_usd) for calls in planned)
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
