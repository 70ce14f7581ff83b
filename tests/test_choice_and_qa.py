"""Multiple choice and short answers: what counts as right, the published layouts, and a study of each."""

import json
from collections import Counter

import pytest

import tiny
from grpoflow.config.tasks import ChoiceTaskConfig, MathTaskConfig, MixedTaskConfig, QaTaskConfig
from grpoflow.data.entries import read
from grpoflow.data.layouts import known_columns
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from grpoflow.tasks import reader_of, task_class
from grpoflow.verifiers import check_choice, check_qa

CONFIGS = {"choice": ChoiceTaskConfig, "qa": QaTaskConfig, "math": MathTaskConfig, "mixed": MixedTaskConfig}
OPTIONS = ["oak", "tin", "vitamin C", "42"]
ASKED = "Which is a metal?\n\nA. oak\nB. tin\nC. vitamin C\nD. 42"


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        *((text, "B") for text in ("B", "(b)", "**B**", "B. tin", "B) Tin.", "tin", "<answer>B: tin</answer>")),
        *((text, "B") for text in (r"\boxed{\text{(B)}}", "#### B", "答案是B。", "Ответ: B", "It must be B.")),
        *((text, "B") for text in ("The best choice is (B) tin.", "**Answer:** B", "Answer:\n\nB. tin")),
        ("A metal conducts. A is a tree, and C is not one either. So the answer is B.", "B"),
        ("The answer is B because A is a tree.", "B"),
        ("The answer is B. A is a tree. It cannot be D, and C is not a metal.", "B"),
        ("B\n\nA metal like this one melts early, I think.", "B"),
        ("If the answer is A, oak would melt. The answer is B.", "B"),
        (f"{ASKED}\n\nAnswer: B", "B"),
        ("<think>The answer is A.</think>I pick B", "B"),
        ("Option B is correct.", "B"),
        ("The answer is A", "A"),
        ("C. vitamin C", "C"),
        (r"So \boxed{\textbf{(D)}\ 42}", "D"),
        (r"\boxed{42}", "D"),
        *((text, "BD") for text in ("BD", r"\boxed{B, D}", "The answers are B and D.", "<answer>DB</answer>")),
    ],
)
def test_a_text_is_right_for_its_own_letters_and_no_others(text, gold):
    assert [own for own in ("A", "B", "C", "D", "BD") if check_choice(text, own, OPTIONS)] == [gold]


@pytest.mark.parametrize(
    "text",
    [
        *("", "A metal.", "E", ASKED, "A B C D", "<answer>B or C</answer>", r"\boxed{A} or \boxed{B}", "B. oak"),
        *("<answer>A</answer><answer>B</answer>", "The answer is B. No, it's C.", "Answer: B\nAnswer: C"),
        *(r"\boxed{B} Actually, C fits too.", "The answer is B. Wait, B is wrong.", "The answer is not B."),
        *("答案是B。不对是C。", "It is B, or maybe C", "<think>B", "B\nC", "The answer is B. C is also correct."),
    ],
)
def test_naming_several_letters_or_taking_one_back_never_pays(text):
    assert not any(check_choice(text, gold, OPTIONS) for gold in "ABCD")


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("the Dead Sea", ["Dead sea.", "The answer is the Dead Sea.", r"\boxed{\text{Dead Sea}}"], ["Sea", "Red Sea"]),
        ("12 Angry Men", ["Twelve angry men"], ["12", "12 Angry Men or Rope"]),
        (
            ["J. K. Rowling", "Jo Rowling"],
            ["Answer: J. K. Rowling", "<answer>JK Rowling</answer>", "jo rowling"],
            ["J"],
        ),
        ("4 July 1776", ["July 4th, 1776", "the 4th of Jul 1776"], ["July 1776", "4 June 1776"]),
        ("twenty-one", ["21"], ["20", "2 1", "-21", "2.1"]),
        ("1,000", ["1000"], ["1"]),
        ("vitamin A", ["Vitamin A"], ["vitamin"]),
        ("C++", ["c++"], ["C", "C#"]),
        ("Beyoncé", ["BEYONCE"], ["", "<think>Beyoncé"]),
        ("北京市", ["<answer>北京市。</answer>"], ["北京"]),
    ],
)
def test_a_short_answer_must_match_an_alias(gold, right, wrong):
    assert [text for text in (*right, *wrong) if check_qa(text, gold)] == right


def test_f1_counts_shared_words():
    assert [check_qa(text, ["New York City", "x"]).share for text in ("in New York", "Paris")] == [
        pytest.approx(2 / 3),
        0,
    ]


@pytest.fixture
def example_of(tmp_path):
    def example_of(kind, row, name="rows.jsonl", **settings):
        (tmp_path / name).write_text(row if isinstance(row, str) else json.dumps(row))
        task = CONFIGS[kind](kind=kind, data=name, **settings)
        [row] = read_rows(tmp_path / name, known_columns(task), task.columns)
        return read(row, reader_of(task))[0]

    return example_of


