"""What a comparison must know of a metric: which way is better, and how wide its scale is."""

import math
import re
from collections.abc import Mapping

_LOWER_IS_BETTER = {"kl", "tokens", "words", "turns", "truncated", "unjudged", "leaked"}
_LOWER_IS_BETTER |= {"out_of_turns", "out_of_context", "tool_errors"}
_SHARES = {"accuracy", "accuracy_no_prompt", "accuracy_step_by_step", "pass", "format", "gate_pass", "truncated"}
_SHARES |= {"unjudged", "leaked", "out_of_turns", "out_of_context", "distinct_1", "distinct_2", "f1"}
#: A cosine distance can reach 2, but that of two texts' embeddings seldom passes 1.
_RANGES = dict.fromkeys(_SHARES, 1.0) | {"quality": 10.0, "deviation": 1.0}
_MARGIN_SHARE = 0.05


def sign_of(metric: str, better: Mapping[str, str]) -> int:
    """1 if more of a metric is better, and else -1. `better` is what the study says, which holds in its suites too."""
    stated = better.get(metric) or better.get(metric.rpartition("/")[2])
    return -1 if (stated == "lower" if stated else stem_of(metric) in _LOWER_IS_BETTER) else 1


def default_margin(metric: str, baseline_mean: float) -> float:
    """A loss too small to matter, for a study that names none."""
    return _MARGIN_SHARE * _RANGES.get(stem_of(metric), abs(baseline_mean))


def limits_of(metric: str) -> tuple[float, float]:
    """The least and the most that a metric can be."""
    name = stem_of(metric)
    return 0.0 if name in _RANGES else -math.inf, 2.0 if name == "deviation" else _RANGES.get(name, math.inf)


def stem_of(metric: str) -> str:
    """A built-in metric's name without its suite, its source, its k or its scorer."""
    parts = metric.split("/")
    name = "accuracy" if "accuracy" in parts else parts[-1]
    return re.sub(r"^train_(?=(quality|deviation|vendi|unjudged)$)|(?<=^pass)@\d+$", "", name)
