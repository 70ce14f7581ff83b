"""Data sets in the layouts in which they are published, and as spreadsheets leave them."""

import base64
import json
import pickle
import zlib
from contextlib import closing

import openpyxl
import pytest

import tiny
from grpoflow.config.tasks import CodeTaskConfig, CountdownTaskConfig, MathTaskConfig, MixedTaskConfig
from grpoflow.data.entries import read
from grpoflow.data.layouts import known_columns
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from grpoflow.rewards.functions import DEMONSTRATION
from grpoflow.tasks import reader_of
from grpoflow.verifiers import Checker, Sandbox
from stock import Built

CONFIGS = {"math": MathTaskConfig, "code": CodeTaskConfig, "mixed": MixedTaskConfig, "countdown": CountdownTaskConfig}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
SOUND = "cat;1\ndog;2\nking;3\n"


@pytest.fixture
def rows_of(tmp_path):
    """The prompt or chat, and the reference, of each row of a file or of one JSON row."""

    def rows_of(kind, content, name="rows.jsonl", demonstration=False, **settings):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        task = CONFIGS[kind](kind=kind, data=name, **settings)
        reader = reader_of(task, demonstration=demonstration)
        examples = [read(row, reader)[0] for row in read_rows(tmp_path / name, known_columns(task), task.columns)]
        return [(json.loads(each.messages or "0") or each.prompt, json.loads(each.reference)) for each in examples]

    return rows_of


def turns(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


@pytest.mark.parametrize(
    ("row", "prompt", "gold", "demonstration"),
    [
        (
            {"conversations": turns(("system", "Be brief."), ("human", "Q"), ("gpt", "So 8")), "answer": 8},
            CHAT,
            "8",
            "So 8",
        ),
        ({"messages": [*CHAT, {"role": "assistant", "content": "Add.\nA: 8"}]}, CHAT, "8", "Add.\nA: 8"),
        ({"instruction": "Add.", "input": "3 and 5", "output": "#### 8"}, "Add.\n\n3 and 5", "8", "#### 8"),
        ({"instruction": "Q", "input": "", "output": "8"}, "Q", "8", "8"),
        ({"Body": "B.", "Question": "Q", "Answer": 8}, "B.\n\nQ", "8", "8"),
        ({"question": "Q", "solution": ["Cube it.", "Done."], "final_answer": ["$8$"]}, "Q", "8", "Cube it.\n\nDone."),
        ({"question": "Q", "solution": "Cube it.", "final_answer": "['8']"}, "Q", "8", "Cube it."),
        # A usual column wins over each of those.
        ({"instruction": "I", "question": "Q", "answer": "8", "output": "9"}, "Q", "8", "9"),
        ({"question": "Q", "solution": r"\boxed{8}", "final_answer": "8.0"}, "Q", "8", r"\boxed{8}"),
    ],
    ids=range(9),
)
def test_math_layouts(rows_of, row, prompt, gold, demonstration):
    expected = {"verifier": "math", "answer": gold, DEMONSTRATION: demonstration}
    assert rows_of("math", row, demonstration=True) == [(prompt, expected)]


def test_a_setting_says_what_a_list_of_golds_holds(rows_of):
    row = {"prompt": "Q", "reward_model": {"ground_truth": ["$1$", 2]}}
    with pytest.raises(UserError, match=r"rows.jsonl:1: reward_model.ground_truth is a list.*task.gold_list"):
        rows_of("math", row)
    assert rows_of("math", row, gold_list="parts")[0][1]["answer"] == "1, 2"
    assert rows_of("math", row, gold_list="alternatives")[0][1]["alternatives"] == ["2"]


def test_columns_are_joined_in_the_order_given(rows_of):
    row = {"Question": "Q", "story": "S", "choices": ["a", "b"], "answer": "b"}
    assert rows_of("math", row, columns={"prompt": ["story", "question", "choices"]})[0][0] == "S\n\nQ\n\na\nb"
    with pytest.raises(UserError, match="no column 'stroy'; did you mean 'story'"):
        rows_of("math", row, columns={"prompt": ["stroy", "question"]})


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nQ [/INST]",
        "<|system|>\nBe brief.</s>\n<|user|>\nQ</s>\n<|assistant|>\n4</s>",
        "<\uff5cbegin\u2581of\u2581sentence\uff5c>Be brief.<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c>",
    ],
    ids=range(5),
)
def test_a_templated_prompt_is_read_as_its_chat(rows_of, text):
    for prompt in (text, [{"role": "user", "content": text}]):
        begun = [{"role": "assistant", "content": "<think>"}] if text.endswith("<think>") else []
        assert rows_of("math", {"prompt": prompt, "answer": "4"})[0][0] == CHAT + begun


