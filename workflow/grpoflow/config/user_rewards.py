"""How a study names rewards of the user's own, and the channel that each gets."""

import re
from pathlib import Path
from typing import Any

from grpoflow.config.block import CODE_NAME, WithOptions, invalid

# The tables' own columns. A user's reward or logged metric of such a name gets the column `<name>_fn`.
_TAKEN = re.compile(
    r"arm|seed|step|id|prompt_id|sample|completion|response|gate(_.*)?|tokens|truncated|policy_version|advantage|"
    r"episode_end|episode_turns|group_dropped|dropped_tokens|reward|"
    r"loss|entropy|kl|clip_ratio|grad_norm|learning_rate|logprob_gap|weight_change|advantage_size|"
    r"unjudged|(.*_)?seconds|(raw|tied)_.*",
    re.IGNORECASE,
)


def is_function(reward: str) -> bool:
    """Whether a reward is `file.py:function`, and not a model."""
    return bool(re.fullmatch(CODE_NAME, reward))


def model_and_label(reward: str) -> tuple[str, str | None]:
    """The parts of `model` or `model#label`."""
    model, _, label = reward.partition("#")
    return model, label or None


def channel_of(reward: str) -> str:
    """A function's name, or the last part of a model's name followed by any label."""
    if is_function(reward):
        return column_of(reward.rpartition(":")[2])
    model, label = model_and_label(reward)
    return column_of(re.sub(r"\W+", "_", "_".join(filter(None, (Path(model.partition("@")[0]).name, label)))))


def column_of(name: str) -> str:
    """A name of the user's choosing, kept apart from the tables' own columns."""
    return f"{name}_fn" if _TAKEN.fullmatch(name) else name


class RewardOptions(WithOptions):
    """A reward function's weight. Further keys reach it as keywords."""

    weight: float = 1.0


def by_name(given: Any, plain: Any) -> Any:
    """One function, a list or a mapping, as a mapping. `{kind: name, ...}` has options, and a name alone `plain`."""
    is_one = isinstance(given, str) or (isinstance(given, dict) and "kind" in given)
    if not isinstance(items := [given] if is_one else given, list):
        return items
    pairs = [
        (item.get("kind"), {key: value for key, value in item.items() if key != "kind"})
        if isinstance(item, dict)
        else (item, plain)
        for item in items
    ]
    if not all(isinstance(name, str) for name, _ in pairs):
        raise invalid(
            "", "should name each function as file.py:function, or as {kind: file.py:function, option: value}"
        )
    if len(dict(pairs)) < len(pairs):
        raise invalid("", "names one twice")
    return dict(pairs)


def weighted_rewards(given: Any) -> Any:
    """`task.reward` as a mapping from each reward to its weight, or to a block of that and its options."""
    named = by_name(given, 1.0)
    if not isinstance(named, dict) or not all(isinstance(name, str) and _is_reward(name) for name in named):
        raise invalid(
            "",
            "should be file.py:function or a model (owner/name, or ./folder), a list of those, "
            "or a mapping from each to its weight",
        )
    channels = [channel_of(name).casefold() for name in named]
    if len(set(channels)) < len(channels):
        raise invalid("", "two rewards have the same name, and each needs a column of its own")
    return {name: _weighted(name, value) for name, value in named.items()}


def _weighted(name: str, given: Any) -> Any:
    """A block without options is its weight, so that both spellings are one experiment."""
    if isinstance(given, RewardOptions):
        return given
    block = given if isinstance(given, dict) else {"weight": given}
    if type(weight := block.get("weight", 1.0)) not in (int, float):
        raise invalid("", f"the weight of {name} should be a valid number; found {weight!r:.60}")
    if block.keys() - {"weight"} and not is_function(name):
        raise invalid("", f"{name} is a model, which takes no options")
    return RewardOptions.model_validate(block) if block.keys() - {"weight"} else weight


def _is_reward(name: str) -> bool:
    model = model_and_label(name)[0]
    return is_function(name) or (not re.search(r"\.py(:|$)", name) and ("/" in model or Path(model).is_dir()))
