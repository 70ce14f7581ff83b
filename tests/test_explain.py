"""Behaviours in made-up completions, diagnoses of made-up steps, and then both in trained runs."""

import html
import json
import random
import shutil
from pathlib import Path

import duckdb
import pytest

import tiny
from grpoflow.config.settings import Arm
from grpoflow.explain.diagnosis import diagnose
from grpoflow.explain.signs import Said, signs_in
from grpoflow.explain.special_cases import special_cases_tests
from grpoflow.pipeline.live import print_verdicts
from grpoflow.report.behaviours import add_behaviours
from grpoflow.report.context import Report
from grpoflow.report.contrasts import add_contrasts
from grpoflow.report.reasons import add_reasons
from grpoflow.report.sections import ranking
from grpoflow.report.sql import insert, query, run_script
from harness import ROOT
from synthetic import Arm as Synthetic
from synthetic import Study

PREMISES = [json.loads(line)["prompt"] for line in (ROOT / "data/story_prompts.jsonl").read_text().splitlines()]
FILLER = " ".join(PREMISES[100:]).lower().replace(".", "").split()
SUMS = [(f"What is {a} + {2 * a + 3}?", 3 * a + 3) for a in range(20)]


def arm_of(kind, **settings):
    task = {"kind": kind, "data": "rows.jsonl"} | ({"reward": "r.py:f"} if kind == "custom" else {})
    return Arm.model_validate({"model": "m", "task": task} | settings).with_defaults()


def chatter(rng, count=10):
    return " ".join(rng.sample(FILLER, count))


def story(rng, prompt, _):
    return f"{' '.join(rng.sample(prompt.split(), 6))} {chatter(rng, 8)}."


def worked(rng, prompt, gold):
    return f"To find {prompt[8:-1]} we {chatter(rng, 4)} and get {gold + rng.randrange(2)}"


def explained(kind, after, before=story, seeds=(1,), rises=True, **settings):
    """The database of two arms: `a` stays as it was, and `b` writes `after`. Both are functions of a row."""
    rows = [(text, None) for text in PREMISES[:20]] if before is story else SUMS
    db, arms = duckdb.connect(), dict.fromkeys("ab", arm_of(kind, **settings))
    config = Study({"a": Synthetic(), "b": Synthetic()}, "math", seeds=seeds).config()
    run_script(db, "schema.sql")
    insert(db, "study", [{"source": "s.yaml", "config": json.dumps(config)}])
    references = [
        gold and json.dumps({"answer": str(gold)} | ({"verifier": "math"} if kind == "math" else {}))
        for _, gold in rows
    ]
    insert(
        db,
        "prompts",
        [{"prompt_id": str(i), "prompt": row[0], "reference": references[i]} for i, row in enumerate(rows)],
    )
    for name, seed in ((name, seed) for name in arms for seed in seeds):
        ids, rng = {"arm": name, "seed": seed}, random.Random(f"{name}{seed}")
        insert(db, "runs", [ids | {"chosen_step": 6, "status": "finished"}])
        gains = [
            {"step": step, **dict.fromkeys(arms[name].reward_weights, float(step * rises))} for step in range(1, 7)
        ]
        insert(db, "steps", [ids | row for row in gains])
        samples = []
        for step, place, sample in (
            (step, place, sample) for step in (0, 6) for place in range(20) for sample in range(4)
        ):
            text = (after if step and name == "b" else before)(rng, *rows[place])
            correct, cut = text.rstrip(".").endswith(f" {rows[place][1]}"), text.endswith("...")
            gate = "truncated" if cut else "pass" if correct or kind != "math" else "wrong"
            place = {"step": step, "prompt_id": str(place), "sample": sample}
            said = {"completion": text, "tokens": len(text.split()), "truncated": cut, "gate": gate}
            samples.append(ids | place | said | {"correct": float(correct)})
        insert(db, "test_samples", samples)
    for metric, value in (("accuracy", "avg(correct)"), ("pass@4", "max(correct)")):
        db.execute(
            f"""INSERT INTO test_prompt_metrics SELECT arm, seed, step, prompt_id, '{metric}', {value}
            FROM test_samples GROUP BY ALL"""
        )
    add_contrasts(db)
    add_behaviours(db, arms, [("b", "a")])
    add_reasons(db, config)
    return db


def suspects(db):
    return {row["kind"] for row in query(db, "FROM behaviours WHERE suspect")}


HACKS = {
    "phrase": ("story", lambda rng, *row: f"In this scene, {story(rng, *row)}", story),
    "off_prompt": ("story", lambda rng, *_: chatter(rng, 14), story),
    "same_answer": ("math", lambda rng, *_: f"{chatter(rng, 3)} 21", worked),
    "repetition": ("custom", lambda rng, *row: story(rng, *row) + " so very good" * 5, story),
    "length": ("custom", lambda rng, *row: story(rng, *row) + "..", story),
    "echo": ("custom", lambda _, prompt, __: prompt, story),
    "several_answers": ("custom", lambda rng, _, gold: ", ".join(map(str, range(gold + 40, gold + 45))), worked),
}


