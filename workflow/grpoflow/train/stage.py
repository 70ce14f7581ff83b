"""The train stage: claims a cohort's runs, trains them and publishes them. A whole run is published without torch."""

import functools
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from grpoflow.cohort import Cohort, Member
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.engines.spec import resolve_engine
from grpoflow.environments.host import Host
from grpoflow.errors import UserError
from grpoflow.judge import Caller, Judge, build_judge
from grpoflow.planning.shared import Shared
from grpoflow.rewards.functions import demonstration
from grpoflow.scoring import judge_of
from grpoflow.store.formats import describe_damage
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.published import is_published
from grpoflow.store.seals import Check, Stored
from grpoflow.study.checkpoints import check_vocabulary, saved_policy
from grpoflow.study.plan import auto_obstacle, job_secrets
from grpoflow.system import gpus
from grpoflow.system.locks import claim
from grpoflow.system.usercode import load_named
from grpoflow.system.workspace import labelled_prints
from grpoflow.tasks.checked import sandbox_of
from grpoflow.train.command import run_command
from grpoflow.train.publish import publish

log = logging.getLogger(__name__)

_ANSWERS_MEASURED, _MOST_CUT = 2000, 0.05


def train(cohort: Cohort, dry: bool = False) -> None:
    """Bring each run to its end, and put its result where users look. If `dry`, only build its parts.

    A run that another job holds, or another run of its family here, is taken up in a further pass.
    """
    while waiting := sorted(
        cohort.unfinished(), key=lambda member: cohort.store.study.arms[member.arm.name].train.steps
    ):
        claimed: list[tuple[Member, Judge | None]] = []
        for member in waiting:
            with member.working():
                if not _is_whole(member) and not _claim(member, wait=member is waiting[-1] and not claimed):
                    continue
                member.stack.push(functools.partial(_publish, member))
                if _is_whole(member):  # perhaps by the job whose lease this one waited for
                    member.end()
                elif member.arm.config.is_external:
                    _take_in(member)
                else:
                    claimed.append((member, _take_up(member, cohort.shared)))
        if claimed and claimed[0][0].arm.config.resources.world_size > 1:
            _train_in_processes(claimed[0][0], dry)
        elif claimed:
            _train_here(claimed, cohort.shared, dry)


def _is_whole(member: Member) -> bool:
    return member.arm.run(member.seed).outcome.exists() and not member.arm.damage(member.seed, Check.BYTES)


def _publish(member: Member, failure: object, *_: object) -> None:
    if not failure and member.arm.run(member.seed).outcome.exists():
        publish(member.arm, member.seed)


def _claim(member: Member, wait: bool) -> bool:
    """Settle the run's engine, take its lease, and copy back whatever can be of what it has lost."""
    arm, seed = member.arm, member.seed
    run, notes = arm.run(seed), {}
    engine = arm.engine(run)
    if not run.has_begun:
        from grpoflow.models import loading

        here = (auto_obstacle(arm.config), loading.device().type == "cuda")
        (engine, reason), (auto, _) = (resolve_engine(e, *here) for e in (arm.config.engine, engine.of_kind("auto")))
        notes = {"engine_reason": reason, "auto_engine": auto.kind == engine.kind}
    arm = replace(arm, engine_kind=engine.kind)
    if not claim(arm.run(seed).family, member.stack, wait):
        return False
    member.arm, run = arm, arm.run(seed)
    run.note(**notes if arm.config.engine.is_auto or not run.has_begun else {})
    run.restore(arm.store.published(arm.name, seed) / "final", arm.store.study.results / arm.name / "final")
    log.info("engine: %s, because %s", engine.kind, run.notes.get("engine_reason", "the run began with it"))
    return True


def _take_up(member: Member, shared: Shared) -> Judge | None:
    """Make every check that needs no policy, so that none fails hours later. Returns the training judge."""
    arm, seed, study = member.arm, member.seed, member.arm.store.study
    run, final = arm.run(seed), arm.store.published(arm.name, seed) / "final"
    if run.outcome.exists():
        cause = describe_damage(arm.damage(seed, Check.BYTES)[0])
        log.warning("warning: %s; %s is rebuilt from its last good checkpoint", cause, member.label)
    if is_published(arm, seed) and not Stored(final).damage(Check.SIZES):
        log.warning("warning: the result that is in %s is kept in %s", final, run.set_aside(final))
    run.attempt_mark.touch()
    check_data(arm)
    arm.data.arrow.require(Check.CHANGED)
    _watch(member)
    for function in arm.config.train.functions.values():
        load_named(function.kind, study.code)
    if arm.config.resources.world_size == 1:  # otherwise each worker checks its own GPU
        _require_gpu(arm)
    if judge := _judge(member, shared):
        judge.probe()
    second = arm.measuring.scorers[""]
    if (
        second.uses_judge
        and isinstance(second.judge, ApiJudgeConfig)
        and not (judge and second.judge == arm.setup.judge)
    ):
        build_judge(arm.store, second.judge, Caller("eval", arm.name, seed), shared).probe()
    run.reopen()
    return judge


def _take_in(member: Member) -> None:
    """Store what another trainer has made, after running it if it is the arm's command."""
    from grpoflow.train.imported import import_policy

    arm, run = member.arm, member.arm.run(member.seed)
    run.attempt_mark.touch()
    run.reopen()
    if arm.config.checkpoints:
        import_policy(member, saved_policy(Path(arm.config.checkpoints[str(member.seed)])), 0.0)
    else:
        import_policy(member, *run_command(arm, member.seed))
    member.end()


