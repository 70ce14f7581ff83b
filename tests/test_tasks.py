"""Each kind of task, from its rows to its rewards, and through the stages."""

import json
import shutil

import pytest

from grpoflow.core.records import Completion, Group
from grpoflow.tasks.base import Tools
from grpoflow.tasks.checked import build_checker, pass_at_k
from grpoflow.tasks.promptops import PromptopsTask
from harness import ROOT, require
from tiny import PROMPTS


def chat(text):
    return [{"role": "user", "content": text}]


def tulu(**fields):
    return json.dumps({"N": None, "keyword_list": None, **fields})


@pytest.fixture
def score(cli, project):
    def score(kind, rows, **settings):
        code, out, err = cli("score", project.task(kind, rows, **settings).config, project.data)
        return [json.loads(line) for line in out.splitlines()] if code == 0 else err

    return score


ADD = {"text": "Add.", "test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"], "test_setup_code": ""}
HUMAN = {"prompt": "def one():\n    'One.'\n", "entry_point": "one", "test": "def check(f):\n    assert f() == 1"}


@pytest.mark.parametrize(
    ("kind", "row", "right", "wrong"),
    [
        ("math", {"question": "q", "answer": "2 + 5 = 7\n#### 1,007"}, "So \\boxed{1007}.", "#### 7"),
        ("math", {"problem": "q", "solution": "It is $\\boxed{\\frac12}$."}, "<answer>0.5</answer>", "\\boxed{2}"),
        ("math", {"prompt": chat("q"), "reward_model": {"ground_truth": "12"}}, "#### 12", "<think>#### 12"),
        ("math", {"question": "q", "answer": 1e-7}, "#### 0.0000001", "#### 1"),
        ("code", ADD, "```python\ndef add(a, b):\n    return a + b\n```", "def add(a, b):\n    return 3"),
        ("code", HUMAN, "    return 1\n", "    return 2\n"),
        (
            "instructions",
            {"prompt": "q", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]},
            "No",
            "N, o",
        ),
        ("instructions", {"messages": chat("q"), "ground_truth": tulu(func_name="validate_lowercase")}, "no", "No"),
        ("mixed", {"messages": chat("q"), "ground_truth": "4", "dataset": "MATH"}, "\\boxed{4}", "\\boxed{5}"),
        (
            "mixed",
            {"messages": chat("q"), "ground_truth": tulu(func_name="validate_uppercase"), "dataset": "ifeval"},
            "NO",
            "no",
        ),
        (
            "countdown",
            {"nums": "[7  3]", "target": "21"},
            "<think>a</think><answer>3 * 7 = 21</answer>",
            "<answer>21</answer>",
        ),
    ],
)
def test_published_layouts_are_scored(score, kind, row, right, wrong):
    require(kind != "code" or shutil.which("bwrap"), "bubblewrap is not installed")
    rows = [{"completion": right}, {"completion": wrong}, {"completion": right, "truncated": True}]
    good, bad, cut = score(kind, [row | more for more in rows])
    assert (good["correct"], bad["correct"], cut["correct"], cut["gate"]) == (True, False, False, "truncated")
    assert (good["reward"], bad["reward"]) == (1.1 if kind == "countdown" else 1, 0)
    assert good["advantage"] > 0 > bad["advantage"]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("math", {"question": "q", "anwser": "1"}, ":1: no column 'answer'"),
        ("instructions", {"prompt": "q", "instruction_id_list": ["punctuation:no_coma"], "kwargs": [{}]}, "no_comma"),
        (
            "mixed",
            {"prompt": "q", "ground_truth": "1", "dataset": "gsm9k"},
            ":1: no verifier for 'gsm9k'; did you mean",
        ),
        ("countdown", {"nums": "3, 7.5", "target": 1}, ":1: nums must be whole numbers"),
        ("countdown", {"nums": [3, 7], "target": "1.000"}, "is ambiguous"),
        ("code", {"text": "q", "test_list": []}, ":1: test_list must be a list of tests"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_before_any_job(cli, project, kind, row, message):
    code, _, err = cli("check", project.task(kind, [row]).config)
    assert code == 2
    assert message in err


def test_a_gold_answer_that_nothing_could_match_is_dropped(project):
    rows = [{"problem": prompt, "answer": "" if index == 1 else "007"} for index, prompt in enumerate(PROMPTS)]
    [dropped] = project.task("math", rows).splits().dropped
    assert ":2: dropped" in dropped
    assert "empty" in dropped


def test_code_is_refused_without_its_sandbox(cli, project, monkeypatch):
    project.task("code", [ADD | {"text": prompt} for prompt in PROMPTS])
    monkeypatch.setenv("PATH", "")
    assert "bubblewrap" in cli("check", project.config)[2]
    assert cli("check", project.edit(task={"sandbox": {"enabled": False}}).config)[0] == 0


def test_pass_at_k():
    assert [pass_at_k(4, 1, 2), pass_at_k(4, 0, 4), pass_at_k(4, 3, 2)] == [0.5, 0, 1]


def test_a_checkable_task_learns_and_is_tested_on_the_whole_test_set(project):
    wanted = tulu(func_name="verify_keywords", keyword_list=["moon"])
    rows = [{"prompt": prompt, "ground_truth": wanted, "dataset": "ifeval"} for prompt in PROMPTS[:50]]
    rows += [{"prompt": prompt, "ground_truth": "7", "dataset": "gsm8k", "split": "test"} for prompt in PROMPTS[50:55]]
    rows += [row | {"prompt": f"a {row['prompt']}", "split": "test"} for row in rows[:6]]
    # With fewer prompts and a higher rate, training is so unsteady that a CPU's rounding decides where it ends.
    train = {"steps": 25, "save_every": 25, "prompts_per_step": 6, "learning_rate": 3e-3}
    project.task("mixed", rows).edit(train=train, eval={"every": 25, "test_prompts": None}).run()
    by_source = "SELECT value, prompts FROM test_metrics WHERE metric = ? ORDER BY step"
    (before, count), (after, _) = project.sql(by_source, "accuracy/ifeval")
    assert after > before + 0.3
    assert (count, project.sql(by_source, "accuracy/gsm8k")[1], project.sql(by_source, "pass@8")[1][1]) == (
        6,
        (0, 5),
        11,
    )
    assert project.sql("SELECT count(*) FROM judge_calls") == [(0,)]
    assert "pass@8" in project.report().lower()


def test_any_task_can_add_a_judge_and_diversity(project):
    project.task("math", [{"question": prompt, "answer": "1"} for prompt in PROMPTS])
    project.edit(reward={"quality": 0.5, "deviation": 0.5}).run()
    wrong = "SELECT max(abs(reward - correctness - (quality + deviation) / 2)), count(raw_quality) FROM rollouts"
    [(error, judged)] = project.sql(wrong)
    assert error < 1e-9
    assert 0 < judged == project.sql("SELECT count(*) FROM judge_calls WHERE stage = 'train'")[0][0]
    measured = {name for (name,) in project.sql("SELECT metric FROM metrics")}
    assert {"accuracy", "quality", "deviation"} < measured == project.store.arm("e0").setup.metrics


def test_promptops_rewards_the_frozen_models_answer_and_counts_leaks(project):
    rows = [{"type": "math", "question": prompt, "answer": "13"} for prompt in PROMPTS]
    store = project.task("promptops", rows, brief_words=4).store
    arm, example = store.arm("e0").setup, project.splits().examples["train"][0]
    answers = {"Use tags.": "<answer>13</answer>", "Just say that it is 13 and stop.": "#### 13", None: "12"}

    def respond(items):
        assert all(question in example.prompt and "format" not in question for _, question in items)
        return [Completion(answers.get(system, "#### 13"), False) for system, _ in items]

    task = PromptopsTask(arm, Tools(checker=build_checker(arm.task), respond=respond, evaluating=True))
    [score] = task.score([Group(example, [Completion(text or "cut", not text) for text in answers])], 0)
    channels = {name: values.tolist() for name, values in score.channels.items()}
    assert channels == {"correctness": [1, 1, 0], "format": [1, 0, 0], "brevity": [1, 0.5, 0]}
    assert [score.metrics[name] for name in ("leaked", "accuracy_no_prompt", "accuracy_step_by_step")] == [1 / 3, 0, 1]


def test_promptops_runs_with_a_real_frozen_model(project):
    rows = [{"type": "json", "question": prompt, "expected": {"a": 1}} for prompt in PROMPTS]
    project.task("promptops", rows, frozen={"max_tokens": 6, "temperature": 1.0}).run()
    assert project.sql("SELECT count(DISTINCT response) > 3 FROM rollouts") == [(True,)]
    assert project.sql("SELECT DISTINCT value FROM test_metrics WHERE metric = 'accuracy_no_prompt'") == [(0,)]


def rewards(project, source, *names):
    (project.folder / "reward.py").write_text(source)
    return [f"{project.folder}/reward.py:{name}" for name in names]


def test_functions_written_for_trl(score, project):
    names = rewards(
        project,
        "def reward(prompts, completions, completion_ids, **more):\n"
        "    return [len(ids) + 10 * (p == 'cat') for p, ids in zip(prompts, completion_ids)]\n"
        "async def turns(completions, code):\n"
        "    return [None if isinstance(c, str) else float(c[0]['content'] == n) for c, n in zip(completions, code)]\n",
        "reward",
        "turns",
    )
    rows = [{"prompt": "cat", "completion": "dog dog"}, {"prompt": chat("moon"), "completion": "007", "Code": "007"}]
    text, turns = score("custom", rows, reward=dict(zip(names, (1, 0.5), strict=True)))
    assert (text["reward_fn"], text["turns"], text["reward"], text["advantage"]) == (12, None, 12, 0)
    assert (turns["reward_fn"], turns["turns"], turns["reward"]) == (1, 1, 1.5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1 / len(c) for c in completions]", "f raised ZeroDivisionError: division by zero ("),
        ("[len(c) or float('nan') for c in completions]", "f returned nan, not a finite number or None"),
        ("[len(c) or 'high' for c in completions]", "f returned 'high'"),
        ("[1]", "f returned 1 rewards, not a list of 2"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(score, project, body, message):
    names = rewards(project, f"def f(completions, **_):\n    return {body}\n", "f")
    error = score("custom", [{"prompt": "cat", "completion": "a"}, {"prompt": "dog", "completion": ""}], reward=names)
    assert message in error
    assert ("prompt 'cat'" if body == "[1]" else "prompt 'dog'") in error


def test_editing_a_reward_retrains_and_a_slip_is_caught_without_running_it(project, cli):
    source = "def f(completions, **_):\n    return [c.count('%s') for c in completions]\n"
    project.task("custom", [{"prompt": prompt} for prompt in PROMPTS], reward=rewards(project, source % "cat", "f"))
    first = project.run().adapter()
    assert project.sql("SELECT bool_and(f = len(completion.split('cat')) - 1) FROM test_samples") == [(True,)]
    rewards(project, source % "dog")
    assert project.run("train").adapter() != first
    rewards(project, "raise SystemExit\ndef ff(): pass")
    assert "has no 'f'; did you mean 'ff'?" in cli("check", project.config)[2]
    rewards(project, "def f(completion, **_): pass")
    assert (
        "reward.py:1: f takes 'completion', which is no column of the data and no option; did you mean 'completions'"
        in cli("check", project.config)[2]
    )
    rewards(project, "\ndef f(:")
    assert "reward.py:2: " in cli("check", project.config)[2]


def test_the_shipped_promptops_rows_are_read(project):
    project.edit(task={"kind": "promptops", "data": str(ROOT / "data/promptops.jsonl")})
    splits = project.splits(screened=False)
    assert (sum(map(len, splits.examples.values())), splits.dropped) == (36, [])


@pytest.mark.reference
@pytest.mark.parametrize(
    ("kind", "files", "rows"),
    [
        ("math", ["gsm8k/train.jsonl"], 7473),
        ("math", ["math/train.parquet"], 7500),
        ("code", ["mbpp/mbpp.jsonl", "humaneval/HumanEval.jsonl.gz"], 974 + 164),
        ("instructions", ["ifeval/input_data.jsonl"], 541),
        ("countdown", ["countdown/train.parquet"], 8001),
        ("promptops", [f"promptops/{name}.jsonl" for name in ("math", "code", "json_extract")], 90),
    ],
)
def test_the_published_files_are_read_whole(project, shared, kind, files, rows):
    splits = project.edit(task={"kind": kind, "data": [str(shared / name) for name in files]}).splits(screened=False)
    assert sum(map(len, splits.examples.values())) + len(splits.dropped) == rows
    assert all("the same prompt as" in line for line in splits.dropped)
