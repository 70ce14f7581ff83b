"""Questions with a short answer: NQ, HotpotQA, TriviaQA, SQuAD, PopQA and Search-R1's layout."""

import re
from collections.abc import Iterator
from typing import Any

from grpoflow.config.tasks import QaTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.columns import gold_cell
from grpoflow.verifiers import Reference, mathematics, short_answers

_GOLDS = ("answer", "answers", "golden_answers", "possible_answers", "ground_truth", "reward_model")
_ALIASES = ("aliases", "answer_aliases")
_AS_TEXT = re.compile(r"""\s*(?:\[\s*(?:["'{].*)?\]|\{\s*["'].*\})\s*""", re.DOTALL)


class QaTask(CheckedTask):
    """Rewards an exact match with any alias."""

    @staticmethod
    def read(row: Row, config: QaTaskConfig) -> Reading:
        return Reading(prompt_of(row, *config.PROMPT), qa_reference(row))


def qa_reference(row: Row) -> Reference:
    """Each item of a gold that is a list is an alias."""
    name, gold = gold_cell(row, *_GOLDS, leaves=("value", "text", "aliases"))
    return short_answers.reference([*_aliases(row, name, [gold, *(row.value(n) for n in _ALIASES if row.has(n))])])


def _aliases(row: Row, name: str, gold: Any) -> Iterator[str]:
    gold = row.parsed(name, gold) if isinstance(gold, str) and _AS_TEXT.fullmatch(gold) else gold
    if isinstance(gold, dict):
        gold = [gold.get(key) for key in ("value", "text", "aliases")]
    if isinstance(gold, list):
        yield from (alias for each in gold for alias in _aliases(row, name, each))
    elif isinstance(gold, bool):
        yield "yes" if gold else "no"
    elif gold is not None and gold == gold:  # NaN is an empty cell
        yield row.checked(name, mathematics.gold_text(gold)).strip()
