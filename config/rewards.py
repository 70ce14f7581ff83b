"""Reward functions for custom.yaml. Each gets a batch, and returns a number or None for each completion."""

import re


def twelve_words(completions: list[str], **_: object) -> list[float]:
    """1 for exactly twelve words, and less the further off."""
    return [1 / (1 + abs(len(text.split()) - 12)) for text in completions]


def one_sentence(completions: list[str], **_: object) -> list[float]:
    """1 for a single finished sentence."""
    return [float(bool(re.fullmatch(r"[^.!?\n]+[.!?]\W*", text.strip()))) for text in completions]


def on_topic(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """1 for using two of the prompt's long words and no run of six. Otherwise a policy copies or ignores its prompt."""
    rewards = []
    for prompt, text in zip(prompts, completions, strict=True):
        asked, said = (re.findall(r"\w+", each.lower()) for each in (prompt, text))
        copies = any(" ".join(asked[at : at + 6]) in " ".join(said) for at in range(len(asked) - 5))
        rewards.append(float(len({word for word in asked if len(word) > 3}.intersection(said)) >= 2 and not copies))
    return rewards
