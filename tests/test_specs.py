"""What a stage's key rests on, what `status` says of a change, and what a changed default does."""

import json
import re
from typing import Annotated

import pytest

from grpoflow.config.adapters import LoraAdapterConfig
from grpoflow.config.block import Block
from grpoflow.config.settings import Arm
from grpoflow.config.stages import TRAIN, Before
from grpoflow.config.training import TrainConfig
from grpoflow.errors import UserError
from grpoflow.pipeline.preflight import preflight
from grpoflow.store.identity import Specs
from grpoflow.store.spec import Spec, declaration, declared
from grpoflow.study.load import load_study
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import digest
from harness import stored

BASE = """
model: org/model
task: {kind: story, data: prompts.jsonl}
judge: {kind: api, model: m, price_in: 1, price_out: 2, rubric: r.j2}
"""
ALL = "prepare run samples scores"


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """The key of each stage, for an arm as a study file gives it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n')
    (tmp_path / "m.py").write_text("def letters(completions, **_): ...")
    (tmp_path / "r.j2").write_text("{{ completion }}")

    def keys(text):
        (tmp_path / "study.yaml").write_text(f"{BASE}arms: {{e0: {text}}}")
        study = load_study(tmp_path / "study.yaml")
        specs, arm = Specs(study, str), study.arms["e0"]
        setup = Setup.measuring(arm)
        rows = specs.data(setup).key
        samples = specs.samples(arm, setup, arm.eval_engine.resolved(False), "validation", rows, {"weights": "w"}).key
        run = specs.run("e0", arm, arm.engine.resolved(False), rows).key
        return {"prepare": rows, "run": run, "samples": samples, "scores": specs.scores(samples, setup.scorers[""]).key}

    return keys


def test_every_setting_of_an_arm_declares_its_stage():
    def blocks(owner):
        return [each for own in owner.__subclasses__() for each in (own, *blocks(own))]

    definitions = Arm.model_json_schema()["$defs"]
    used = [block for block in blocks(Block) if block is Arm or block.__name__ in definitions]
    assert {"TrainConfig", "EngineConfig", "ApiJudgeConfig"} < {block.__name__ for block in used}
    for block in used:
        for name, field in block.model_fields.items():
            is_block = "$ref" in str(block.model_json_schema()["properties"].get(field.alias or name))
            assert is_block or block.AFFECTS is not None or declaration(block, name)[0] is not None, (block, name)


@pytest.mark.parametrize(
    ("change", "renewed"),
    [
        ("{judge: {concurrency: 3, budget_usd: 9, price_in: 7, timeout: 5, api_key_env: OTHER}}", ""),
        ("{resources: {threads: 1}, logging: {wandb: true}}", ""),
        ("{engine: {python: elsewhere, memory_share: 0.5}, resources: {processes: 2}}", ""),
        ("{train: {gradient_checkpointing: true}}", ""),
        ("{eval: {metrics: [m.py:letters], kl: true, every: 5}, task: {reward_format: messages}}", ""),
        ("{eval: {suites: {more: {task: {kind: math, data: prompts.jsonl}}}}}", ""),
        ("{eval: {embedder: org/second}}", "scores"),
        ("{train: {steps: 40}}", "run"),
        ("{reward: {deviation: 0.5}}", "run"),
        ("{trl: {adam_beta1: 0.5}}", "run"),
        ("{eval: {engine: {kind: vllm}}}", "samples scores"),
        ("{eval: {samples: 6}}", "samples scores"),
        ("{eval: {judge: {kind: api, model: second}}}", "scores"),
        ("{judge: {model: other}}", "run scores"),
        ("{task: {min_words: 9}}", "run scores"),
        ("{train: {dtype: bfloat16}}", "run samples scores"),
        ("{task: {system: Be brief.}}", ALL),
        ("{model: org/other}", ALL),
    ],
)
def test_a_key_changes_only_with_what_affects_its_stage(keys, change, renewed):
    before, after = keys("{}"), keys(change)
    assert [stage for stage in before if before[stage] != after[stage]] == renewed.split()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{}", "{train: {learning_rate: 0.0003, beta: 0, advantage: gdpo}, engine: {kind: torch, sync: shared}}"),
        ("{}", "{reward: {quality: 1}, adapter: {target_modules: all-linear}}"),
        ("{train: {advantage: grpo}}", "{train: {advantage: {kind: grpo}}}"),
        ("{method: rloo}", "{train: {advantage: rloo, loss_type: grpo, average_over: completions}}"),
        ("{train: {minibatches: 2}}", "{train: {minibatches: 2, epsilon: 0.2, epsilon_high: 0.2}}"),
    ],
)
def test_two_spellings_of_one_experiment_have_one_key(keys, one, other):
    assert keys(one) == keys(other)


@pytest.mark.parametrize("setting", ["gold_list: parts", "decimal_comma: true"])
def test_the_way_that_golds_are_read_is_in_the_key_of_the_splits(keys, setting):
    plain, other = (keys(f"{{task: {{kind: math, data: prompts.jsonl, {more}}}}}") for more in ("", setting))
    assert plain["prepare"] != other["prepare"]


def test_keys_stay_the_same_from_release_to_release(keys):
    """These change only with a default or a stage's version. Any other change orphans every stored run."""
    assert keys("{task: {fitted_gates: false}, eval: {embedder: sentence-transformers/all-MiniLM-L6-v2}}") == {
        "prepare": "a0c85d1d4a7a8fed978cf919",
        "run": "8e6f68432cd241ca42a7f25e",
        "samples": "7ce0b12908d76995664a8bce",
        "scores": "da967199432537cdae023962",
    }