def test_countdown_with_a_column_for_each_number(rows_of):
    table = "num1,num2,Num3,target\n4,3,,12\n2,6,7.0,19\n"
    assert [row["nums"] for _, row in rows_of("countdown", table, "p.csv")] == [[3, 4], [2, 6, 7]]
    assert rows_of("countdown", {"a": 4, "b": 3, "target": 1}, columns={"nums": ["a", "b"]})[0][1]["nums"] == [3, 4]
    with pytest.raises(UserError, match=r"p.csv:2: num1 holds one number.*nums: \[num1"):
        rows_of("countdown", table, "p.csv", columns={"nums": "num1"})


@pytest.mark.parametrize("source", ["openai/gsm8k", "lighteval/MATH", "HuggingFaceH4/MATH-500", "math_dapo", "aime24"])
def test_verls_math_sources_are_known(rows_of, source):
    row = {"data_source": source, "prompt": CHAT, "reward_model": {"ground_truth": "3"}}
    assert rows_of("mixed", row) == [(CHAT, {"verifier": "math", "answer": "3", "source": source.lower()})]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "input_output": json.dumps({"inputs": [["1", "2"], "3"], "outputs": ["a", "b"]})},
        {
            "description": "Q",
            "public_tests": {"input": ["1\n2"], "output": ["a"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["3"], "output": ["b"]},
        },
        {
            "prompt": CHAT,
            "reward_model": {"ground_truth": json.dumps({"inputs": ["1\n2", "3"], "outputs": ["a", "b"]})},
        },
        {"prompt": "Q", "tests": [{"input": "1\r\n2", "output": "a"}, {"input": "3", "output": "b"}]},
    ],
    ids=["apps", "codecontests", "code-r1", "cases"],
)
def test_tests_of_standard_input(rows_of, row):
    assert rows_of("code", row)[0][1] == {"verifier": "code", "inputs": ["1\n2", "3"], "outputs": ["a", "b"]}


@pytest.mark.parametrize("second", ['Boards of 12"', "Nothing closes it", 'A "quoted" word'])
def test_a_stray_quote_in_a_tsv_cell_is_refused_and_swallows_no_row(rows_of, second):
    questions = ["First", '"Half of 8?', "Then", second]
    with pytest.raises(UserError, match=r"p\.tsv:3: .* must be enclosed"):
        rows_of("math", "question\tanswer\n" + "".join(f"{question}\t1\n" for question in questions), "p.tsv")
    table = f'question\tanswer\n"""Half of 8?"\t1\n{second}\t1\n"Two\nlines"\t1\n'
    assert [prompt for prompt, _ in rows_of("math", table, "p.tsv")] == ['"Half of 8?', second, "Two\nlines"]


def test_a_workbooks_numbers_have_no_exponent(rows_of, tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["a", 0.00001], ["b", 2.5e20]):
        book.active.append(row)
    book.save(tmp_path / "p.xlsx")
    assert [row["answer"] for _, row in rows_of("math", None, "p.xlsx")] == ["0.00001", "25" + "0" * 19]


def test_decimal_commas_are_read_on_request(rows_of):
    golds = {"2,5": "2.5", "-1.200,50 €": "-1200.50 €", "2.400": "2400", "0.125": "0.125", "(2,5)": "(2,5)"}
    table = "question;answer\n" + "".join(f"Q;{gold}\n" for gold in golds)
    assert [row["answer"] for _, row in rows_of("math", table, "p.csv", decimal_comma=True)] == list(golds.values())


def on_table(project, table):
    (project.folder / "p.csv").write_text(table)
    return project.task("math", [], data=str(project.folder / "p.csv"))


def test_a_spreadsheets_leftovers_are_counted_and_named(project):
    table = f"question;answer\n{SOUND}moon;2,5\ndoor;#N/A\nhome;#DIV/0!\n#REF!;4\nTotal:;8,5\n"
    record = on_table(project, table).prepare().arm("e0").data.record
    assert sum(record["counts"].values()) == 4
    assert sorted(line.partition("p.csv:")[2][0] for line in record["dropped"]) == ["6", "7", "8", "9"]
    count, comma, _ = record["warnings"]
    assert count.startswith("2 dropped rows had a gold answer")
    assert "p.csv:5: the gold '2,5'" in comma
    assert "task.decimal_comma" in comma


def test_equal_prompts_with_different_golds_are_told_from_repeats(project):
    table = "context;question;answer\nx;cat;1\nx;dog;2\nx;king;3\ny;cat;1.0\nz;cat;9\n"
    splits = on_table(project, table).splits()
    assert ["a different answer" in line for line in splits.dropped] == [False, True]
    assert "1 dropped row had the prompt of another row and a different answer" in splits.summary[0]
    [unused] = splits.warnings
    assert "{prompt: [context, question]}" in unused
    assert not project.edit(task={"columns": {"prompt": ["context", "question"]}}).splits().dropped


