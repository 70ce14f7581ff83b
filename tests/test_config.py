import json
import runpy

import jsonschema
import pytest

from grpoflow.errors import UserError
from grpoflow.study.document import parse_yaml
from grpoflow.study.load import load_study
from grpoflow.study.passthrough import OWNED, PASSED
from harness import ROOT

BASE = "model: org/model\ntask: {kind: story, data: prompts.jsonl}\n"
ARMS = "arms: {e0: {}}\n"
API = "judge: {kind: api, model: m, price_in: 1, price_out: 2"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n')

    def load(text, encoding="utf-8"):
        (tmp_path / "study.yaml").write_bytes(text.encode(encoding))
        return load_study(tmp_path.joinpath("study.yaml").relative_to(tmp_path))

    return load


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_shipped_studies_load_and_fit_the_schema(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len(load_study(path).arms) > 1
    jsonschema.validate(parse_yaml(path.read_text()), json.loads((ROOT / "config/schema.json").read_text()))


def test_the_schema_catches_a_slip_in_an_overlay():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            parse_yaml(BASE + "arms: {e0: {train: {step: 3}}}"), json.loads((ROOT / "config/schema.json").read_text())
        )


def test_the_reference_and_schema_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_settings.py"))["generated"]().items():
        assert path.read_text() == text, "run `make settings`"


