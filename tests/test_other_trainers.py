"""Arms of checkpoints and of commands, and studies from Python and from scripts."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import grpoflow
import tiny
from grpoflow.errors import UserError
from grpoflow.pipeline.preflight import preflight
from harness import wait_for

IDS = torch.tensor([[7, 8, 9, 10, 11, 12]])


def adapted(models, seed=0, **config):
    torch.manual_seed(seed)
    lora = LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | config)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(models["policy"]), lora).eval()


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def as_trl(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "optimizer.pt").write_bytes(b"moments")


def as_verl(model, folder):
    model.save_pretrained(folder / "actor/lora_adapter")
    edit_json(folder / "actor/lora_adapter/adapter_config.json", base_model_name_or_path=None)
    for part in (model.config, tiny.tokenizer()):
        part.save_pretrained(folder / "actor/huggingface")
    (folder / "actor/model_world_size_2_rank_0.pt").write_bytes(b"shard")


def as_prime_rl(model, folder):
    model.save_pretrained(place := folder / "lora_adapters")
    torch.save(load_file(place / "adapter_model.safetensors"), place / "adapter_model.bin")
    (place / "adapter_model.safetensors").unlink()


def as_unsloth(model, folder):
    as_trl(model, folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="unsloth/Policy-unsloth-bnb-4bit")


def as_whole(model, folder):
    as_trl(model.merge_and_unload(), folder)


@pytest.mark.parametrize(
    ("save", "config", "kind"),
    [
        (as_trl, {}, "lora"),
        (as_verl, {"target_modules": ["q_proj"], "layers_to_transform": [1]}, "lora"),
        (as_prime_rl, {"r": 3}, "lora"),
        (as_unsloth, {"target_modules": r".*\.(v|down)_proj"}, "lora"),
        (as_trl, {"use_rslora": True, "use_dora": True, "modules_to_save": ["norm"]}, "full"),
        (as_whole, {}, "full"),
    ],
)
def test_each_trainers_files_give_the_policy_that_it_trained(moon, models, save, config, kind):
    expected = (model := adapted(models, **config))(IDS).logits
    save(model, Path("theirs"))
    del moon.settings["seeds"]
    moon.edit(arms={"e0": {"checkpoints": {7: "theirs"}}}, eval={"samples": 2, "kl": True}).run()
    torch.testing.assert_close(grpoflow.load(moon.results / "e0/seed-7")[0](IDS).logits, expected, atol=1e-4, rtol=0)
    [(settings,)] = moon.sql("SELECT config->'arms'->'e0' FROM study")
    assert json.loads(settings)["adapter"]["kind"] == kind
    assert "learning_rate" not in json.loads(settings)["train"]
    assert moon.sql("SELECT value > 0.001 FROM test_metrics WHERE metric = 'kl' ORDER BY step") == [(False,), (True,)]


def test_checkpoints_get_a_verdict_and_their_content_is_their_key(moon, models, cli):
    for seed in (1, 2, 3):
        as_trl(adapted(models, seed), Path(f"runs/{seed}"))
    arms = {"e0": {"train": {"steps": 0}}, "theirs": {"checkpoints": {seed: f"runs/{seed}" for seed in (1, 2, 3)}}}
    page = moon.edit(method="grpo", arms=arms, seeds=[1, 2, 3], eval={"samples": 2}).run().report()
    [(seeds, verdict, why)] = moon.sql("SELECT seeds, verdict, why FROM contrasts WHERE verdict NOT NULL")
    assert (seeds, verdict in ("open", "wins", "worse"), bool(why)) == (3, True, True)
    assert "theirs was trained elsewhere, so whether it has seen the test prompts is not known" in page
    assert moon.sql("SELECT count(*) FROM equal_cost") == [(0,)]
    assert "train." not in cli("check", moon.config)[1].partition("changes")[2].partition("No judge")[0]
    shutil.move("runs/1", "moved")
    as_trl(adapted(models, 9), Path("runs/3"))
    store = moon.edit(arms={"theirs": {"checkpoints": {1: "moved"}}}).prepare()
    assert [store.arm("theirs").run(seed).outcome.exists() for seed in (1, 2, 3)] == [True, True, False]


def swap_two_tokens(folder, _):
    words = json.loads((folder / "tokenizer.json").read_text())
    words["model"]["vocab"] |= {"cat": words["model"]["vocab"]["dog"], "dog": words["model"]["vocab"]["cat"]}
    edit_json(folder / "tokenizer.json", **words)


def of_another_model(folder, _):
    other = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(5)
    type(other)(other.config).save_pretrained(folder)


def without_a_weight(folder, _):
    [file] = folder.glob("*.safetensors")
    weights = load_file(file)
    save_file({name: weights[name] for name in list(weights)[:-1]}, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("save", "spoil", "is_early", "message"),
    [
        (as_trl, swap_two_tokens, True, "has another tokenizer than"),
        (
            as_trl,
            lambda at, _: edit_json(at / "adapter_config.json", base_model_name_or_path="org/x"),
            True,
            "from org/x",
        ),
        (as_trl, lambda at, _: edit_json(at / "adapter_config.json", lora_alpha=0), True, "lora_alpha is 0"),
        (as_trl, lambda at, _: (at / "adapter_model.safetensors").unlink(), True, "holds no adapter_config.json"),
        (as_whole, lambda at, _: edit_json(at / "config.json", hidden_size=64), True, "its hidden_size is 64"),
        (as_verl, lambda at, _: shutil.rmtree(at / "actor/lora_adapter"), True, "verl.model_merger"),
        (lambda model, at: as_trl(model, at / "checkpoint-5"), lambda *_: None, True, "such as theirs/checkpoint-5"),
        (as_trl, lambda at, _: (at / "chat_template.jinja").write_text("cat"), False, "another chat template"),
        (as_trl, without_a_weight, False, "does not fit"),
        (as_whole, without_a_weight, False, "does not fit the base model"),
        (as_whole, of_another_model, False, "embeddings are unrelated"),
        (as_whole, lambda at, _: edit_json(at / "config.json", rms_norm_eps=0.5), False, "computes something else"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_it_is_sampled(moon, models, save, spoil, is_early, message):
    save(adapted(models), folder := Path("theirs"))
    spoil(folder, models)
    moon.edit(arms={"e0": {"checkpoints": {42: "theirs"}}})
    with pytest.raises(UserError, match=re.escape(message)):
        preflight(moon.store) if is_early else moon.run("train")


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"checkpoints": {1: "theirs"}}, "has no folder for seed 42"),
        ({"checkpoints": ["theirs"]}, "should give each seed's folder"),
        ({"checkpoints": {42: "nowhere"}}, "checkpoints.42: nowhere: no such folder"),
        ({"checkpoints": {42: "theirs"}, "adapter": {"rank": 2}}, "adapter: does nothing with `checkpoints`"),
        ({"command": ["python", "{output}"], "train": {"steps": 3}}, "train.steps: does nothing"),
        ({"command": "python train.py {output}"}, "no shell reads it"),
        ({"command": ["python", "r.py"]}, 'needs "{output}"'),
        ({"command": ["python", "{output}", "{data}"]}, "{data} is no placeholder"),
        ({"command": ["python", "absent.py", "{output}"]}, "absent.py: no such file"),
        ({"command": ["no-such-program", "{output}"]}, "is not a program"),
    ],
)
def test_a_mistake_in_such_an_arm_is_named(moon, models, arm, message):
    as_trl(adapted(models), Path("theirs"))
    with pytest.raises(UserError, match=re.escape(message)):
        preflight(moon.edit(arms={"e0": arm}).store)


SCRIPT = """
import json, os, shutil, sys, time
from pathlib import Path
import helper

