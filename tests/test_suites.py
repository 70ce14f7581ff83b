"""New questions of finished runs: added metrics, suites, KL, a common store and overlapping data."""

import json
from math import comb

import pytest
import torch

import grpoflow
from grpoflow.errors import UserError
from grpoflow.store.layout import Store
from grpoflow.store.unused import unused
from grpoflow.study.load import load_study
from tiny import PROMPTS, WORDS

METRICS = """
def letters(completions, **_):
    return [len(text) for text in completions]

def level_of(completions, level, **_):
    return level
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


@pytest.fixture
def study(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    (project.folder / "m.py").write_text(METRICS)
    (project.folder / "r.py").write_text("def moon(completions, **_):\n    return ['moon' in c for c in completions]")
    write_rows(project.data, [{"prompt": prompt, "level": len(prompt)} for prompt in PROMPTS])
    write_rows(
        project.folder / "more.jsonl", [{"prompt": f"{word} a", "level": 7, "split": "odd"} for word in WORDS[:5]]
    )
    return project.edit(train={"steps": 2}, eval={"samples": 4})


def suite(**settings):
    return {"task": {"kind": "custom", "data": "more.jsonl", "reward": "r.py:moon"}, **settings}


def test_metrics_and_suites_are_added_to_finished_runs(study):
    study.edit(arms={"e1": {"reward": {"deviation": 0.5}}}).update()
    trained, calls = study.trained(), study.sql("SELECT count(*) FROM judge_calls")

    assert study.edit(eval={"metrics": ["m.py:letters", "m.py:level_of"]}).update() == {"prepare", "score", "database"}
    for table in ("samples", "test_samples"):
        wrong = (
            f"FROM {table} JOIN prompts USING (prompt_id) WHERE (letters, level_of) != (len(completion), len(prompt))"
        )
        assert study.sql(f"SELECT count(letters) > 0, (SELECT count(*) {wrong}) FROM {table}") == [(True, 0)]

    suites = {"greedy": suite(temperature=0, samples=1, max_tokens=5), "free": suite(samples=3, kl=False)}
    study.edit(eval={"suites": suites}, comparison={"metric": "free/letters", "quality_metric": "greedy/kl"})
    assert study.update() == {"prepare", "sample", "score", "database"}
    assert (study.trained(), study.sql("SELECT count(*) FROM judge_calls")) == (trained, calls)
    assert study.sql(
        "SELECT suite, count(*), max(tokens) <= 5, min(level_of) FROM test_samples WHERE arm = 'e1' AND step = 2 "
        "AND suite NOT NULL GROUP BY suite ORDER BY suite"
    ) == [("free", 15, False, 7), ("greedy", 5, True, 7)]
    names = {name for (name,) in study.sql("SELECT metric FROM test_metrics WHERE metric LIKE '%/%'")}
    each = ("reward", "moon", "truncated", "tokens", "letters", "level_of")
    assert names == {"greedy/kl", *(f"{name}/{metric}" for name in suites for metric in each)}
    assert study.sql("SELECT metric, prompts FROM contrasts WHERE verdict IS NOT NULL") == [("free/letters", 5)]
    assert "in the suite greedy" in study.report()
    assert not unused(study.store)
    assert study.update() == set()

    # Greedy text and its KL, worked out from the published result.
    model, tokenizer = grpoflow.load(study.results / "e1/final")
    rows = study.sql(
        "SELECT prompt, completion, tokens, kl FROM test_samples JOIN prompts USING (prompt_id) "
        "WHERE arm = 'e1' AND step = 2 AND suite = 'greedy'"
    )
    for prompt, completion, tokens, kl in rows:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**asked, do_sample=False, max_new_tokens=5)
        assert tokenizer.decode(ids[0, -tokens:]).removesuffix("<end>").strip() == completion
        with torch.no_grad():
            trained = torch.distributions.Categorical(logits=model(ids).logits[0, -tokens - 1 : -1])
            with model.disable_adapter():
                start = torch.distributions.Categorical(logits=model(ids).logits[0, -tokens - 1 : -1])
        assert 1e-4 < kl == pytest.approx(torch.distributions.kl_divergence(trained, start).mean().item(), abs=1e-5)
    assert study.sql("SELECT DISTINCT value FROM test_metrics WHERE metric = 'greedy/kl' AND step = 0") == [(0,)]


def test_a_checked_suite_gives_pass_at_k_curves_and_an_overlap_is_named(study, cli):
    rows = [
        {"prompt": prompt, "instruction_id_list": ["keywords:existence"], "kwargs": [{"keywords": ["moon"]}]}
        for prompt in PROMPTS[:20]
    ]
    task = {"kind": "instructions", "data": write_rows(study.folder / "say.jsonl", rows)}
    study.edit(eval={"suites": {"say": {"task": task, "samples": 8, "kl": False}}})
    before = cli("check", study.config)[1]
    study.run()
    [(shared,)] = study.sql("SELECT shared FROM test_overlaps")
    warning = f"{shared} of the 20 prompts of the suite say are also in the training data of e0"
    assert 10 < shared < 20
    assert warning in before
    study.report()
    right = [
        count
        for (count,) in study.sql(
            "SELECT sum(correct)::INT FROM test_samples WHERE step = 2 AND suite = 'say' GROUP BY prompt_id"
        )
    ]
    expected = sum(1 - comb(8 - count, 4) / comb(8, 4) for count in right) / 20
    assert 0 < expected < 1
    assert study.sql("SELECT value FROM test_metrics WHERE metric = 'say/pass@4' AND step = 2") == [
        (pytest.approx(expected),)
    ]
    assert (study.results / "report/pass-at-k-say.svg").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval": {"suites": {"a/b": suite()}}}, "a suite's name is up to 60"),
        (
            {"eval": {"suites": {"s": {"task": {"kind": "math", "data": "none.jsonl"}}}}},
            "eval.suites.s.task.data: none.jsonl",
        ),
        (
            {"eval": {"suites": {"s": {"task": {"data": "more.jsonl", "test_share": 0.2}}}}},
            "s.task.test_share: does nothing",
        ),
        ({"eval": {"metrics": "m.py:leters"}}, "eval.metrics: m.py has no 'leters'"),
        ({"eval": {"metrics": "r.py:moon", "suites": {"s": suite()}}}, "'moon' is already a channel or metric"),
        ({"eval": {"suites": {"s": suite()}}, "comparison": {"metric": "s/acc"}}, "no arm measures 's/acc'"),
        (
            {"eval": {"suites": {"s": suite()}, "select": "best"}, "comparison": {"metric": "s/moon"}},
            "test prompts only",
        ),
    ],
)
def test_bad_settings_are_refused(study, changes, message):
    with pytest.raises(UserError, match=message):
        load_study(study.edit(**changes).config)


def test_a_baseline_is_trained_once_for_two_studies_and_paired_by_seed(study):
    study.edit(seeds=[1, 2]).update()
    first, trained = study.config.rename(study.folder / "lab.yaml"), study.trained()
    lab = Store(load_study(first))
    study.results, study.settings["arms"] = study.folder / "mine", {"new": {"reward": {"deviation": 0.5}}}
    study.edit(results="mine", contrasts=[{"arm": "new", "baseline": "lab.yaml:e0"}], seeds=[2])
    with pytest.raises(
        UserError, match=r"contrasts.0.baseline: its runs are in another store; set store: results/store"
    ):
        load_study(study.config)

    study.edit(store="results/store").update()
    steps = {path: path.stat().st_mtime_ns for path in lab.root.glob("runs/*/*/steps/0*.json")}
    assert steps.items() > trained.items()
    assert len(steps) == 3 * 2
    assert study.sql("SELECT DISTINCT arm FROM judge_calls") == [("new",)]
    assert study.sql("SELECT arm, baseline, seeds FROM contrasts WHERE verdict IS NOT NULL") == [("new", "lab.e0", 1)]
    assert study.adapter("lab.e0", 2) == (lab.published("e0", 2) / "final/adapter_model.safetensors").read_bytes()
    assert not unused(lab)


def test_naming_a_store_keeps_the_runs_that_a_study_has(study):
    study.update()
    trained, calls = set(study.trained().values()), study.sql("SELECT count(*) FROM judge_calls")
    study.edit(store="lab").update()
    assert {path.stat().st_mtime_ns for path in study.folder.glob("lab/runs/*/*/steps/0*.json")} == trained
    assert study.sql("SELECT count(*) FROM judge_calls") == calls