def test_overlays_are_sparse_and_a_new_kind_replaces_its_block(load):
    study = load(
        f"{BASE}{API}}}\nreward: {{tau: 3}}\ntrain: {{learning_rate: 1e-5}}\narms:\n  no:\n"
        "  b: {reward: {deviation: 0.5}, judge: {concurrency: 2}}\n  c: {judge: {kind: embedded}}\n"
    )
    a, b, c = study.arms.values()
    assert (a.reward_weights["deviation"], b.reward.deviation, b.reward.tau, b.train.learning_rate) == (0, 0.5, 3, 1e-5)
    assert (b.judge.model, b.judge.concurrency, c.judge.kind) == ("m", 2, "embedded")
    assert [(pair.arm, pair.baseline) for pair in study.contrasts] == [("b", "no"), ("c", "no")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(load, encoding):
    assert load((BASE + ARMS).replace("\n", "\r\n"), encoding) == load(BASE + ARMS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARMS + "trian: {}", "study.yaml:4: trian: unknown key; did you mean 'train'?"),
        (
            "arms:\n  e1:\n    reward: {devation: 1}",
            ":5: arms.e1.reward.devation: unknown key; did you mean 'deviation'",
        ),
        (ARMS + "train:\n  steps: 1\n  steps: 2", ":6: train.steps: duplicate key, first set on line 5"),
        (ARMS + "train: {group_size: 1}", "train.group_size: should be greater than or equal to 2; found 1"),
        (ARMS + "train: {steps: true}", "train.steps: should be a valid integer"),
        (ARMS + "train: {beta: .nan}", "train.beta: should be a finite number"),
        (ARMS + "train: 3", "train: should be a block"),
        (ARMS + "engine: {kind: troch}", "engine.kind: 'troch' is not known; did you mean 'torch'?"),
        (ARMS + "engine: {kind: torch, sync: lora_swap}", "engine.sync: lora_swap cannot work with kind: torch"),
        (ARMS + "engine: {kind: vllm, sync: shared}", "engine.sync: shared cannot work with kind: vllm"),
        (ARMS + "engine: {kind: server, url: 'http://h', sync: restart}", "a server that grpoflow does not own"),
        (ARMS + "engine: {kind: vllm, sync_every: 2}", "engine.sync_every: does nothing unless"),
        (ARMS + "engine: {kind: vllm, gpus: 2}", "engine.gpus: does nothing with kind: vllm"),
        (ARMS + "adapter: {rank: 600}\neval: {engine: {kind: vllm}}", "eval.engine.kind: vLLM serves ranks up to 512"),
        (ARMS + "resources: {processes: 3}", "16 completions must divide among them"),
        (ARMS + "resources: {processes: 2, shard: true}\nengine: {kind: vllm, sync: in_place}", "needs whole weights"),
        (ARMS + "judge: {kind: apii}", "judge.kind: 'apii' is not known; did you mean 'api'?"),
        (ARMS + "judge: {kind: api}", "judge.model: is required"),
        (ARMS + "eval: {every: 7}", "eval.every: must be a multiple of train.save_every (5)"),
        (ARMS + "reward: {quality: 0}", "nothing would be learned"),
        (ARMS + "seeds: [1, 1]", "seeds: lists a seed twice"),
        (ARMS + "contrasts: [{arm: e00, baseline: e0}]", "contrasts.0.arm: no arm 'e00'; did you mean 'e0'?"),
        (ARMS + "embedder: ./nowhere", "embedder: ./nowhere is neither a folder nor a Hub name"),
        (ARMS + "judge: {kind: api, model: m, budget_usd: 5}", "budget_usd needs price_in and price_out"),
        (ARMS + API + ", api_key_env: sk-abc}", "should be the name of an environment variable"),
        (ARMS + API + ", base_url: 'https://me:pw@host/v1'}", "must hold no password"),
        (
            API + ", budget_usd: 5}\narms: {a: {}, b: {judge: {budget_usd: 6}}}",
            "arms.b.judge.budget_usd: a study has one",
        ),
        ("arms: {e0: {task: {data: prompt.jsonl}}}", "arms.e0.task.data: prompt.jsonl: no such file"),
        ("arms: {e0: {task: {template: Hello}}}", "arms.e0.task.template: must contain {prompt}"),
        ("arms: {e0: {task: {template: {prompt}}}}", "arms.e0.task.template: should be a valid string"),
        ("arms: {e0: {seeds: [1]}}", "arms.e0.seeds: is shared by all arms"),
        ("arms: {../up: {}}", "an arm's name is"),
        ("arms: {Data: {}}", "this name is taken"),
        (ARMS + "adapter: {kind: lorreft}", "adapter.kind: 'lorreft' is not known; did you mean 'loreft'?"),
        (ARMS + "adapter: {kind: full, rank: 4}", "adapter.rank: unknown key for kind full"),
        (ARMS + "train: {steps:2}", "train.steps:2: YAML needs a space after the colon"),
        ("arms: {e0: {task: {brief_words: 3}}}", "task.brief_words: unknown key for kind story"),
        (ARMS + "adapter: {position: prefil}", "adapter.position: 'prefil' is not known; did you mean 'prefill'?"),
        (ARMS + "train: {max_lag: 1, iterations: 5}", "train.max_lag: cannot be combined with iterations"),
        (ARMS + "train: {max_lag: 1}\nresources: {nodes: 2}", "train.max_lag: needs engine.kind: server"),
        (ARMS + "adapter: {position: last}\nengine: {kind: vllm, sync: transfer}", "cannot be merged"),
        (ARMS + "adapter: {kind: loreft}\nengine: {kind: vllm}", "engine.kind: vLLM cannot serve this adapter"),
        (ARMS + "adapter: {kind: direft}\neval: {engine: {kind: server}}", "vLLM cannot serve this adapter"),
        (ARMS + "adapter: {kind: full}\nengine: {kind: vllm, sync: lora_swap}", "needs restart, in_place or transfer"),
        (ARMS + "adapter: {kind: full}\ntrain: {load_in_4bit: true}", "a full adapter leaves none"),
        (ARMS + "adapter: {kind: 'mine.py:Mine'}", "adapter.kind: mine.py: no such file"),
        (ARMS + "train: {scale_rewards: none}", "use train.advantage: gdpo for"),
        (ARMS + "train: {epsilon_high: 0.28}", "train.epsilon_high: does nothing with iterations: 1"),
        (ARMS + "train: {loss_type: sapo, iterations: 5, epsilon: 0.1}", "does nothing with loss_type: sapo"),
        (ARMS + "train: {iterations: 2}", "train.save_every: must be a multiple of iterations"),
        (ARMS + "train: {steps: 5, epochs: 1}", "train.epochs: stands in place of steps"),
        (ARMS + "trl: {adam_beta: 0.9}", "trl.adam_beta: is not a GRPOConfig field"),
        (ARMS + "trl: {num_generations: 4}", "grpoflow sets this itself; use train.group_size"),
        (ARMS + "trl: {sapo_temperature_pos: 2}", "does nothing unless train.loss_type is sapo"),
        (ARMS + "teacher: e0", "teacher: does nothing while train.beta is 0"),
        (ARMS + "reward: {format: 1}", "reward.format: the story task has no such channel"),
        (ARMS + "reward: {darling: 1}", "reward.darling: needs train:"),
        (ARMS + "reward: {shuffle: true}", "reward.shuffle: does nothing"),
        (ARMS + "train: {loss_type: cispo}", "train.loss_type: cispo gives the plain policy gradient unless"),
        (ARMS + "eval: {temperature: 0}", "eval.temperature: 0 is greedy"),
        (ARMS + "trl: {delta: 2.0}", "trl.delta: does nothing with iterations: 1"),
        (ARMS + "reward: {same_idea: 0.5}", "reward.same_idea: does nothing unless darling is measured"),
        (
            "arms: {a: {}, b: {reward: {darling: 1}, train: {advantage: dr_grpo}}}",
            "both need train.advantage: dr_grpo",
        ),
        (
            "arms: {e0: {}, b: {init_from: e00}}",
            "arms.b.init_from: e00 is neither an arm nor a folder; did you mean 'e0'",
        ),
        ("arms: {a: {}, b: {init_from: a, adapter: {rank: 2}}}", "a has adapter.rank 16, and this arm has 2"),
        ("arms: {a: {}, b: {init_from: a, model: org/other}}", "a was trained from org/model"),
        ("arms: {a: {init_from: b}, b: {init_from: a}}", "arms start from each other"),
        (ARMS + "sweep: {adapter.rank: 4}", "sweep.adapter.rank: a sweep gives each setting a list"),
        (ARMS + "sweep: {adapter.rank: [4, 4]}", "lists a value twice"),
        (ARMS + "sweep: {adapter.rnak: [4]}", "adapter.rnak: unknown key for kind lora; did you mean 'rank'?"),
        ("arms: {e0: {task: {kind: math, data: openai/gsm8k}}}", "a Hub data set is {hub: openai/gsm8k}"),
        ("arms: {e0: {task: {data: {hub: a/b, spilt: x}}}}", "task.data.spilt: unknown key; did you mean 'split'?"),
        ("arms: {e0: {task: {columns: {promt: x}}}}", "task.columns.promt: the task reads no such column"),
        (
            "arms: {e0: {task: {kind: custom, data: prompts.jsonl, reward: f}}}",
            "task.reward: should be file.py:function",
        ),
        (ARMS + "comparison: {metric: devation}", "comparison.metric: no arm measures 'devation'; did you mean"),
        ("arms: {}", "arms: "),
        ("arms: [e0", "not valid YAML"),
        (ARMS + "x: " + "[" * 500 + "]" * 500, "not valid YAML"),
        (
            ARMS + "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "with aliases",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_mistakes_get_one_line_naming_the_file_and_key(load, text, message):
    with pytest.raises(UserError) as refusal:
        load(BASE + text)
    assert message in str(refusal.value)
    assert str(refusal.value).startswith("study.yaml")
    assert "\n" not in str(refusal.value)
    assert "sk-abc" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rubric", "message"),
    [("Rate it.", "must contain"), ("{{ completon }}", "did you mean 'completion'"), ("\n{% if", "r.j2:2")],
)
def test_a_faulty_rubric_is_refused(load, tmp_path, rubric, message):
    (tmp_path / "r.j2").write_text(rubric)
    with pytest.raises(UserError, match=message):
        load(BASE + ARMS + API + ", rubric: r.j2}")


def test_a_sweep_makes_arms_whose_names_and_keys_outlast_a_new_value(load):
    text = BASE + "sweep: {train.learning_rate: [1e-5, 3e-4%s]}\narms: {a: {}, b: {sweep: {adapter: {rank: [1]}}}}"
    before, after = load(text % ""), load(text % ", 1e-6")
    assert list(before.arms) == [
        f"{arm}-learning_rate-{rate}" for arm in ("a", "b-rank-1") for rate in ("1e-05", "0.0003")
    ]
    assert before.arms == {name: after.arms[name] for name in before.arms}
    assert before.sweeps["b-rank-1-learning_rate-1e-05"].values == {"adapter.rank": 1, "train.learning_rate": 1e-5}
    assert [(pair.arm, pair.baseline) for pair in before.contrasts] == [("b", "a")]


def test_every_named_trl_field_exists():
    from trl import GRPOConfig

    assert {*PASSED, *OWNED} <= GRPOConfig.__dataclass_fields__.keys()


def test_the_conda_environment_has_the_pinned_requirements():
    pinned = [line for line in (ROOT / "envs/requirements.txt").read_text().splitlines() if "==" in line]
    assert parse_yaml((ROOT / "envs/conda.yaml").read_text())["dependencies"][-1]["pip"] == pinned


def test_a_study_states_only_what_differs_from_the_one_that_it_extends(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    own = project.folder / "more.yaml"

    def load(text):
        own.write_text(f"extends: config/config.yaml\n{text}")
        return load_study(own)

    study = load("results: more\ntrain: {steps: 6}\nseeds: [1]\narms: {e1: {reward: {deviation: 1.0}}}")
    train = study.arms["e1"].train
    assert (list(study.arms), study.seeds, train.steps, train.max_tokens) == (["e0", "e1"], [1], 6, 16)
    with pytest.raises(UserError, match=r"more\.yaml:1: extends: needs `results`"):
        load("")
    with pytest.raises(UserError, match=r"more\.yaml:3: train\.step: unknown key"):
        load("results: more\ntrain: {step: 6}")
    project.edit(train={"temperature": 9})
    with pytest.raises(UserError, match=r"^config/config\.yaml:\d+: train\.temperature"):
        load("results: more")
    project.edit(extends="more.yaml")
    with pytest.raises(UserError, match="leads back to this file"):
        load("results: more")
    project.edit(extends="none.yaml")
    with pytest.raises(UserError, match=r"none\.yaml: no such file"):
        load("results: more")
