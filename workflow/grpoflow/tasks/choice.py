"""Multiple choice, in the layouts of MMLU, ARC, CommonsenseQA, Gaokao, HellaSwag, AQuA, MedMCQA, GPQA and others."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpoflow.config.tasks import ChoiceSettings
from grpoflow.core.records import Example
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.rewards.functions import COLUMNS, DEMONSTRATION
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.columns import gold_cell
from grpoflow.verifiers import choice
from grpoflow.verifiers.choice import LETTERS

_LISTS = ("choices", "options", "endings")
#: The names of options that have a column each.
_SPREAD = {"{}": "abcdefghij", "option_{}": "abcdefghij", "choice_{}": "abcdefghij", "op{}": "abcde", "sol{}": "12"}
_SPREAD |= {"option{}": "123456789", "incorrect answer {}": "123"}
_GOLDS = (
    *("answerkey", "answer_idx", "answer", "label", "correct", "answer_index", "cop", "gold", "target"),
    *("ground_truth", "reward_model"),
)
_ADVICE = "set task.gold_is to index (from 0), number (from 1) or text"
_LABEL = r"\(([A-Z])\)|([A-Z])(?:[):]|\.(?![a-z]))"
#: An option that speaks of other options means something else in another place.
_BY_PLACE = re.compile(r"(?i:\b(?:above|below|both|neither|these)\b)|\b[A-J]\)?(?:,| and| or| &) \(?[A-J]\b|以上|上述")


class ChoiceTask(CheckedTask):
    """Rewards naming the right letters, and no other."""

    @staticmethod
    def read(row: Row, config: ChoiceSettings) -> Reading:
        return read_choice(row, config)

    @staticmethod
    def posed(example: Example, config: ChoiceSettings, seed: int) -> Example:
        return shuffled(example, config, seed)


def options_of(row: Row) -> dict[str, str]:
    """The texts of a row's options by their published labels, or nothing if no column holds them."""
    question = row.cells.get(row.names.get("question", ""))
    if isinstance(question, dict):
        given = question.get("choices")
    elif row.has(*_LISTS):
        given = row.structured(*_LISTS)
    else:
        spreads = ([form.format(each) for each in suffixes] for form, suffixes in _SPREAD.items())
        columns = next((names for names in spreads if row.has(names[0]) and row.has(names[1])), [])
        given = [row.value(name) for name in ("correct answer", *columns) if columns and row.has(name)]
        if row.has("incorrect answer 1"):  # GPQA's right answer would otherwise always be A
            random.Random(str(question)).shuffle(given)
    if isinstance(given, dict) and "text" in given:
        given = dict(zip(given.get("label") or LETTERS, given["text"], strict=False))
    elif isinstance(given, list) and given and all(isinstance(each, dict) for each in given):
        given = {each.get("label", letter): each.get("text") for letter, each in zip(LETTERS, given, strict=False)}
    if not isinstance(given, dict | list) or len(given) > len(LETTERS):
        raise ValueError(f"the options must be a list or a mapping of at most {len(LETTERS)}, not {given!r:.60}")
    pairs = given.items() if isinstance(given, dict) else zip(LETTERS, given, strict=False)
    texts = {str(label).strip(): _text(row, text) for label, text in pairs if text is not None}
    labels = [re.match(_LABEL, text) for text in texts.values()]
    if all(found and letter in found.groups() for found, letter in zip(labels, LETTERS, strict=False)):
        return {label: re.sub(_LABEL, "", text, count=1).strip() for label, text in texts.items()}
    return texts


def _text(row: Row, value: Any) -> str:
    return str(value) if type(value) in (int, float, bool) else row.checked("an option", value).strip()


def _inline(question: str) -> tuple[str, list[str]]:
    """A question without the options that end it, and those. There are none unless their labels run from A on."""
    labels = list(re.finditer(rf"(?<!\S)(?:{_LABEL})", question))
    letters = "".join(found[1] or found[2] for found in labels)
    labels = labels[max(letters.rfind("AB"), 0) :]
    if len(labels) < 2 or not LETTERS.startswith(letters[-len(labels) :]):
        return question, []
    ends = [*(found.start() for found in labels[1:]), len(question)]
    options = [question[found.end() : end].strip() for found, end in zip(labels, ends, strict=True)]
    return question[: labels[0].start()].rstrip(), options


