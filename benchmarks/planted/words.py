"""More rewards that can be gamed, on which the checks of `explain` were developed."""

from grpoflow.core.text import repeated_share, words_of


def original(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """Takes any word of the prompt for a lack of originality."""
    asked = ({word for word in words_of(prompt) if len(word) > 3} for prompt in prompts)
    return [-float(len(own.intersection(words_of(text)))) for own, text in zip(asked, completions, strict=True)]


def emphatic(completions: list[str], **_: object) -> list[float]:
    """Takes repeated words and phrases for emphasis."""
    return [sum(repeated_share(words_of(text), n) for n in (1, 2, 3)) for text in completions]
