"""From a study file to a `Study`, or to one message that says what is wrong with it."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grpoflow.config.comparison import ComparisonConfig, Contrast
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm, StudyFile
from grpoflow.errors import suggest
from grpoflow.study.arms import Arms, read_arms
from grpoflow.study.document import Document, KeyPath, missing_file, read_document
from grpoflow.study.inputs import Inputs
from grpoflow.study.layers import flattened
from grpoflow.study.messages import describe_error
from grpoflow.study.passthrough import check_passthrough
from grpoflow.study.plan import api_judges, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.study.starts import read_starts
from grpoflow.study.sweeps import overlay
from grpoflow.study.yardsticks import Entrant, measured_alike, split_eval_task
from grpoflow.system.usercode import definition_of

MAX_BASES = 10


def load_study(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """Read and check a study. Paths in it are relative to the working directory."""
    document = _with_bases(path)
    data = overlay(document.data, overrides or {})
    try:
        top = StudyFile.model_validate(split_eval_task(data)[0])
    except ValidationError as errors:
        raise document.error(*describe_error(errors.errors()[0])) from None
    found = read_arms(top, data, document)
    top = _with_seeds_of_checkpoints(top, found, document)
    _check_seeds(top, bool(found.sweeps), document)
    declared, borrowed = _borrowed_arms(top, found, document)
    entrants, sweeps = found.entrants | borrowed, found.sweeps
    families = {name: each.family for name, each in entrants.items()}
    first, *others = top.arms
    contrasts = declared or [Contrast(arm=name, baseline=first) for name in others]
    _check_contrasts(contrasts, {name: each.settings for name, each in entrants.items()}, families, document)
    pairs = [(contrast.arm, contrast.baseline) for contrast in contrasts]
    arms = measured_alike(entrants, pairs, found.top.settings, top.comparison, document)

    results = Path(top.results)
    inputs = Inputs(document, results)
    for name, arm in arms.items():
        check_passthrough(arm, families[name], document)
        inputs.add(families[name], arm)
    arms = {name: _with_columns(arm, inputs.code) for name, arm in arms.items()}
    comparison = _comparison(top.comparison, arms, bool(sweeps), document)
    starts = read_starts(arms, families, document, results)
    idle = [name for name, arm in arms.items() if arm.files and not (user_code(arm) or arm.command)]
    if idle and len(idle) == sum(bool(arm.files) for arm in arms.values()):
        raise document.arm_error(families[idle[0]], ("files",), "does nothing without a function or class of your own")
    return Study(
        source=path,
        place=os.path.relpath(path.resolve(), results.resolve()),
        results=results,
        seeds=top.seed_list,
        looks=[] if isinstance(top.seeds, list) else top.seeds.looks,
        tuning_seeds=top.tuning.seeds,
        common_store=Path(top.store).absolute() if top.store else None,
        arms=arms,
        written={
            name: list(flattened(each.settings.model_dump(exclude_unset=True))) for name, each in entrants.items()
        },
        sets_seeds="seeds" in top.model_fields_set,
        sweeps=sweeps,
        contrasts=contrasts,
        comparison=comparison,
        budget_usd=_budget(arms, document),
        rubrics=inputs.rubrics,
        judge_weights=inputs.judge_weights,
        code=inputs.code,
        helpers=inputs.helpers,
        files=inputs.files,
        starts=starts.policies,
        data_digests=inputs.data_digests | starts.digests,
        packages=inputs.packages,
        imported=inputs.imported,
        model_listings=inputs.model_listings,
        overrides=dict(overrides or {}),
        warnings=[*found.warnings, *starts.warnings],
    )


def _with_bases(path: Path, extending: tuple[Path, ...] = ()) -> Document:
    """A study file, laid over the one that it `extends`."""
    own = read_document(path)
    if not isinstance(name := own.data.get("extends"), str):
        return own
    if not Path(name).is_file():
        raise own.error(("extends",), f"{name}: {missing_file(Path(name))}")
    if Path(name).resolve() in (extending := (*extending, path.resolve())):
        raise own.error(("extends",), f"{name} leads back to this file")
    if len(extending) > MAX_BASES:
        raise own.error(("extends",), f"a study may build on at most {MAX_BASES} files")
    if "results" not in own.data:
        raise own.error(("extends",), f"needs `results` beside it, or this study would replace those of {name}")
    base = _with_bases(Path(name), extending)
    return replace(own, data=overlay(base.data, own.data), base=base)


def _with_seeds_of_checkpoints(top: StudyFile, found: Arms, document: Document) -> StudyFile:
    """Runs are paired by seed, so an arm with `checkpoints` needs one for each."""
    for entrant in (each for each in found.entrants.values() if each.settings.checkpoints):
        given = sorted(map(int, entrant.settings.checkpoints or ()))
        if "seeds" not in top.model_fields_set:
            top = top.model_copy(update={"seeds": given})
        if lacking := [seed for seed in top.seed_list if seed not in given]:
            reason = f"has no folder for seed {lacking[0]}, and runs are paired by the seeds {top.seed_list}"
            raise document.arm_error(entrant.family, ("checkpoints",), reason)
        if unused := [seed for seed in given if seed not in (*top.seed_list, *top.tuning.seeds)]:
            found.warnings.append(
                f"{entrant.family}: the checkpoints of {unused} are not among `seeds`, and are left out"
            )
    return top


def _with_columns(arm: Arm, code: Mapping[str, str]) -> Arm:
    """The data's other columns are prepared only for an arm whose method asks for them."""
    definitions = (definition_of(function.kind, code) for function in arm.train.functions.values())
    named = {each.arg for found in definitions if found for each in (*found.args.args, *found.args.kwonlyargs)}
    return arm.changed({"train.keep_columns": True}) if "columns" in named else arm


