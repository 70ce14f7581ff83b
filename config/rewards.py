"""Reward functions for custom.yaml. Each gets a batch, and returns a number or None for each completion."""

import re


def twelve_words(completions: list[str], **_: object) -> list[float]:
    """1 for exactly twelve words, and less the further off."""
    return [1 / (1 + abs(len(text.split()) - 12)) for text in completions]


def one_sentence(completions: list[str], **_: object) -> list[float]:
    """1 for a single finished sentence."""
    return [float(bool(re.fullmatch(r"[^.!?\n]+[.!?]\W*", text.strip()))) for text in completions]
