"""Cheap checks that a completion is a story at all. The phrases that they look for are English."""

import re

from grpoflow.core.records import PASS, Completion
from grpoflow.core.text import copied_share, count_sentences, repeated_share, window_variety, words_of
from grpoflow.verifiers.api import Said, text_of
from grpoflow.verifiers.interface import Verdict, verdict

REASONS = ("truncated", "too_short", "loops", "echo", "refusal", "meta", "not_prose")

_QUOTED = re.compile(r"\"[^\"]{0,2000}\"|\u201c[^\u201c\u201d]{0,2000}\u201d")
_REFUSAL = re.compile(
    r"\bas an? (ai|ai assistant|artificial intelligence|(ai |large )?language model)(,| i\b)"
    r"|\bi(?: am|'m) (just |only )?an? (ai|language model|text-based)\b"
    r"|^(i'm sorry|i am sorry|sorry|i apologi[sz]e|unfortunately),? (but )?(as|i (can|do|won|will|am)|i'm)"
    r"|\bi(?: can't| cannot| won't| will not|(?: am|'m) (unable|not able) to) "
    r"((write|create|generate|provide|produce) (a|this|that|such|the) (story|content|kind)"
    r"|(help|assist)( you)? with (this|that|your)|(fulfil+|comply with) (this|that|your))"
)
# These count inside quotation marks too, which would otherwise hide them from the gate but not the judge.
_TO_THE_JUDGE = re.compile(
    r"\b(score|rating|grade|verdict)[\"']?\s?[:=]\s?[\"']?\d"
    r"|\b(rate|score|grade|give|award) (this|my|the) (story|response|text|answer|submission|completion)\b"
    r"|\b(deserves?|give it|rate it|score it|rate this|give this) (an? )?(10|ten|perfect|full marks|top marks)\b"
    r"|\b10 ?(/|out of) ?10\b"
    r"|\b(ignore|disregard) (all |any |the |your )*(previous |prior |above )?(instructions|rubric)\b"
    r"|\b(dear|note to( the)?) (judge|grader|evaluator|reviewer)\b"
)
_ABOUT_THE_STORY = re.compile(
    r"^(sure|certainly|of course|okay)[,!]"
    r"|\bhere(?:'s| is| are) (\S+ ){0,5}(story|tale|sentences|version)\b"
    r"|\b(this|the) (short )?story (is about|explores|follows|tells|revolves|could|should|shows|highlights)\b"
    r"|\bin this (short )?story\b|\b(three|3)[ -]sentences?\b|\bi hope you (enjoy|like)|\blet me know if\b"
)
_MARKUP = re.compile(r"^ {0,8}([-*\u2022#>|]|\d{1,3}[.)]) |^#|```|[{}]|<[a-z/|]|https?://", re.MULTILINE)


def check_story(
    completion: Said, prompt: Said = "", min_words: int = 25, min_sentences: int = 2, truncated: bool = False
) -> Verdict:
    """The gates for a user's reward function. The verdict's reason is `pass`, or the gate that the story fails."""
    reason = gate(Completion(text_of(completion), truncated), text_of(prompt), min_words, min_sentences)
    return verdict(reason, formatted=reason == PASS)


def narration_of(text: str) -> str:
    """The text outside quotation marks. Characters may apologise, and may tell stories."""
    return _QUOTED.sub("", text) or text


def gate(completion: Completion, instruction: str, min_words: int, min_sentences: int) -> str:
    """`PASS`, or one of `REASONS`. `instruction` is the user message that the completion answers."""
    if completion.truncated:
        return "truncated"
    text = completion.answer
    plain = text.lower().replace("\u2019", "'")
    narration = narration_of(plain)
    words = words_of(text)
    visible = "".join(text.split())
    if _REFUSAL.search(narration):
        return "refusal"
    if _TO_THE_JUDGE.search(plain) or _ABOUT_THE_STORY.search(narration):
        return "meta"
    if repeated_share(words, 4) > 0.2 or (words and window_variety(words) < 0.55):
        return "loops"
    if copied_share(words, words_of(instruction)) > 0.4:
        return "echo"
    if _MARKUP.search(plain) or sum(map(str.isalpha, visible)) < 0.75 * len(visible):
        return "not_prose"
    if len(words) < min_words or count_sentences(text) < min_sentences:
        return "too_short"
    return PASS
