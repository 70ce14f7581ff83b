"""What judging will cost, before any call is made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from grpoflow.config.judges import ApiJudgeConfig, JudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.study.plan import ANCHOR_PROMPTS, ANCHOR_SAMPLES, evaluations
from grpoflow.study.resolved import Study
from grpoflow.study.rubric import Rubric
from grpoflow.study.setups import Setup

#: For each arm, the number of prompts in each split.
Counts = Mapping[str, Mapping[str, int]]

CHARS_PER_TOKEN = 4
PROMPT_TOKENS = 50
REPLY_TOKENS = 60

ASSUMPTIONS = (
    f"every completion passes the gates and runs to train.max_tokens; prompts of {PROMPT_TOKENS} tokens; "
    f"{CHARS_PER_TOKEN} characters of rubric per token; replies of {REPLY_TOKENS} tokens (at most, of "
    "judge.max_tokens); no retries and no cache hits; no refilled batches (at most, every refill)"
)


@dataclass(frozen=True)
class Calls:
    """Calls to one judge. The dollars are for one call, and None where there is no price."""

    arm: str
    stage: str
    judge: JudgeConfig
    count: int
    usd: float | None
    most_usd: float | None
    #: How many times `count` the calls can come to, when dropped groups are sampled again.
    most_rounds: int = 1


def input_tokens(messages: Iterable[Mapping[str, str]]) -> int:
    """Roughly how many tokens some messages hold."""
    return sum(len(message["content"]) for message in messages) // CHARS_PER_TOKEN


def call_usd(judge: ApiJudgeConfig, tokens_in: int, tokens_out: int) -> float | None:
    """The price of one call."""
    return None if judge.prices is None else (tokens_in * judge.prices[0] + tokens_out * judge.prices[2]) / 1e6


def planned_calls(study: Study, name: str, steps: int, prompts: int) -> list[Calls]:
    """The calls of so many training steps and evaluated prompts of one arm."""
    arm, train = study.arms[name], study.arms[name].train
    scorers = {each.judge.model_dump_json(): each for each in Setup.measuring(arm).scorers.values()}
    wanted = [
        (
            "train",
            Setup.of(arm),
            0 if train.is_supervised or arm.is_external else steps // train.iterations * train.completions,
        )
    ]
    wanted += [("eval", scorer, prompts * arm.eval.samples) for scorer in scorers.values()]
    rounds = {"train": 1 + train.max_refills, "eval": 1}
    return [
        Calls(name, stage, setup.judge, count, *_usd(study, setup), rounds[stage])
        for stage, setup, count in wanted
        if setup.uses_judge
    ]


def prompts_evaluated(arm: Arm, counts: Mapping[str, int], splits: Iterable[str]) -> int:
    """How many prompts evaluating on each of these splits takes, given their sizes."""
    return sum(min(counts[split], arm.eval.most_prompts(split) or counts[split]) for split in splits)


def study_prompts(study: Study, counts: Counts) -> dict[str, int]:
    """The prompts that evaluation takes in each arm. The untrained model is done once for the arms that share it."""
    prompts, starts = {}, []
    for name in counts:
        arm = study.arms[name]
        start = (arm.model, Setup.measuring(arm).eval, arm.judge)
        untrained = len(study.seeds_of(name)) if arm.init_from else start not in starts
        starts += [] if arm.init_from else [start]
        planned = evaluations(arm, arm.train.steps)
        splits = [split for split, step in planned for _ in range(len(study.seeds_of(name)) if step else untrained)]
        prompts[name] = prompts_evaluated(arm, counts[name], splits)
    return prompts


def study_calls(study: Study, counts: Counts) -> list[Calls]:
    """The calls of a whole study, given the sizes of each arm's splits."""
    return [
        calls
        for name, prompts in study_prompts(study, counts).items()
        for calls in planned_calls(study, name, len(study.seeds_of(name)) * study.own_steps(name), prompts)
    ] + _calls_for_tau(study, counts)


def _calls_for_tau(study: Study, counts: Counts) -> list[Calls]:
    """The verdicts on the untrained model that set `reward.tau`. Arms that sample and judge alike share them."""
    found = {}
    for name, setup in ((name, Setup.of(study.arms[name])) for name in reversed(list(counts))):
        if not study.arms[name].is_external and study.tau(setup) is None and isinstance(setup.judge, ApiJudgeConfig):
            alike = repr((setup.model, setup.task, setup.judge, setup.loading.temperature, setup.max_tokens))
            count = ANCHOR_SAMPLES * min(ANCHOR_PROMPTS, counts[name]["train"])
            found[alike] = Calls(name, "tau", setup.judge, count, *_usd(study, setup))
    return list(found.values())


def total_usd(parts: Iterable[tuple[int, float | None]]) -> float | None:
    """The sum of (count, dollars each), or None if a price is missing."""
    amounts = [None if usd is None else count * usd for count, usd in parts if count]
    return None if None in amounts else sum(filter(None, amounts), 0.0)


def _usd(study: Study, setup: Setup) -> tuple[float | None, float | None]:
    if not isinstance(judge := setup.judge, ApiJudgeConfig):
        return 0.0, 0.0
    tokens = input_tokens(Rubric(study.rubric_of(judge)).messages("", "")) + PROMPT_TOKENS
    tokens += setup.task.max_episode_tokens if setup.task.has_turns else setup.max_tokens
    return call_usd(judge, tokens, min(REPLY_TOKENS, judge.max_tokens)), call_usd(judge, tokens, judge.max_tokens)