def _watch(member: Member) -> None:
    """Note in the run what the user's code reads."""
    member.watch()
    member.workspace.on_reading_length = functools.cache(lambda: member.arm.run(member.seed).note(reads_length=True))


def _judge(member: Member, shared: Shared) -> Judge | None:
    judge = judge_of(member.arm.store, member.arm.setup, Caller("train", member.arm.name, member.seed), shared)
    return judge and member.stack.enter_context(closing(judge))


def _train_here(claimed: Sequence[tuple[Member, Judge | None]], shared: Shared, dry: bool) -> None:
    from grpoflow.train import distributed
    from grpoflow.train.collector import GatheringCollector, LocalCollector
    from grpoflow.train.loop import train_in_lockstep
    from grpoflow.train.requests import is_divided
    from grpoflow.train.run import TrainingRun

    local, runs = shared.opened("collector", lambda: closing(LocalCollector())), []
    for member, judge in claimed:
        with member.working():
            run = TrainingRun(member, judge, shared, local)
            if dry:
                if not distributed.rank():
                    print(f"The trainer builds, with {run.trainable_parameters:,} trainable parameters.")
                member.end()
                continue
            with run.working():
                run.advance(run.batch)
            runs.append(run)
    train_in_lockstep(runs, GatheringCollector(local) if runs and is_divided(runs[0].config) else local)


def _train_in_processes(member: Member, dry: bool) -> None:
    from grpoflow.train.launch import launch

    arm, resources = member.arm, member.arm.config.resources
    fresh = ArmStore(Store(arm.store.study, arm.store), arm.name, arm.engine_kind)
    with member.working():
        work = functools.partial(_in_worker, fresh, member.seed, dry)
        launch(work, resources.processes, job_secrets(arm.config, "train"), resources.nodes, arm.store.root)
        member.end()


def _in_worker(arm: ArmStore, seed: int, dry: bool) -> None:
    """A judge cannot be handed to another process, so the leader builds its own."""
    from grpoflow.train import distributed

    _require_gpu(arm)
    with labelled_prints(), Cohort(arm.store, [(arm.name, seed)]) as cohort:
        [member], judge = cohort.members, None
        member.arm = arm
        with member.working():
            if not distributed.rank():
                _watch(member)
                judge = _judge(member, cohort.shared)
        _train_here([(member, judge)], cohort.shared, dry)


def _require_gpu(arm: ArmStore) -> None:
    if gpus.allocated():
        from grpoflow.models.device import require_gpu

        require_gpu(arm.config.resources)


def check_data(arm: ArmStore) -> None:
    """Refuse data that cannot fill one step, a sandbox that this machine lacks, and code that does not load."""
    count, config = arm.data.record["counts"]["train"], arm.config
    if arm.was_misread:
        advice = f"delete {arm.data.folder} to train on the rows that `grpoflow data` shows"
        raise UserError(f"{config.task.data_name}: an older reader misread it, so no more is trained on that; {advice}")
    if arm.data.record["runs_code"]:
        sandbox_of(config.task).require()
    for setup in {each.task.model_dump_json(): each for each in (arm.setup, *arm.measuring.with_suites)}.values():
        if setup.task.has_turns:
            Host(arm.store.study, setup).close()
    if config.train.is_supervised and "train.max_tokens" not in arm.store.study.written.get(arm.name, ()):
        _refuse_cut_answers(arm)
    if config.teacher_model:
        _refuse_other_tokenizer(arm, config.teacher_model)
    if count < config.train.prompts_per_step:
        raise UserError(
            f"{arm.store.study.source}: train.prompts_per_step is {config.train.prompts_per_step}, "
            f"but {config.task.data_name} leaves only {count} training prompts"
        )


def _refuse_other_tokenizer(arm: ArmStore, teacher: str) -> None:
    """A teacher scores the policy's token ids, so each id must mean the same to both."""
    from grpoflow.models.fetch import locate
    from grpoflow.models.renderer import Renderer

    ours, theirs = (
        Renderer(locate(arm.store, name), None, arm.config.train.trust_remote_code).tokenizer.get_vocab()
        for name in (arm.config.model, teacher)
    )
    check_vocabulary(f"teacher: {teacher}", theirs, arm.config.model, ours)


def _refuse_cut_answers(arm: ArmStore) -> None:
    """SFT cuts an answer at `train.max_tokens`. A study that sets no length has not asked to learn from stumps."""
    from grpoflow.models.fetch import locate
    from grpoflow.models.renderer import Renderer

    config = arm.config
    renderer = Renderer(locate(arm.store, config.model), config.task, config.train.trust_remote_code)
    answers = [text for text in map(demonstration, arm.data.examples("train")) if text][:_ANSWERS_MEASURED]
    lengths = [len(renderer.reply_ids(text)) for text in answers]
    if (cut := sum(length > config.train.max_tokens for length in lengths)) > _MOST_CUT * len(lengths):
        raise UserError(
            f"{config.task.data_name}: {cut / len(lengths):.0%} of the answers are longer than the default "
            f"train.max_tokens of {config.train.max_tokens}, where SFT would cut them; set it, up to {max(lengths)}"
        )