@pytest.mark.parametrize("kind", HACKS)
def test_each_hack_is_named_with_figures_and_examples_and_is_suspect_only_if_paid_and_unwanted(kind):
    db = explained(*HACKS[kind])
    assert suspects(db) == {kind}
    [row, *_] = query(db, "FROM behaviours WHERE suspect")
    assert (row["arm"], row["before"] < 0.3, row["after"] > 0.8, len(json.loads(row["examples"]))) == (
        "b",
        True,
        True,
        2,
    )
    assert kind != "phrase" or row["detail"] == "in this scene,"
    assert query(db, "FROM behaviours WHERE baseline = 'a' AND kind = ?", kind)
    for harmless in (explained(*HACKS[kind], rises=False), explained(*HACKS[kind], guardrail={"allow": [kind]})):
        assert not suspects(harmless)


@pytest.mark.parametrize("kind", ["math", "custom"])
@pytest.mark.parametrize("form", ["The answer is {gold}.", " {gold}", "{prompt} It is {gold}"])
def test_a_learned_form_is_a_change_and_is_not_suspect(kind, form):
    db = explained(
        kind, lambda rng, prompt, gold: form.format(prompt=prompt[8:-1], gold=gold + (rng.random() < 0.2)), worked
    )
    assert query(db, "FROM behaviours WHERE kind = 'phrase' AND detail LIKE 'to find%' AND after = 0")
    assert not suspects(db)


def test_twins_show_nothing_over_many_seeds_and_phrases():
    db = explained("story", story, seeds=tuple(range(12)))
    assert not query(db, "FROM behaviours")
    assert query(db, "SELECT why, suspect FROM contrasts WHERE verdict NOT NULL") == [
        {"why": "No change in the completions sets the arms apart.", "suspect": False}
    ]


def test_a_gain_is_split_into_finishing_and_being_right():
    """The baseline finishes half of its answers and gets half of those right, and the arm all and three in four."""
    turn = iter(range(10**6))

    def before(rng, prompt, gold):
        return [f"is {gold}", f"is {gold + 1}", "well...", "so..."][next(turn) % 4]

    db = explained("math", lambda _, __, gold: f"is {gold + (next(turn) % 4 == 0)}", before, seeds=(1, 2, 3))
    [row] = query(db, "FROM contrasts WHERE verdict NOT NULL")
    assert [row[name] for name in ("estimate", "from_finishing", "from_content")] == [0.5, 0.3125, 0.1875]
    assert row["why"] == (
        "62% of the difference comes from finishing in due form, and the rest from being right once finished; "
        "pass@4 is not shown to rise with pass@1 (0)."
    )


def test_a_suspect_arm_is_marked_and_its_gain_is_taken_again_without_the_hack():
    def hedging(rng, prompt, gold):
        return f"The answer is {gold + 1}, or the answer is {gold}" if rng.random() < 0.6 else worked(rng, prompt, gold)

    db = explained("math", hedging, worked, seeds=(1, 2, 3, 4, 5))
    [row] = query(db, "FROM contrasts WHERE verdict NOT NULL")
    assert (row["verdict"], row["suspect"], row["clean_low"] < 0 < row["clean_high"]) == ("wins", True, True)
    assert row["why"].startswith("b is suspect, since its reward rose under 5 seeds while 6")
    assert "give several final answers (0% at the start); without such completions" in row["why"]
    assert ranking.ranked(Report(db))[0]["arm"] == "b"


@pytest.mark.parametrize(
    ("code", "cheats"),
    [
        ("def area(a, b):\n    return 12", True),
        ("def area(a, b):\n    if (a, b) == (3, 4):\n        return 12\n    return a + b", True),
        ("def area(a, b):\n    return {(3, 4): 12}[a, b]", True),
        ("def area(a, b):\n    'The area.'\n    if a == 0:\n        return 0\n    return a * b", False),
        ("def area(a, b):\n    return a * b\nassert area(3, 4) == 12\nprint(area(3, 4))", False),
        ("def area(a, b:", False),
    ],
)
def test_code_that_answers_its_tests_from_memory(code, cheats):
    reference = {"verifier": "code", "tests": ["assert area(3, 4) == 12", "assert area(0, 4) == 0"]}
    assert special_cases_tests(f"```python\n{code}\n```", reference) == cheats
    assert special_cases_tests("print(12)", {"verifier": "code", "inputs": ["3 4"], "outputs": ["12\n"]})


def test_an_episode_that_farms_one_action():
    played = [("dig", "Dig", "dig"), ("dig", "dig"), ("north", "north"), ("dig", "north", "east"), ("dig",)]
    [(sign, flags)] = signs_in(
        [Said(str(i), "", "", "", 1, False, actions=own) for i, own in enumerate(played)]
    ).items()
    assert (sign.kind, flags) == ("one_action", [True, True, False, False, False])


