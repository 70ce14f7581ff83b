"""What judging will cost, before any call is made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from grpoflow.config.judges import ApiJudgeConfig, JudgeConfig
from grpoflow.config.rubric import Rubric
from grpoflow.config.settings import Arm
from grpoflow.config.study import Study

CHARS_PER_TOKEN = 4
PROMPT_TOKENS = 50
REPLY_TOKENS = 60

ASSUMPTIONS = (
    f"every completion passes the gates and runs to train.max_tokens; prompts of {PROMPT_TOKENS} tokens; "
    f"{CHARS_PER_TOKEN} characters of rubric per token; replies of {REPLY_TOKENS} tokens (at most, of "
    "judge.max_tokens); no retries and no cache hits"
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


def input_tokens(messages: Iterable[Mapping[str, str]]) -> int:
    """Roughly how many tokens some messages hold."""
    return sum(len(message["content"]) for message in messages) // CHARS_PER_TOKEN


def call_usd(judge: ApiJudgeConfig, tokens_in: int, tokens_out: int) -> float | None:
    """The price of one call."""
    return None if judge.prices is None else (tokens_in * judge.prices[0] + tokens_out * judge.prices[2]) / 1e6


def planned_calls(study: Study, name: str, steps: int, checkpoints: int) -> list[Calls]:
    """The calls of so many training steps and evaluated checkpoints of one arm."""
    arm = study.arms[name]
    judges = {view.judge.model_dump_json(): view.judge for view in arm.opinions.values()}
    samples = checkpoints * arm.eval.prompts * arm.eval.samples
    wanted = [("train", arm.judge, steps * arm.train.completions)]
    wanted += [("eval", judge, samples) for judge in judges.values()]
    return [Calls(name, stage, judge, count, *_usd(study, arm, judge)) for stage, judge, count in wanted]


def study_calls(study: Study) -> list[Calls]:
    """The calls of a whole study. The untrained model is judged once for all the arms that share it."""
    calls, starts = [], []
    for name, arm in study.arms.items():
        start = (arm.model, arm.task, arm.eval, arm.judge, arm.eval_temperature, arm.train.max_tokens)
        trained = len(study.seeds) * (len(arm.eval_steps(arm.train.steps)) - 1)
        calls += planned_calls(study, name, len(study.seeds) * arm.train.steps, trained + (start not in starts))
        starts.append(start)
    return calls


def total_usd(parts: Iterable[tuple[int, float | None]]) -> float | None:
    """The sum of (count, dollars each), or None if a price is missing."""
    amounts = [None if usd is None else count * usd for count, usd in parts if count]
    return None if None in amounts else sum(filter(None, amounts), 0.0)


def _usd(study: Study, arm: Arm, judge: JudgeConfig) -> tuple[float | None, float | None]:
    if not isinstance(judge, ApiJudgeConfig):
        return 0.0, 0.0
    tokens = input_tokens(Rubric(study.rubric_of(judge)).messages("", "")) + PROMPT_TOKENS + arm.train.max_tokens
    return call_usd(judge, tokens, min(REPLY_TOKENS, judge.max_tokens)), call_usd(judge, tokens, judge.max_tokens)
