"""Names, numbers and settings as the report prints them."""

import json
from collections.abc import Iterable, Sequence

from grpoflow.stats.metrics import stem_of

TIMES = "\N{MULTIPLICATION SIGN}"
#: In the order in which they are shown. Any other name follows them, as it is written.
_TITLES = {
    "reward": "Reward",
    "accuracy": "Accuracy",
    "accuracy_no_prompt": "Accuracy with no system prompt",
    "accuracy_step_by_step": "Accuracy with a step-by-step prompt",
    "leaked": "Prompts that give the answer away",
    "correct": "Correct",
    "correctness": "Correctness",
    "format": "Format",
    "brevity": "Brevity",
    "quality": "Quality",
    "train_quality": "Quality, by the training judge",
    "gate_pass": "Gate pass",
    "deviation": "Deviation",
    "train_deviation": "Deviation, by the training embedder",
    "coverage": "Coverage",
    "train_coverage": "Coverage, by the training embedder",
    "vendi": "Vendi score",
    "train_vendi": "Vendi, by the training embedder",
    "distinct_1": "Distinct words",
    "distinct_2": "Distinct word pairs",
    "words": "Words",
    "tokens": "Tokens",
    "truncated": "Truncated",
    "environment": "Environment's reward",
    "turns": "Turns",
    "out_of_turns": "Out of turns",
    "out_of_context": "Out of context",
    "tool_errors": "Failed tool calls",
    "overlong": "Length penalty",
    "dropped_tokens": "Tokens thrown away",
    "unjudged": "Unjudged",
    "train_unjudged": "Unjudged, by the training judge",
    "tied_groups": "Tied groups",
    "entropy": "Entropy",
    "kl": "KL",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "advantage_size": "Size of an advantage",
    "weight_change": "Change of a weight",
    "clip_ratio": "Clipped tokens",
    "logprob_gap": "Sampler's log-probability gap",
    "learning_rate": "Learning rate",
}
_MEANINGS = {
    "reward": "the weighted sum of the task's rewards",
    "accuracy": "the share of answers that are right",
    "pass": "the chance that one of that many answers is right",
    "f1": "the overlap of an answer's words with the right answer's",
    "quality": "the judge's score from 0 to 10, of the completions that pass the gates",
    "deviation": "the mean cosine distance between the embeddings of a prompt's completions that pass the gates",
    "vendi": "the effective number of different completions of a prompt",
    "gate_pass": "the share of completions that pass the gates",
}


def meaning(name: str) -> str:
    """What a metric measures."""
    return _MEANINGS.get(stem_of(name), f"the mean of {name} over prompts")


def title(name: str) -> str:
    """A metric's or channel's heading."""
    metric, _, source = name.partition("/")
    if not source:
        return _TITLES.get(name, name)
    return f"{title(metric)} on {source}" if metric == "accuracy" else f"{title(source)} in the suite {metric}"


def phrase(name: str) -> str:
    """A metric's name within a sentence."""
    heading = title(name)
    return heading if heading == name or heading.isupper() else heading[0].lower() + heading[1:]


def in_order(names: Iterable[str], first: str | None = None) -> list[str]:
    """`first`, then the known names, with pass@k and each source's accuracy after accuracy, then the rest."""
    places = {name: index for index, name in enumerate(_TITLES)}

    def place(name: str) -> tuple[bool, int, bool, int, str]:
        stem = "accuracy" if name.startswith("pass@") else name.partition("/")[0]
        return name != first, places.get(stem, len(places)), "/" in name, len(name) * (name != stem), name

    return sorted(set(names), key=place)


def figure(value: float | None, sign: str = "") -> str:
    """About three digits. A small number never prints as 0."""
    if value is None:
        return "none"
    size = abs(value)
    digits = 0 if size >= 100 or not size else 1 if size >= 10 else 2 if size >= 1 else 3
    text = f"{value:{sign}.2g}" if 0 < size < 0.001 else f"{value:{sign if size else ''}z,.{digits}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def share(value: float | None) -> str:
    """A share as a percentage. A small one never prints as 0."""
    return "none" if value is None else "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"


def duration(seconds: float | None) -> str:
    """A time in the unit that suits it."""
    if seconds is None:
        return "unknown"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def count(number: int, noun: str) -> str:
    """A number of things."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named_seeds(seeds: Sequence[int]) -> str:
    """Such as "seeds 1, 2"."""
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def setting(value: object) -> str:
    """A setting's value, much as it is written in a study."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
