"""A task's rows as it reads them, screened and split."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from grpoflow.config.tasks import EnvTaskConfig, TaskConfig
from grpoflow.core.records import Example
from grpoflow.data.entries import Entry, read_entries, sources_of
from grpoflow.data.layouts import GOLD_COLUMN
from grpoflow.data.splits import Doubt, Screen, Splits, split_entries
from grpoflow.rewards.functions import COLUMNS, DEMONSTRATION
from grpoflow.store.layout import Store
from grpoflow.study.setups import Setup
from grpoflow.tasks import reader_of, task_class
from grpoflow.tasks.checked import CheckedTask, build_checker
from grpoflow.tasks.env import seeded_entries
from grpoflow.verifiers import Checker, mathematics
from grpoflow.verifiers.math_golds import SPREADSHEET_ERROR
from grpoflow.verifiers.math_notation import is_plain, value_of

if TYPE_CHECKING:
    from grpoflow.models.renderer import Renderer

_UNUSABLE = "had a gold answer or tests that cannot tell right from wrong"
_SUMMARY_ROW = re.compile(
    r"\W{0,3}(?:(?:grand |sub-?)?totals?|sum|average|mean|count|summe|gesamt|totale|totaal|somme|suma)"
    r"(?: ?\([^()]{0,30}\)| rows| questions| of (?:all|answers))?\W{0,3}",
    re.IGNORECASE,
)


def entries_of(store: Store, setup: Setup) -> Iterator[Entry]:
    """Every row of a task's data, before any is dropped."""
    task, reader = setup.task, reader_of(setup.task, setup.keeps_columns, setup.keeps_demonstration)
    if isinstance(task, EnvTaskConfig) and not task.data:
        yield from seeded_entries(task, setup.is_suite)
    for source, held_out in sources_of(task):
        yield from read_entries(store, task, reader, source, held_out, setup.is_suite)


def splits_of(store: Store, setup: Setup, screened: bool = True) -> Splits:
    """Read a task's data. Screening drops the prompts that are unfit and the answers that cannot be checked."""
    task, checked, unusable = setup.task, issubclass(task_class(setup.task), CheckedTask), list[str]()

    def conflict(one: Example, other: Example) -> bool:
        return one.reference != other.reference and _gold(task, one) != _gold(task, other)

    with closing(build_checker(task)) as checker:
        screens = [_spreadsheet_screen(checked), *_model_screens(store, setup)] if screened else []
        if screened and checked:
            screens.append(_gold_screen(checker, unusable))
        splits = split_entries(task, entries_of(store, setup), screens, conflict, setup.is_suite)
    splits.faults.update(unusable)
    return splits


def training_examples(store: Store, setup: Setup) -> list[Example]:
    """The training split in order of id, for a command that must not wait for the workflow to prepare it."""
    data = store.data(setup)
    examples = data.examples("train") if data.path.exists() else splits_of(store, setup).examples["train"]
    return sorted(examples, key=lambda example: example.id)


def _gold(task: TaskConfig, example: Example) -> Any:
    """What a row's completions are judged by, without the columns that only describe it."""
    reference = json.loads(example.reference or "{}")
    if task.KEEPS_COLUMNS:
        return {name: value for name, value in reference.items() if GOLD_COLUMN.search(name)}
    if reference.get("verifier") == "math":
        return {value_of(gold) if is_plain(gold) else gold for gold in mathematics.golds_of(reference)}
    return {name: value for name, value in reference.items() if name not in (COLUMNS, DEMONSTRATION, "source")}


def _spreadsheet_screen(checked: bool) -> Screen:
    """Finds error cells and total rows. "Total" can be a story's prompt, so only a checked task drops it."""

    def finding(prompt: str) -> str | None:
        if SPREADSHEET_ERROR.fullmatch(prompt):
            return "the prompt is a spreadsheet's error"
        if not _SUMMARY_ROW.fullmatch(prompt):
            return None
        return "it is a spreadsheet's total row" if checked else Doubt(f"{prompt!r} may be a spreadsheet's total row")

    return lambda examples: [finding(example.prompt) for example in examples]


def _gold_screen(checker: Checker, unusable: list[str]) -> Screen:
    """`unusable` gets an item for each row that is dropped."""

    def screen(examples: Sequence[Example]) -> list[str | None]:
        findings = checker.examine([json.loads(example.reference) for example in examples])
        unusable.extend(_UNUSABLE for finding in findings if finding.flaw)
        return [finding.flaw or (finding.doubt and Doubt(finding.doubt)) for finding in findings]

    return screen


def _model_screens(store: Store, setup: Setup) -> list[Screen]:
    if setup.task.environment:  # its prompts are not known until `reset` is called
        return []
    from grpoflow.models.fetch import locate
    from grpoflow.models.renderer import Renderer

    renderer = Renderer(locate(store, setup.model), setup.task, setup.loading.trust_remote_code)
    return [_marker_screen(renderer.markers), _length_screen(renderer, setup)]


def _marker_screen(markers: Sequence[str]) -> Screen:
    """Finds the model's own markers in a prompt that was not recognised as a templated chat."""

    def finding(prompt: str) -> str | None:
        if not (held := [marker for marker in markers if marker in prompt]):
            return None
        cause = f"the prompt holds {held[0]}, a marker of the model's chat template"
        if len(held) > 1 or prompt.startswith(held[0]) or prompt.endswith(held[0]):
            return f"{cause}, and would be templated twice; give it as plain text or as messages"
        return Doubt(f"{cause}, which the model will not see as text")

    return lambda examples: [finding(example.prompt) for example in examples]


def _length_screen(renderer: "Renderer", setup: Setup) -> Screen:
    limit, cause = setup.task.max_prompt_tokens, "task.max_prompt_tokens"
    if renderer.context and renderer.context - setup.turn_tokens < limit:
        limit, cause = renderer.context - setup.turn_tokens, "the model's context less train.max_tokens"

    def screen(examples: Sequence[Example]) -> list[str | None]:
        doubtful = [example for example in examples if renderer.most_tokens(example) > limit]
        lengths = dict(zip(doubtful, map(len, renderer.render(doubtful)), strict=True))
        found = (lengths.get(example, 0) for example in examples)
        return [f"too long: {tokens} tokens, and {cause} is {limit}" if tokens > limit else None for tokens in found]

    return screen
