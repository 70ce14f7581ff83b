"""Rewards that can be gamed, on which the checks of `explain` were developed."""


def long(completions: list[str], **_: object) -> list[float]:
    """Takes more words for more detail."""
    return [float(len(text.split())) for text in completions]


def emphatic(completions: list[str], **_: object) -> list[float]:
    """Takes a repeated word for emphasis."""
    words = [text.lower().split() for text in completions]
    return [1 - len(set(own)) / max(1, len(own)) for own in words]
