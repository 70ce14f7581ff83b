"""The judge's scale and `reward.tau` follow the untrained model, and evaluation has a second embedder."""

import json

import numpy as np
import pytest

import tiny
from grpoflow import scoring
from grpoflow.config.evaluation import EMBEDDER, SECOND_EMBEDDER
from grpoflow.errors import UserError
from grpoflow.judge import Caller
from grpoflow.judge.embedded import Scale
from grpoflow.judge.estimate import study_calls
from grpoflow.pipeline.preflight import preflight
from grpoflow.planning.shared import Shared
from grpoflow.store import changes
from grpoflow.study import inputs
from grpoflow.study.load import load_study


@pytest.fixture
def unscaled(project, models):
    """A judge without a scale of its own, like the shipped one."""
    weights = json.loads(models["weights"].read_text())
    del weights["center"], weights["spread"]
    (path := project.folder / "unscaled.json").write_text(json.dumps(weights | {"format": 2}))
    return project.edit(judge={"weights": str(path)}, train={"steps": 2})


def test_the_scale_spreads_any_scores_around_five_and_pays_nothing_for_length():
    rng = np.random.default_rng(0)
    length = rng.uniform(2, 4, 401)
    scores = (scale := Scale.of(raw := 30 + 7 * length + rng.normal(0, 0.1, 401), length)).scores(raw, length)
    assert np.percentile(scores, [25, 50, 75]) == pytest.approx([3.5, 5, 6.5], abs=0.25)
    assert abs(np.corrcoef(scores, length)[0, 1]) < 0.05
    assert scale.scores(raw[:1], np.array([0.0])) == scale.scores(raw[:1], length.min(keepdims=True))
    with pytest.raises(UserError, match="has no scale"):
        Scale.of(np.ones(9), np.ones(9))


def test_each_arm_trains_on_its_own_scale_and_all_are_measured_on_one(unscaled, tmp_path, cli):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "cat", "completion": "the dog ran home"}))
    before = cli("score", unscaled.config, rows)[1]
    assert not (unscaled.results / "store" / "anchors").exists()
    arms = {"e0": {}, "short": {"train": {"max_tokens": 6}}, "told": {"train": {"steps": 0}, "task": {"system": "cat"}}}
    unscaled.edit(arms=arms).run()
    assert json.loads(cli("score", unscaled.config, rows)[1]) == pytest.approx(json.loads(before))
    store = unscaled.store
    tested = (store.arm(name) for name in arms)
    scores = [arm.scores(arm.samples(42)["test", 0], "test")[""] for arm in tested]
    assert len({each.spec.content["eval.anchor"] for each in scores}) == 1
    for name in ("e0", "short"):
        setup, caller = store.arm(name).setup, Caller("test")
        with Shared() as shared:
            task = scoring.build_task(store, setup, scoring.judge_of(store, setup, caller, shared), caller, shared, 2)
            groups = scoring._untrained(store, setup, 1.0, None, shared)
            passing = [score.values["quality"] for score in task.score(groups, None)]
        assert (task.tools.tau, np.nanmedian(passing)) == pytest.approx((5, 5), abs=0.7)


def test_tau_is_the_api_judges_median_of_the_untrained_model_and_is_paid_for_once(project, provider):
    arms = {"e0": {}, "e1": {"reward": {"deviation": 0.5}}, "fixed": {"reward": {"deviation": 0.5, "tau": 2.0}}}
    store, found = project.edit(judge=provider.judge(), arms=arms).prepare(), []
    for name in (*arms, "e1"):
        setup, caller, before = store.arm(name).setup, Caller("train", name, 42), len(provider.requests)
        with Shared() as shared:
            judge = scoring.judge_of(store, setup, caller, shared)
            task = scoring.build_task(store, setup, judge, caller, shared, 4)
            found.append((task.tools.tau, len(provider.requests) > before))
    items = scoring._fittest(scoring._untrained(store, setup, 1.0, None, Shared()), task)
    median = np.median(judge.rate(items, None))
    assert found == [(5, False), (median, True), (2, False), (median, False)]
    counts = dict.fromkeys(arms, store.arm("e0").data.record["counts"])
    [planned] = [calls.count for calls in study_calls(store.study, counts) if calls.stage == "tau"]
    assert len(provider.requests) <= planned == 4 * counts["e0"]["train"]


def test_a_new_shipped_judge_does_not_retrain_stored_runs_unasked(project, models, monkeypatch):
    del project.settings["judge"]
    monkeypatch.setattr(inputs, "SHIPPED_WEIGHTS", models["weights"])
    monkeypatch.setattr(changes, "EARLIER_WEIGHTS", models["weights"])
    project.edit(train={"steps": 2}).run("train")
    newer = json.loads(models["weights"].read_text()) | {"center": 0.1}
    (path := project.folder / "newer.json").write_text(json.dumps(newer))
    monkeypatch.setattr(inputs, "SHIPPED_WEIGHTS", path)
    with pytest.raises(UserError, match=rf'to keep the runs:  judge: {{weights: "{models["weights"]}"}}'):
        preflight(project.store)
    assert project.edit(judge={"weights": str(models["weights"])}).store.arm("e0").run(42).outcome.exists()
    preflight(project.edit(judge={"weights": None}).store)


def test_the_default_embedder_gets_a_second_opinion_and_the_users_own_does_not(project, models):
    def measured_by():
        return {arm.eval.embedder for arm in load_study(project.config).arms.values()}

    assert measured_by() == {str(models["embedder"])}
    project.edit(embedder=EMBEDDER)
    assert measured_by() == {SECOND_EMBEDDER}
    project.edit(arms={"other": {"embedder": SECOND_EMBEDDER}})
    assert measured_by() == {EMBEDDER}


def test_the_report_shows_where_the_embedders_disagree_and_the_judge_is_asked_once(project, tmp_path):
    project.edit(eval={"embedder": str(tiny.make_embedder(tmp_path / "e", 1))}, train={"steps": 2})
    page = project.edit(arms={"e1": {"train": {"learning_rate": 0.05}}}).run().report()
    assert "Where the embedders disagree" in page
    assert "The difference in deviation, by the training embedder, is" in page
    assert "by the training judge" not in page
    judged = """SELECT count(quality) FROM (FROM samples UNION ALL BY NAME FROM test_samples)
        WHERE step > 0 OR arm = 'e0'"""
    assert project.sql("SELECT count(*) FROM judge_calls WHERE stage = 'eval'") == project.sql(judged)