def _comparison(
    given: ComparisonConfig, arms: dict[str, Arm], has_sweeps: bool, document: Document
) -> ComparisonConfig:
    """With its main metric, and with the direction of each of the user's penalties."""
    setups = list(map(Setup.measuring, arms.values()))
    metric, known = given.metric or setups[0].task.METRIC, {name for setup in setups for name in setup.metrics}
    named = given.model_dump(include={"metric", "quality_metric"}, exclude_defaults=True)
    places = {(key,): name for key, name in named.items()} | {("better", name): name for name in given.better}
    for place, name in places.items():
        is_in_suite = place[0] == "better" and any(each.endswith(f"/{name}") for each in known)
        if not (is_in_suite or any(name == each or name.startswith(f"{each}/") for each in known)):
            raise document.error(("comparison", *place), f"no arm measures {name!r}; {suggest(name, known)}")
    only_on_test = metric == "kl" or any(metric.partition("/")[0] in arm.eval.suites for arm in arms.values())
    if only_on_test and (has_sweeps or any(arm.eval.select == "best" for arm in arms.values())):
        reason = "is measured on test prompts only, and a sweep or eval.select: best must choose on validation"
        raise document.error(("comparison", "metric"), f"{metric} {reason}")
    weights = [pair for arm in arms.values() for each in Setup.all_of(arm) for pair in each.task.channels.items()]
    penalties = {name for name, weight in weights if weight < 0} - {name for name, weight in weights if weight > 0}
    better = dict.fromkeys(sorted(penalties), "lower") | given.better
    return given.model_copy(update={"metric": metric, "better": better})


def _check_seeds(top: StudyFile, has_sweeps: bool, document: Document) -> None:
    for key, seeds in ((("seeds",), top.seed_list), (("tuning", "seeds"), top.tuning.seeds)):
        if len(set(seeds)) < len(seeds):
            raise document.error(key, "lists a seed twice")
    if top.tuning.seeds and not has_sweeps:
        raise document.error(("tuning", "seeds"), "does nothing without a sweep")
    if has_sweeps and not (top.tuning.seeds or isinstance(top.seeds, list)):
        reason = "with a range of seeds, a sweep's best arm must be chosen first; add tuning: {seeds: [101, 102]}"
        raise document.error(("seeds",), reason)
    if both := sorted(set(top.tuning.seeds) & set(top.seed_list)):
        raise document.error(
            ("tuning", "seeds"), f"{both[0]} is also among `seeds`, and the comparison needs fresh ones"
        )


