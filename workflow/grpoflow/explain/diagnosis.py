"""Whether a run has learned, and if not why, from its recorded steps."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from grpoflow.config.settings import Arm

History = Sequence[Mapping[str, Any]]

_LOW_ENTROPY = 0.05  # nats a token
_MOSTLY = 0.8
#: The gates of an answer that its verifier cannot read.
_UNREAD = ("no_answer", "syntax", "invalid", "no_json")
#: A third of the gap at which a run is stopped, and far more than rounding gives.
_LARGE_GAP = 0.03
#: While a run is under way, fewer steps than this say too little.
_FEWEST_STEPS = 5


def has_risen(history: History, weights: Mapping[str, float], errors: float) -> bool:
    """Whether some rewarded channel gained more than so many standard errors, from the first third to the last."""
    size = max(1, len(history) // 3)
    for name, weight in weights.items():
        first, last = ([s[name] for s in part if s.get(name) is not None] for part in (history[:size], history[-size:]))
        if first and last:
            noise = math.sqrt(sum(variance(values) / len(values) for values in (first, last) if len(values) > 1))
            if weight * (fmean(last) - fmean(first)) > abs(weight) * errors * noise:
                return True
    return False


def diagnose(history: History, arm: Arm, stopped: str | None = None, has_ended: bool = True) -> str | None:
    """Why a run's reward is flat or falling, as a word, the evidence and what to change. None if no cause shows."""
    if stopped and stopped.startswith("diverged"):
        cause = stopped.partition(": ")[2].partition("; ")[0]
        return f"mismatch: {cause}; {_SAME_ENGINE}" if "log-probabilities" in cause else f"diverged: {cause}; {_SLOWER}"
    if len(history) < (1 if has_ended else _FEWEST_STEPS) or arm.train.placebo or arm.is_external:
        return None
    recent, rate = history[-max(1, len(history) // 2) :], arm.adapter.LEARNING_RATE
    # Steps with no signal move nothing at any learning rate.
    moves = [step.get("weight_change", step["learning_rate"]) or 0 for step in history if step.get("tied_groups") != 1]
    reach = max(moves, default=math.inf) * arm.train.steps
    advice = f"raise train.learning_rate, whose default is {rate:g}"
    frozen = f"frozen: all its steps move a typical weight by at most {reach:.1g}; {advice}"
    if reach < rate / 100:
        return frozen
    if arm.train.is_supervised or (len(history) >= 6 and has_risen(history, arm.reward_weights, errors=2)):
        return None
    if arm.train.estimator == "none":  # it does not learn from the reward, so no fault of the reward is a cause
        return frozen if reach < rate else None
    if _mean(recent, "tied_groups") >= _MOSTLY or max(_mean(recent, "gate_truncated"), _unread(recent)) >= _MOSTLY:
        return cause_of_ties(recent, history[: -len(recent)])
    if reach < rate:
        return frozen
    if _mean(recent, "entropy") < _LOW_ENTROPY < history[0]["entropy"] / 2:
        return cause_of_ties(recent)
    if (gap := _mean(history, "logprob_gap")) > _LARGE_GAP and not arm.engine.restarts:
        return (
            f"mismatch: the sampler's and the learner's log-probabilities differ by {gap:.2f} a token; {_SAME_ENGINE}"
        )
    # The KL term pulls on a token by about beta times the log-ratio, whose typical size is the root of twice the KL.
    pull, push = arm.train.beta * math.sqrt(2 * max(0, _mean(recent, "kl"))), _mean(recent, "advantage_size")
    if push and pull > 0.1 * push and not arm.teacher:  # the pull towards a teacher is what the run learns from
        return f"kl: the KL term pulls back by {pull:.2g} a token, against advantages of {push:.2g}; lower train.beta"
    return None


_SLOWER = "lower train.learning_rate"
_SAME_ENGINE = "try engine.kind: torch, or train.float32_head"


def cause_of_ties(history: History, earlier: History = ()) -> str:
    """Why the groups of these steps gave no signal, and what to change. `earlier` steps led up to them."""
    before = [step["reward"] for step in earlier if step.get("reward") is not None]
    if (right := _mean(history, "correct")) > 0.5:
        return f"tied: the task is too easy, as {right:.0%} of answers are right; use harder prompts in task.data"
    if (entropy := _mean(history, "entropy")) < _LOW_ENTROPY:
        return f"collapsed: the policy writes one completion for each prompt (entropy {entropy:.2f}); {_SLOWER}"
    if (cut := max(_mean(history, "gate_truncated"), _mean(history, "truncated"))) > 0.5:
        return f"truncated: {cut:.0%} of completions reach the token limit; raise train.max_tokens, or ask for less"
    if (unread := _unread(history)) > 0.5:
        return f"unparsed: the reward finds no answer in {unread:.0%} of completions; show the form in task.template"
    failures = {name for step in history for name in step if name.startswith("gate_")} - {"gate_pass"}
    if (passed := _mean(history, "gate_pass")) < 0.5 and failures:
        commonest = max(sorted(failures), key=lambda name: _mean(history, name)).removeprefix("gate_")
        failed = f"{1 - passed:.0%} of completions fail, most as {commonest}"
        return f"tied: the task is too hard, as {failed}; use easier prompts or a larger train.group_size"
    reward = _mean(history, "reward")
    if before and reward > max(min(before), max(before) - 1e-6):
        return f"tied: the reward has levelled off at {reward:.2f}; if that is its maximum, use harder prompts"
    return f"tied: task.reward gives different completions the same value, {reward:.2g}; see `grpoflow preview`"


def _unread(history: History) -> float:
    """The share of completions that a verifier could not read, or for which the user's rewards returned None."""
    silent = fmean(step.get("reward", 0) is None for step in history)
    return max(silent, sum(_mean(history, f"gate_{name}") for name in _UNREAD))


def _mean(history: History, name: str) -> float:
    return fmean(step.get(name) or 0 for step in history)