Q, LABELLED = {"question": "Which is a metal?"}, dict(zip("ABCD", OPTIONS, strict=True))


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (Q | {"choices": OPTIONS, "answer": 1}, {}),
        (Q | {"choices": OPTIONS, "answer": 2}, {"gold_is": "number"}),
        (Q | {"choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "2"}, {}),
        (
            {
                "question": {"stem": Q["question"], "choices": [{"label": k, "text": v} for k, v in LABELLED.items()]},
                "answerKey": "B",
            },
            {},
        ),
        (Q | {"options": LABELLED | {"E": None}, "label": "B", "answer": None}, {}),
        (Q | {"options": [f"({k}){v}" for k, v in LABELLED.items()], "correct": "B"}, {}),
        (Q | {"options": LABELLED, "answer": "Tin"}, {}),
        (Q | LABELLED | {"answer": "b"}, {}),
        (Q | {f"op{k.lower()}": v for k, v in LABELLED.items()} | {"cop": 1}, {}),
        ({"ctx": Q["question"], "endings": OPTIONS, "label": "1"}, {}),
        ({"question": "Which is a metal? (A) oak (B) tin (C) vitamin C (D) 42", "answer": "(B)"}, {}),
        (f'question,choices,answer\nWhich is a metal?,"{OPTIONS}",1\n', {"name": "rows.csv"}),
    ],
)
def test_each_layout_gives_lettered_options_and_a_letter(example_of, row, settings):
    example = example_of("choice", row, **settings)
    assert (example.prompt, json.loads(example.reference)["answer"]) == (ASKED, "B")


def test_a_gold_that_names_no_option_and_options_under_math_are_errors(example_of):
    with pytest.raises(
        UserError, match=r"rows.jsonl:1: answer is 4, which names none of the 4 options; set task.gold_is"
    ):
        example_of("choice", Q | {"choices": OPTIONS, "answer": 4})
    for row in (Q | {"choices": OPTIONS, "answer": 1}, Q | {"options": LABELLED, "label": "B", "answer": None}):
        with pytest.raises(UserError, match=r"set task\.kind: choice"):
            example_of("math", row)
    assert example_of("math", Q | {"choices": OPTIONS, "answer": "42"}).prompt == Q["question"]


def test_training_moves_the_gold_with_its_option_unless_an_option_speaks_of_the_others(example_of):
    task, letters = ChoiceTaskConfig(kind="choice", data="unused"), Counter()
    example = example_of("choice", Q | {"choices": OPTIONS, "answer": 1})
    for posed in (task_class(task).posed(example, task, seed) for seed in range(200)):
        letters[letter := json.loads(posed.reference)["answer"]] += 1
        assert (f"{letter}. tin" in posed.prompt, posed.id) == (True, example.id)
    assert min(letters[letter] for letter in "ABCD") > 30
    fixed = example_of("choice", Q | {"choices": ["tin", "lead", "Both A and B"], "answer": 2})
    assert {task_class(task).posed(fixed, task, seed) for seed in range(9)} == {fixed}


@pytest.mark.parametrize(
    "gold",
    [
        {"answer": ["tin", "Sn"]},
        {"golden_answers": '["tin", "Sn"]'},
        {"answer": {"value": "tin", "aliases": ["Sn"], "normalized_value": "x"}},
        {"answers": {"text": ["tin", "Sn"], "answer_start": [1, 2]}},
        {"answer": "tin", "answer_aliases": ["Sn"]},
        {"reward_model": {"style": "rule", "ground_truth": {"target": ["tin", "Sn"]}}},
    ],
)
def test_each_layout_gives_a_short_answers_aliases(example_of, gold):
    assert json.loads(example_of("qa", Q | gold).reference) == {
        "verifier": "qa",
        "answer": "tin",
        "alternatives": ["Sn"],
    }


def test_both_kinds_train_under_mixed_and_serve_as_suites(project):
    rows = {
        "choice": [{"question": each, "choices": ["cat", "moon"], "answer": 1} for each in tiny.PROMPTS[:30]],
        "qa": [{"question": each, "answer": ["the moon", "king"]} for each in tiny.PROMPTS[30:]],
    }
    for kind, own in rows.items():
        (project.folder / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own[:4]))
    suites = {kind: {"task": {"kind": kind, "data": f"{project.folder}/{kind}.jsonl"}, "kl": False} for kind in rows}
    project.task("mixed", [row | {"dataset": kind} for kind, own in rows.items() for row in own])
    project.edit(train={"steps": 2}, eval={"suites": suites, "samples": 2, "test_prompts": None}).run()
    metrics = {name for (name,) in project.sql("SELECT metric FROM test_metrics")}
    assert {"accuracy/choice", "accuracy/qa", "f1", "choice/accuracy", "qa/accuracy", "qa/f1"} <= metrics
    assert project.sql("SELECT max(value) > 0 FROM test_prompt_metrics WHERE metric = 'qa/f1'") == [(True,)]