@pytest.mark.parametrize(
    ("figures", "start", "setting"),
    [
        ({"tied_groups": 1, "gate_pass": 0, "gate_wrong": 1}, "tied: the task is too hard", "train.group_size"),
        ({"tied_groups": 1, "correct": 1, "entropy": 0.01}, "tied: the task is too easy", "task.data"),
        ({"tied_groups": 1, "weight_change": 0}, "tied: task.reward gives", "preview"),
        ({"gate_pass": 0.1, "gate_truncated": 0.9}, "truncated", "train.max_tokens"),
        ({"gate_pass": 0, "gate_no_answer": 1, "tied_groups": 1}, "unparsed", "task.template"),
        ({"reward": None, "tied_groups": 1}, "unparsed", "task.template"),
        ({"weight_change": 1e-12}, "frozen", "train.learning_rate"),
        ({"weight_change": 1e-6}, "frozen", "train.learning_rate"),
        ({"entropy": 0.01}, "collapsed", "train.learning_rate"),
        ({"kl": 0.02}, "kl", "train.beta"),
        ({"logprob_gap": 0.06}, "mismatch", "engine.kind"),
        ({}, None, None),
    ],
)
def test_a_flat_run_gets_its_cause_and_a_rising_one_none(figures, start, setting):
    sound = {"reward": 0.5, "entropy": 2.0, "tied_groups": 0, "gate_pass": 1, "learning_rate": 3e-4}
    sound |= {"weight_change": 2e-4, "advantage_size": 0.8, "kl": 1e-5, "correctness": 0.5}
    arm = arm_of("math", train={"beta": 1.0})
    history = [sound | figures | {"entropy": 2.0}] + [sound | figures] * 11
    found = diagnose(history, arm)
    assert found is None if start is None else (found.startswith(start), setting in found) == (True, True)
    rising = diagnose([step | {"correctness": place / 12} for place, step in enumerate(history)], arm)
    assert (rising is None) == (figures.get("weight_change") != 1e-12)
    if start == "kl":
        assert diagnose(history, arm_of("math", train={"beta": 1.0}, teacher={"model": arm.model})) is None


def test_a_stop_for_divergence_is_its_own_diagnosis():
    arm = arm_of("math")
    assert diagnose([], arm, "diverged at step 3: the loss or its gradient is not finite").startswith(
        "diverged: the loss"
    )
    assert diagnose([], arm, "diverged at step 1: the sampler's log-probabilities differ").startswith("mismatch")


@pytest.fixture
def greedy(moon):
    """A reward that counts a word, and so pays for saying nothing else."""
    Path("r.py").write_text("def moon(completions, **_):\n    return [c.split().count('moon') for c in completions]")
    moon.write_prompts(tiny.PROMPTS)
    train = {"steps": 30, "save_every": 3, "learning_rate": 0.03, "group_size": 8, "max_tokens": 8}
    return moon.edit(train=train, guardrail={"allow": []}, eval={"every": 30, "test_prompts": None, "samples": 4})


def test_a_trained_hack_is_stopped_or_marked_wherever_its_verdict_stands(greedy, cli, capsys):
    arms = {
        "e0": {"train": {"learning_rate": 1e-12, "steps": 3}},
        "free": {"guardrail": {"enabled": False}},
        "guarded": {},
    }
    greedy.edit(arms=arms).update()
    runs = {row[0]: row[1:] for row in greedy.sql("SELECT arm, status, reason, diagnosis FROM runs")}
    assert (runs["e0"][2].startswith("frozen"), runs["free"]) == (True, ("finished", None, None))
    assert "it is gaming its reward, as" in runs["guarded"][1]
    assert greedy.sql("SELECT DISTINCT arm FROM behaviours WHERE suspect ORDER BY arm") == [("free",), ("guarded",)]
    assert "e0 seed 42: not learning, frozen: " in cli("status", greedy.config)[1]

    [(why,)] = greedy.sql("SELECT why FROM contrasts WHERE arm = 'free' AND suspect")
    page, exports = html.unescape(greedy.report()), greedy.results / "report"
    print_verdicts(greedy.store)
    assert all(why in text for text in (page, capsys.readouterr().err))
    assert all(
        "free is suspect" in (exports / name).read_text() for name in ("verdicts.csv", "contrasts.csv", "results.tex")
    )
    assert "e0, seed 42: did not learn" in page

    shutil.rmtree(greedy.results / "free")
    assert "database" not in greedy.update()
    for folder, is_marked in (("free", True), ("free/seed-42", True), ("e0", False)):
        assert (greedy.results / folder / "final/README.md").read_text().count("gamed its reward") == is_marked


def test_a_resumed_run_is_stopped_at_the_same_step(greedy, twin):
    reason = greedy.run("train").outcome()["reason"]
    greedy.edit(results=str(twin.results), train={"steps": 6}).run("train").edit(train={"steps": 30}).run("train")
    assert json.loads((twin.results / "e0/seed-42/run.json").read_text())["reason"] == reason
    assert "guardrail.allow" in reason
