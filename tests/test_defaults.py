"""What a study that sets nothing gets."""

from pathlib import Path

import numpy as np
import pytest

from grpoflow.config.settings import GuardrailConfig
from grpoflow.config.tasks import CustomTaskConfig
from grpoflow.errors import UserError
from grpoflow.pipeline.preflight import preflight, require_budget
from grpoflow.stats.intervals import ENOUGH_SEEDS
from grpoflow.store.layout import Store
from grpoflow.study.load import load_study
from grpoflow.study.setups import Setup
from grpoflow.train import guardrail
from tiny import PROMPTS


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "{text}"}}\n' for text in PROMPTS))

    def load(*lines, task="kind: story"):
        Path("s.yaml").write_text("\n".join(["model: org/model", f"task: {{data: rows.jsonl, {task}}}", *lines]))
        return load_study(Path("s.yaml"))

    return load


def test_a_study_that_sets_nothing_can_reach_a_verdict_on_the_fast_and_planned_path(load):
    study = load("arms: {a: {}}")
    assert len(study.seeds) >= ENOUGH_SEEDS
    assert (study.arms["a"].resources.runs_per_job, study.arms["a"].resources.plan_memory) == ("auto", True)


def test_each_adapter_brings_its_learning_rate_unless_the_study_sets_one(load):
    arms = "arms: {a: {}, b: {adapter: {kind: full}}, c: {adapter: {kind: direft}}}"
    assert [arm.train.learning_rate for arm in load(arms).arms.values()] == [3e-4, 1e-5, 1e-4]
    assert {arm.train.learning_rate for arm in load(arms, "train: {learning_rate: 3e-4}").arms.values()} == {3e-4}


@pytest.mark.parametrize(
    ("task", "tokens"), [("kind: story", 128), ("kind: code", 512), ("kind: math, thinking: true", 4096)]
)
def test_each_task_brings_its_length_and_so_does_a_suite(load, task, tokens):
    arm = load("arms: {a: {}}", "eval: {suites: {s: {task: {kind: math, data: rows.jsonl}}}}", task=task).arms["a"]
    assert [each.max_tokens for each in Setup.all_of(arm)] == [tokens, tokens, max(tokens, 512)]


def test_without_a_length_of_the_studys_no_arm_is_measured_shorter_than_it_trained(load):
    study = load("arms: {a: {train: {max_tokens: 20}}, b: {train: {max_tokens: 900}}}")
    assert {arm.eval.max_tokens for arm in study.arms.values()} == {900}


def test_sft_does_not_learn_from_stumps_unasked_and_a_changed_length_retrains_nothing_unasked(moon, monkeypatch):
    rows = [{"prompt": text, "completion": "moon " * 9} for text in PROMPTS]
    del moon.settings["train"]["max_tokens"], moon.settings["train"]["group_size"]
    moon.task("custom", rows).edit(method="sft", train={"steps": 1})
    monkeypatch.setattr(CustomTaskConfig, "MAX_TOKENS", 8)
    with pytest.raises(UserError, match=r"100% of the answers are longer than the default .* up to 10"):
        moon.run("train")
    monkeypatch.setattr(CustomTaskConfig, "MAX_TOKENS", 10)
    moon.run("train")
    monkeypatch.setattr(CustomTaskConfig, "MAX_TOKENS", 20)
    with pytest.raises(UserError, match=r"to keep the runs:  train: {max_tokens: 10}"):
        preflight(moon.store)


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        ("judge: {%s, price_in: 1, price_out: 4}", r"judge\.budget_usd: is required.* [\d,]+ calls, or \$\d\.\d\d"),
        ("eval: {judge: {%s}}", r"eval\.judge\.budget_usd: .* calls, whose cost is not known until price_in"),
        ("judge: {%s, price_in: 1, price_out: 4, budget_usd: 5}", None),
        ("judge: {%s, price_in: 0, price_out: 0}", None),
        ("judge: {%s, api_key_env: null}", None),
        ("judge: {%s, base_url: 'http://localhost:8000/v1'}", None),
    ],
)
def test_a_paid_judge_needs_a_budget(load, judge, message):
    store = Store(load("arms: {a: {}}", judge % "kind: api, model: m"))
    if message:
        with pytest.raises(UserError, match=message):
            require_budget(store)
    else:
        assert require_budget(store) is None


def stop_step(shares, name, completions, rng):
    """The step at which the default guardrail stops a run of two prompts a step, whose prompts differ in difficulty."""
    history = []
    for share in shares:
        chances = 1 / (1 + (1 - share) / share * np.exp(rng.normal(size=2)))
        history.append({name: rng.binomial(completions // 2, chances).sum() / completions})
        if guardrail.collapse(history, GuardrailConfig(), None if name == "gate_pass" else name):
            return len(history)
    return None


@pytest.mark.parametrize("name", ["gate_pass", "correctness"])
def test_the_guardrail_acts_within_the_default_twenty_steps_and_seldom_by_chance(name):
    rng = np.random.default_rng(0)
    assert np.mean([bool(stop_step([0.8] * 8 + [0.01] * 12, name, 16, rng)) for _ in range(100)]) > 0.95
    for share in (0.1, 0.6):
        assert np.mean([bool(stop_step([share] * 20, name, 16, rng)) for _ in range(300)]) < 0.03