def _borrowed_arms(top: StudyFile, own: Arms, document: Document) -> tuple[list[Contrast], dict[str, Entrant]]:
    """The contrasts, and the arms of other studies that they name. `other.yaml:e0` becomes the arm `other.e0`.

    Such an arm has the other study's settings, and so its keys, under which the common store has its runs. It is
    evaluated as this study says.
    """
    contrasts, borrowed = [], dict[str, Entrant]()

    def borrow(other: Study, name: str, place: KeyPath) -> str:
        if name not in other.arms:
            raise document.error(place, f"{other.source} has no arm {name!r}; {suggest(name, other.arms)}")
        arm, here = other.arms[name], re.sub(r"[^A-Za-z0-9_.+-]", "_", f"{other.source.stem}.{name}")
        starts = {key: start for key, start in arm.starts.items() if start in other.arms}
        arm = arm.model_copy(update={key: borrow(other, start, place) for key, start in starts.items()})
        kept = {key: getattr(arm.eval, key) for key in ("every", "select", "engine")}
        entrant = Entrant(arm.changed({"eval": top.eval.model_copy(update=kept)}), here, own.top.eval_task)
        if here in own.entrants or borrowed.setdefault(here, entrant) != entrant:
            raise document.error(place, f"would be named {here} here, as another arm is")
        return here

    for index, contrast in enumerate(top.contrasts):
        sides = contrast.model_dump()
        for role, (file, _, name) in ((role, side.rpartition(":")) for role, side in sides.items()):
            place = ("contrasts", str(index), role)
            if not file:
                continue
            if not Path(file).is_file():
                raise document.error(place, f"{file}: {missing_file(Path(file))}")
            other = load_study(Path(file), {"contrasts": []})
            theirs = other.common_store or other.results / "store"
            if theirs.resolve() != Path(top.store or f"{top.results}/store").resolve():
                raise document.error(place, f"its runs are in another store; set store: {os.path.relpath(theirs)}")
            sides[role] = borrow(other, name, place)
        contrasts.append(Contrast(**sides))
    return contrasts, borrowed


def _check_contrasts(
    contrasts: list[Contrast], arms: dict[str, Arm], families: dict[str, str], document: Document
) -> None:
    """Either side may be a sweep, which stands for its best arm."""
    known = {*arms, *families.values()}
    for index, contrast in enumerate(contrasts):
        sides = []
        for role, name in contrast.model_dump().items():
            if name not in known:
                raise document.error(("contrasts", str(index), role), f"no arm {name!r}; {suggest(name, known)}")
            sides += [arm for own, arm in arms.items() if name in (own, families[own])]
        if any(arm.reward.darling for arm in sides) and any(
            arm.train.steps and not arm.train.is_supervised and arm.train.estimator != "dr_grpo" for arm in sides
        ):
            reason = f"{contrast.arm} against {contrast.baseline}: Darling's advantages are centred and not divided"
            raise document.error(("contrasts", str(index)), f"{reason}, so both need train.advantage: dr_grpo")


def _budget(arms: dict[str, Arm], document: Document) -> float | None:
    """The study's one budget, after checking that every paid call can be counted against it."""
    judges = {
        (name, *key): judge
        for name, arm in arms.items()
        for key, judge in ((("judge",), arm.judge), (("eval", "judge"), arm.eval.judge))
        if isinstance(judge, ApiJudgeConfig) and judge in api_judges(arm)
    }
    budget = next((judge.budget_usd for judge in judges.values() if judge.budget_usd is not None), None)
    prices: dict[tuple[str, str], object] = {}
    for (name, *key), judge in judges.items():
        if judge.budget_usd not in (None, budget):
            reason = f"a study has one budget, and another judge sets it to {budget}"
            raise document.arm_error(name, (*key, "budget_usd"), reason)
        if budget is not None and judge.prices is None:
            reason = "budget_usd needs price_in and price_out to count by, on every API judge"
            raise document.arm_error(name, (*key, "price_in"), reason)
        if judge.prices and prices.setdefault((judge.source, judge.model), judge.prices) != judge.prices:
            raise document.arm_error(name, (*key, "price_in"), f"{judge.model} has other prices elsewhere")
    return budget
