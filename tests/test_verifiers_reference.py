"""The verifiers on public data: gold answers pass, and answers moved to the next row fail."""

import gzip
import json
import shutil
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from grpoflow.verifiers import Checker, Sandbox, code, constraints, countdown, extraction, mathematics
from harness import require

pytestmark = pytest.mark.reference


def rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def gsm8k(shared):
    return [(mathematics.reference(row["answer"]), row["answer"]) for row in rows(shared / "gsm8k/train.jsonl")]


def math(shared):
    truths = [row["ground_truth"] for row in pq.read_table(shared / "math/train.parquet")["reward_model"].to_pylist()]
    return [(mathematics.reference(truth["solution"]), truth["solution"]) for truth in truths]


def mbpp(shared):
    tasks = rows(shared / "mbpp/mbpp.jsonl")
    return [(code.reference(row["test_list"], row["test_setup_code"]), row["code"]) for row in tasks]


def humaneval(shared):
    return [
        (code.reference([row["test"]], "", row["entry_point"], row["prompt"]), row["canonical_solution"])
        for row in rows(shared / "humaneval/HumanEval.jsonl.gz")
    ]


def promptops(shared):
    tasks = rows(shared / "promptops/json_extract.jsonl")
    return [(extraction.reference(row["schema"], row["expected"]), json.dumps(row["expected"])) for row in tasks]


@pytest.mark.slow
@pytest.mark.parametrize("read", [gsm8k, math, mbpp, humaneval, promptops])
def test_gold_passes_and_swapped_fails(shared, read):
    require(read not in (mbpp, humaneval) or shutil.which("bwrap"), "bubblewrap is not installed")
    gold = read(shared)
    swapped = [
        (task, text) for (task, _), (other, text) in zip(gold, gold[1:] + gold[:1], strict=True) if task != other
    ]
    with closing(Checker(Sandbox(), workers=2)) as checker:
        passed, slipped = (sum(found.correct for found in checker.check(items)) for items in (gold, swapped))
    print(f"{read.__name__}: gold {passed} of {len(gold)}, swapped {slipped} of {len(swapped)}")
    assert passed >= 0.99 * len(gold)
    assert slipped <= 0.002 * len(swapped)  # neighbours may spell one answer in two ways


def test_every_ifeval_prompt_is_read_and_checked(shared):
    prompts = rows(shared / "ifeval/input_data.jsonl")
    tasks = [constraints.ifeval_reference(row["instruction_id_list"], row["kwargs"]) for row in prompts]
    assert len(tasks) == 541
    assert len({each["type"] for task in tasks for each in task["constraints"]}) == 25
    assert {constraints.check(task, "Well, no.").reason for task in tasks} == {"pass", "unmet"}


def test_the_other_files_make_usable_references(shared):
    tasks = [
        countdown.reference(**row)
        for row in pq.read_table(shared / "countdown/train.parquet", columns=["nums", "target"]).to_pylist()
    ]
    tasks += [code.reference(row["tests"]) for row in rows(shared / "promptops/code.jsonl")]
    tasks += [mathematics.reference(row["answer"]) for row in rows(shared / "promptops/math.jsonl")]
    with closing(Checker(Sandbox(), workers=1)) as checker:
        assert checker.flaws(tasks) == [None] * len(tasks)
