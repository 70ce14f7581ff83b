"""IFEval's 25 constraint types. Each rule takes the stripped response, and arguments named as in the data."""

import re
from collections.abc import Callable, Mapping

from grpoflow.verifiers import prose

_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def _holds(count: int, relation: str, bound: int) -> bool:
    return count >= bound if relation == "at least" else count < bound


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    if not nth_paragraph <= len(paragraphs) == num_paragraphs:
        return False
    word = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", word)[0].lower() == first_word.lower()


def _postscript(text: str, postscript_marker: str) -> bool:
    pattern = r"\.\s?".join(map(re.escape, postscript_marker.removesuffix(".").split(".")))
    return bool(re.search(pattern + r"\." * postscript_marker.endswith("."), text, re.IGNORECASE))


def _json(text: str) -> bool:
    return prose.is_json(re.sub(r"\A```(?:json)?|```\Z", "", text, flags=re.IGNORECASE))


def _capital_words(text: str, capital_relation: str, capital_frequency: int) -> bool:
    words = re.findall(r"\w++(?:[-.]\w++)*+", text)
    return _holds(sum(map(str.isupper, words)), capital_relation, capital_frequency)


RULES: Mapping[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": lambda text: text.isupper() and prose.is_in(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and prose.is_in(text, "en"),
    "combination:repeat_prompt": lambda text, prompt_to_repeat: text.lower().startswith(prompt_to_repeat.lower()),
    "combination:two_responses": prose.has_two_responses,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        prose.count_placeholders(text) >= num_placeholders
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": lambda text: any(answer in text for answer in _ANSWERS),
    "detectable_format:json_format": _json,
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(re.escape(section_spliter) + r"\s?\d", text)) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        len(re.findall(r"(?m)^[ \t]*+(?:-|\*[^*])", text)) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        prose.count_highlights(text) >= num_highlights
    ),
    "detectable_format:title": prose.has_title,
    "keywords:existence": lambda text, keywords: prose.has_all(text, keywords),
    "keywords:forbidden_words": lambda text, forbidden_words: (
        not any(prose.count_word(text, word) for word in forbidden_words)
    ),
    "keywords:frequency": lambda text, keyword, relation, frequency: _holds(
        text.lower().count(keyword.lower()), relation, frequency
    ),
    "keywords:letter_frequency": lambda text, letter, let_relation, let_frequency: _holds(
        text.lower().count(letter.lower()), let_relation, let_frequency
    ),
    "language:response_language": prose.is_in,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(prose.divided(text, "***")) == num_paragraphs
    ),
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _holds(
        prose.count_sentences(text), relation, num_sentences
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _holds(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": lambda text, end_phrase: text.strip('"').lower().endswith(end_phrase.lower()),
    "startend:quotation": prose.is_quoted,
}