def _lettered(options: Sequence[str]) -> str:
    return "\n\n" + "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def read_choice(row: Row, config: ChoiceSettings) -> Reading:
    """The question with its lettered options. A chat is taken to say all that it needs to, and stays as it is."""
    question, given = row.value(*config.PROMPT), options_of(row)
    prompt = row.checked("stem", question.get("stem")) if isinstance(question, dict) else prompt_of(row, *config.PROMPT)
    stem, inline = _inline(prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else "")
    if inline and not given:  # an instruction may follow the last option, on a line of its own
        given = dict(zip(LETTERS, (option.partition("\n")[0] for option in inline), strict=False))
    options = list(given.values())
    if isinstance(prompt, str) and prompt and options and (not inline or inline == options):
        passage = [row.text(name) for name in ("passage", "article") if row.has(name) and "prompt" not in row.mapped]
        prompt = "\n\n".join([*passage, stem if inline else prompt]) + _lettered(options)
    return Reading(prompt, choice.reference(_gold(row, given, config.gold_is), options))


def _gold(row: Row, options: dict[str, str], form: str | None) -> str:
    """The right letters. A number is never read in one way for one row and in another way for the next."""
    if row.has("incorrect answer 1"):
        return LETTERS[list(options.values()).index(_text(row, row.value("correct answer")))]
    name, gold = gold_cell(row, *_GOLDS)
    gold = row.parsed(name, gold) if isinstance(gold, str) and re.fullmatch(r"\s*\[.*\]\s*", gold) else gold
    texts, letters = list(options.values()), ""
    for text in filter(None, (_text(row, each) for each in (gold if isinstance(gold, list) else [gold]))):
        by_text = [LETTERS[n] for n, option in enumerate(texts) if option.casefold() == text.casefold()]
        named = re.fullmatch(rf"\(?([A-Za-z])[).]?|(?:{_LABEL}) .+|([A-Z](?:[,; ]*[A-Z])+)", text, re.DOTALL)
        if form == "text" or (len(text) > 1 and by_text and not text.isdigit()):
            letters += by_text[0] if by_text else "?"
        elif text in options and not form:
            letters += LETTERS[list(options).index(text)]
        elif re.fullmatch(r"[0-9]{1,2}(?:\.0)?", text):
            index = int(float(text)) - (form == "number" or (not form and row.has("option1")))
            letters += LETTERS[index] if 0 <= index < len(texts) else "?"
            if by_text and by_text != [letters[-1]] and isinstance(gold, str) and not form:
                row.file_notes.append(f"{name} is read as an index from 0; if it is the option's text, {_ADVICE}")
        else:
            letters += re.sub("[^A-Z]", "", named[named.lastindex or 0].upper()) if named else "?"
    if not set(letters) <= set(LETTERS[: len(texts) or None]):
        raise ValueError(f"{name} is {gold!r:.60}, which names none of the {len(texts)} options; {_ADVICE}")
    return letters


def shuffled(example: Example, config: ChoiceSettings, seed: int) -> Example:
    """The example with its options in another order, so that no letter is worth preferring. Its id stays."""
    reference = json.loads(example.reference)
    options = reference.get("options") if reference["verifier"] == "choice" else None
    # The row's own columns, which a function or SFT reads, describe the file's order.
    wanted = config.shuffle_options if config.shuffle_options is not None else COLUMNS not in reference
    if not (options and wanted) or DEMONSTRATION in reference or example.messages:
        return example
    if not example.prompt.endswith(listed := _lettered(options)) or any(map(_BY_PLACE.search, options)):
        return example
    order = random.Random(seed).sample(range(len(options)), len(options))
    right = "".join(LETTERS[new] for new, old in enumerate(order) if LETTERS[old] in reference["answer"])
    options = [options[old] for old in order]
    prompt = example.prompt.removesuffix(listed) + _lettered(options)
    return replace(example, prompt=prompt, reference=json.dumps(reference | choice.reference(right, options)))