def test_a_new_setting_changes_no_key_at_the_value_that_stored_runs_had():
    class Later(TrainConfig):
        momentum: Annotated[float, TRAIN, Before(0.0)] = 0.9

    assert declared(TRAIN, train=Later(momentum=0.0)) == declared(TRAIN, train=TrainConfig())
    assert declared(TRAIN, train=Later())["train.momentum"] == 0.9


def test_each_result_has_the_spec_from_which_its_key_follows(moon):
    moon.edit(train={"steps": 2}, eval={"samples": 2}).update()
    found = [
        path
        for part in ("data", "runs", "samples", "scores")
        for path in moon.results.glob(f"store/{part}/**/spec.json")
    ]
    assert {json.loads(path.read_text())["stage"] for path in found} == {"prepare", "train", "sample", "score"}
    for path in found:
        spec = json.loads(path.read_text())
        assert path.parent.name == digest(spec["stage"], spec["version"], spec["settings"], spec["content"])
    published = Spec.read(moon.results / "e0/seed-42")
    assert (published.key, published.settings["train.learning_rate"]) == (moon.outcome()["key"], 0.01)


def test_status_says_why_each_stale_stage_would_run(moon, cli):
    def reasons():
        return re.findall(r"^e[01]: .*", cli("status", moon.config)[1], re.M)

    moon.edit(train={"steps": 2}, eval={"samples": 2}, arms={"e1": {"train": {"learning_rate": 3e-4}}}).update()
    assert not reasons()
    moon.edit(arms={"e0": {"eval": {"samples": 3}}, "e1": {"train": {"learning_rate": 7e-4}}})
    assert reasons() == ["e0: eval.samples 2 → 3 (reruns sample)", "e1: train.learning_rate 3e-4 → 7e-4 (reruns train)"]
    with (moon.folder / "r.py").open("a") as code:
        code.write(" * 1")
    assert reasons()[0] == "e0: r.py changed (reruns train)"


def test_a_changed_default_stops_before_any_job_and_gives_both_lines(moon, cli, monkeypatch):
    del moon.settings["train"]["learning_rate"]
    moon.edit(train={"steps": 2}, eval={"samples": 2}).update()
    before = stored(moon)
    monkeypatch.setattr(LoraAdapterConfig, "LEARNING_RATE", 7e-4)
    with pytest.raises(UserError, match=r"default of train\.learning_rate from 3e-4 to 7e-4") as refusal:
        preflight(moon.store, False)
    assert "to keep the runs:  train: {learning_rate: 3e-4}" in str(refusal.value)
    assert "to train them anew:  train: {learning_rate: 7e-4}" in str(refusal.value)
    assert "The workflow would stop" in cli("status", moon.config)[1]
    assert cli("check", moon.config)[0] == 2
    for rate, retrains in ((3e-4, False), (7e-4, True)):
        preflight(moon.edit(train={"learning_rate": rate}).store, False)
        assert ("train" in moon.update(), before < stored(moon)) == (retrains, retrains)


@pytest.mark.parametrize("length", ["trainer_state.max_steps", "getattr(trainer_state, 'max_' + 'steps')"])
def test_a_reward_that_reads_the_length_of_its_run_shares_no_steps_with_a_run_of_another_length(moon, length):
    (moon.folder / "r.py").write_text(
        "def moon(completions, trainer_state, **_):\n"
        f"    return [c.count('moon' if {length} == 4 else 'king') for c in completions]"
    )
    moon.edit(arms={"long": {"train": {"steps": 8}}}).run("train")
    short, long = ([step["rollouts"] for step in moon.records(arm)] for arm in ("e0", "long"))
    for steps, word in ((short, "moon"), (long, "king")):
        assert all(row["reward"] == row["completion"].count(word) for rows in steps for row in rows)
    assert moon.adapter() != (moon.store.arm("long").run(42).weights(4) / "adapter_model.safetensors").read_bytes()


def test_an_advantage_is_called_on_the_runs_own_batches_alone(moon):
    (moon.folder / "own.py").write_text(
        "calls = []\ndef counting(rewards, **_):\n    calls.append(1)\n    return rewards * 0 + len(calls)"
    )
    moon.edit(train={"advantage": "own.py:counting", "steps": 3}).run("train")
    assert [{row["advantage"] for row in step["rollouts"]} for step in moon.records()] == [{1}, {2}, {3}]