seed, data, model, out, *more = sys.argv[1:]
with open("calls.jsonl", "a") as file:
    seen = {"more": more, "pid": os.getpid(), "key": os.environ.get("MOCK_JUDGE_KEY"), "kept": os.listdir(out)}
    print(json.dumps(seen | {"seed": seed, "model": model, "rows": list(map(json.loads, open(data)))}), file=file)
Path(out, "half").touch()
while Path(f"hold-{seed}").exists():
    time.sleep(0.05)
if Path(f"fail-{seed}").exists():
    sys.exit("out of memory")
for step, source in ((9, "saved/0"), (10, f"saved/{seed}")):
    shutil.copytree(source, Path(out, f"checkpoint-{step}"))
"""
COMMAND = [
    "python",
    "train.py",
    "{seed}",
    "{train_data}",
    "{model}",
    "{output}",
    "$(touch pwned); *",
    "{seed}-${HOME}",
    3,
]


@pytest.fixture
def scripted(moon, models):
    """The script only copies adapters that were made here, which spares it importing torch."""
    Path("train.py").write_text(SCRIPT)
    Path("helper.py").write_text("RATE = 1")
    for seed in range(5):
        adapted(models, seed).save_pretrained(f"saved/{seed}")
    return moon.edit(arms={"e0": {"command": COMMAND}}, seeds=[1], eval={"samples": 2})


def calls():
    return list(map(json.loads, Path("calls.jsonl").read_text().splitlines())) if Path("calls.jsonl").exists() else []


def test_a_command_gets_its_arguments_and_the_training_split_and_reruns_only_when_changed(scripted, models, provider):
    scripted.task("math", [{"question": each, "answer": len(each)} for each in tiny.PROMPTS], system="king")
    scripted.edit(judge=provider.judge(), reward={"quality": 0.0}).update()
    [call] = calls()
    assert (call["more"], call["key"], call["model"]) == (
        ["$(touch pwned); *", "1-${HOME}", "3"],
        None,
        str(models["policy"]),
    )
    assert [row["prompt"] for row in call["rows"]] == [
        each.prompt for each in scripted.store.arm("e0").data.examples("train")
    ]
    first = call["rows"][0]
    assert (first["answer"], [turn["content"] for turn in first["chat"]]) == (
        len(first["prompt"]),
        ["king", first["prompt"]],
    )
    expected = adapted(models, 1)(IDS).logits
    torch.testing.assert_close(grpoflow.load(scripted.results / "e0/seed-1")[0](IDS).logits, expected)
    assert scripted.sql("SELECT seconds > 0 FROM steps") == [(True,)]
    assert not scripted.edit(train={"learning_rate": 0.02}).update() - {"database", "publish", "final"}
    Path("helper.py").write_text("RATE = 2")
    assert scripted.update() & {"train", "sample"} == {"train", "sample"}
    assert len(calls()) == 2


def test_a_command_that_fails_or_saves_nothing_is_an_error(scripted):
    Path("fail-1").touch()
    with pytest.raises(UserError, match=r"exit code 1; .*command\.log ends with:\nout of memory"):
        scripted.run("train")
    with pytest.raises(UserError, match="ended without saving"):
        scripted.edit(arms={"e0": {"command": ["true", "{output}"]}}).run("train")


@pytest.mark.processes
def test_from_python_a_killed_command_goes_on_a_failure_is_told_apart_and_seeds_are_added(scripted, cli):
    scripted.settings["arms"] = {"base": {"train": {"steps": 0}}, "e0": {"command": COMMAND}}
    scripted.edit(seeds={"min": 3, "max": 4})
    Path("hold-1").touch()
    scripted.edit(seeds={"start": 1})
    with scripted.running():
        wait_for(lambda: any(call["seed"] == "1" for call in calls()))
    [pid] = [call["pid"] for call in calls() if call["seed"] == "1"]
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 20)
    Path("hold-1").rename("fail-4")
    study = grpoflow.Study(scripted.settings)
    with pytest.raises(grpoflow.RunFailed, match=r"train\.e0\.4: the command ended with exit code 1"):
        study.run(cores=2)
    for command in ("status", "report"):
        code, out, _ = cli(command, scripted.results, "--json")
        failed = [(run["arm"], run["seed"]) for run in json.loads(out)["runs"] if run["status"] == "failed"]
        assert (code, failed) == (1, [("e0", 4)])
    Path("fail-4").unlink()
    os.chdir(scripted.folder.parent)
    [verdict] = study.run(cores=2).verdicts().dropna(subset="verdict").itertuples()
    assert (verdict.arm, verdict.baseline, verdict.seeds) == ("e0", "base", 4)
    os.chdir(scripted.folder)
    assert [call["kept"] for call in calls() if call["seed"] == "1"] == [[], ["half"]]


def test_a_study_reads_as_data_frames_and_compare_gives_its_verdict(moon, cli):
    moon.edit(
        train={"steps": 2}, eval={"samples": 4}, seeds=[1, 2, 3], arms={"fast": {"train": {"learning_rate": 0.05}}}
    )
    study = grpoflow.Study(moon.config)
    with pytest.raises(grpoflow.UserError, match="run the study first"):
        study.verdicts()
    code, out, _ = cli("check", moon.config, "--json")
    assert (code, len(json.loads(out)["runs"]), json.loads(out)["estimated_usd"]) == (0, 6, 0)
    moon.update()
    scores = study.sql("FROM test_prompt_metrics WHERE step = ?", 2)
    columns = ["arm", "baseline", "metric", "estimate", "low", "high", "p_holm", "verdict", "seeds_needed", "by_seed"]
    pd.testing.assert_frame_equal(grpoflow.compare(scores, "e0", "reward")[columns], study.verdicts()[columns])
    assert (len(study.table("steps")), len(study.samples("train"))) == (12, 12 * 32)
    assert set(study.samples()["prompt"]) <= {json.loads(line)["prompt"] for line in moon.data.read_text().splitlines()}
    status, report = (json.loads(cli(command, moon.config, "--json")[1]) for command in ("status", "report"))
    assert {(run["status"], run["step"], run["would_train"]) for run in status["runs"]} == {("finished", 2, False)}
    assert [row["verdict"] for row in report["verdicts"]] == [study.verdicts()["verdict"][0]]
    moon.edit(train={"step": 3})
    for command in ("check", "status", "cost", "report"):
        code, out, _ = cli(command, moon.config, "--json")
        assert (code, "train.step: unknown key" in json.loads(out)["error"]) == (2, True)
    with pytest.raises(grpoflow.UserError, match="unknown key"):
        grpoflow.Study(moon.settings)


def table_of(gains, seeds=("a", "b", "c", "d"), noise=0.1):
    rng = np.random.default_rng(0)
    rows = [(arm, seed, prompt, prompt + gain) for arm, gain in gains.items() for seed in seeds for prompt in range(30)]
    frame = pd.DataFrame(rows, columns=["arm", "seed", "prompt_id", "value"])
    return frame.assign(value=frame["value"] + rng.normal(0, noise, len(frame)))


def test_compare_pairs_corrects_and_follows_its_settings():
    frame = table_of({"base": 0, "up": 0.3, "flat": 0, "down": -0.3})
    assert list(grpoflow.compare(frame.sample(frac=1, random_state=0), "base").sort_values("arm")["verdict"]) == [
        *("worse", "open", "wins")
    ]
    assert list(grpoflow.compare(frame, "base", better="lower", equivalence=0.15)["verdict"]) == [
        "worse",
        "equivalent",
        "wins",
    ]
    frame.loc[0, "value"] = np.nan
    [row] = grpoflow.compare(pd.concat([frame, frame])[lambda each: each.arm < "e"], "base").itertuples()
    assert (row.seeds, row.prompts, row.missing_pairs, row.p_holm) == (4, 30, 1, row.p)
    assert grpoflow.compare(table_of({"base": 0, "up": 1}, (1, 2)), "base")["verdict"][0] == "few_seeds"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.drop(columns="seed"), "no column 'seed'"),
        (lambda frame: frame.replace({"arm": {"base": "bass"}}), "no 'base'; did you mean 'bass'"),
        (lambda frame: frame.assign(value="n/a"), "row 0: the value 'n/a' is no finite number"),
        (lambda frame: frame.assign(seed=frame.arm + frame.seed), "share no seed"),
        (lambda frame: frame.assign(prompt_id=None), "row 0 has no prompt_id"),
        (lambda frame: frame.assign(metric=frame.seed), "name the main one as `metric`"),
    ],
)
def test_compare_names_what_is_wrong_with_a_table(spoil, message):
    with pytest.raises(UserError, match=re.escape(message)):
        grpoflow.compare(spoil(table_of({"base": 0, "up": 1})), "base")


def test_importing_the_package_does_not_import_pandas(project):
    check = (
        "import sys, grpoflow; assert 'pandas' not in sys.modules; grpoflow.Study; assert 'torch' not in sys.modules"
    )
    project.call(Path(sys.executable).name, "-c", check)