def test_a_prompt_in_the_models_own_unknown_template_is_named(project):
    [dropped] = on_table(project, f"question;answer\n{SOUND}<user> a <end> <assistant>;1\n").splits().dropped
    assert "holds <user>" in dropped


def test_score_refuses_a_row_that_preparing_would_drop(cli, project):
    project.task("math", [{"question": "q", "answer": gold, "completion": f"#### {gold}"} for gold in ("#N/A", "3")])
    _, out, err = cli("score", project.config, project.data)
    assert [(row["gate"], row["reward"]) for row in map(json.loads, out.splitlines())] == [
        ("refused", None),
        ("pass", 1),
    ]
    assert "prompts.jsonl:1: refused: the gold answer '#N/A'" in err


def test_a_file_without_a_header_says_so_and_is_read_by_numbers(rows_of, tmp_path):
    book = openpyxl.Workbook()
    for row in (["Wie viele, bitte?", 2], ["Und nun, bitte?", 1]):
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    text = "Wie viele, bitte?{0}2\nUnd nun, bitte?{0}1\n"
    for name, content in (("rows.tsv", text.format("\t")), ("rows.csv", text.format(";")), ("rows.xlsx", None)):
        with pytest.raises(UserError, match=r"the header is missing.*\{prompt: 1, answer: 2\}"):
            rows_of("math", content, name)
        found = rows_of("math", content, name, columns={"prompt": 1, "answer": 2})
        assert [(prompt, own["answer"]) for prompt, own in found] == [
            ("Wie viele, bitte?", "2"),
            ("Und nun, bitte?", "1"),
        ]


def test_a_gold_that_is_an_object_is_named_with_its_keys(rows_of):
    with pytest.raises(UserError, match=r"reward_model\.ground_truth is an object, with the keys who, clues"):
        rows_of("math", {"prompt": CHAT, "reward_model": {"ground_truth": {"who": "Owl", "clues": 2}}})


@pytest.mark.parametrize(
    ("reply", "is_begun"),
    [
        ("Fine.\n<think>\n", True),
        ("Let me work on this.", True),
        ("So \\boxed{", True),
        ("12", False),
        ("It makes 11.", False),
    ],
)
def test_the_start_of_a_reply_is_kept_and_a_whole_reply_is_not(rows_of, reply, is_begun):
    chat = [*CHAT, {"role": "assistant", "content": reply}]
    assert rows_of("math", {"prompt": chat, "answer": "12"})[0][0] == (chat if is_begun else CHAT)


def test_the_policy_continues_a_begun_reply(project):
    chats = (
        [{"role": "user", "content": each}, {"role": "assistant", "content": "a the king:"}] for each in tiny.PROMPTS
    )
    built = Built(project.task("math", [{"prompt": chat, "answer": "3"} for chat in chats]))
    rollouts = built.first_batch().groups[0].rollouts
    shown = built.tokenizer.convert_tokens_to_ids(["the", "unknown"])
    assert list(rollouts.trajectories[0].token_ids[: rollouts.trajectories[0].prompt_length][-2:]) == shown
    assert all(each.text.startswith("a the king:") for each in rollouts.group.completions)


def test_livecodebench_has_calls_beside_programs_and_packs_its_private_cases(rows_of):
    def cases(*pairs):
        return json.dumps([{"input": given, "output": wanted, "testtype": "functional"} for given, wanted in pairs])

    starter = "class Solution:\n    def pick(self, items: List[int], at: Optional[int]) -> List[int]:\n        "
    row = {"question_content": "Pick.", "starter_code": starter, "metadata": '{"func_name": "pick"}'}
    row |= {"public_test_cases": cases(("[4, 5]\n0", "[4]"))}
    packed = (
        base64.b64encode(zlib.compress(pickle.dumps(each))).decode() for each in (cases(("[6, 7]\n1", "[7]")), print)
    )
    [(prompt, reference)] = rows_of("code", row | {"private_test_cases": next(packed)})
    answers = [f"```python\n{starter}return {value}\n```" for value in ("[items[at]]", "items[:1]", "items[at]")]
    with closing(Checker(Sandbox(), 1)) as checker:
        assert [bool(each) for each in checker.check([(reference, text) for text in answers])] == [True, False, False]
    assert "def pick" in prompt
    with pytest.raises(UserError, match="holds an object from builtins"):
        rows_of("code", row | {"private_test_cases": next(packed)})
