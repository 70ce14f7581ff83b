"""A moved study of commit 9ec5183, with a verifier and a helper module. `released/make_local.py` made it."""

import json
import logging
import shutil
import tarfile
from pathlib import Path

import pytest

import grpoflow
from grpoflow.errors import UserError
from harness import OLD_DEFAULTS, ROOT, Project, stored


@pytest.fixture
def study(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/released/9ec5183-local.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("grpoflow"), "propagate", True)
    project = Project.existing(tmp_path)
    for arm in (arm for arm in project.settings["arms"].values() if "task" in arm):  # as the changelog says
        arm["eval"] = {"task": dict(arm["task"])}
    return project.edit(**OLD_DEFAULTS)


def has_ended(study, arm):
    return study.prepare().arm(arm).run(42).outcome.exists()


def test_it_keeps_its_splits_and_weights_is_scored_again_and_is_marked(study, monkeypatch, cli, capsys, caplog):
    assert "sums seed 42: trained under an older verifier and reader" in cli("status", "results")[1]
    assert grpoflow.load("results/own/final", base="policy")[0]
    runs, samples, scores = (stored(study, part) for part in ("runs", "samples", "scores"))
    monkeypatch.setattr("grpoflow.pipeline.prepare.splits_of", lambda *_: pytest.fail("the data was read again"))
    monkeypatch.setattr(logging.getLogger("grpoflow"), "propagate", True)  # a command turns it off
    Path("policy/NOTES.md").write_text("Added since.")
    Path("saved/notes.txt").write_text("Added since.")
    study.edit(train={"save_every": 4}, engine={"kind": "torch"}).update()
    assert "reward.py depends on helper.py" in caplog.text
    capsys.readouterr()
    assert (stored(study, "runs"), stored(study, "samples")) == (runs, samples)
    assert len(stored(study, "scores") - scores) == 4  # those of `sums`: two steps on two splits
    assert study.sql("SELECT arm, chosen_step, trained_under FROM runs") == [
        ("sums", 4, "older verifier and reader"),
        ("own", 4, None),
        ("further", 4, None),
    ]
    assert not study.update()
    assert "warning" not in capsys.readouterr().err

    study.settings["arms"] = {"sums": {}}
    before = study.trained()
    study.edit(train={"steps": 5}).run("train", "database")
    assert len(set(study.trained().values()) - set(before.values())) == 5  # afresh, so as not to mix two verifiers
    assert before.items() <= study.trained().items()
    assert study.sql("SELECT steps, trained_under FROM runs") == [(5, "older reader")]


def test_a_run_that_an_older_verifier_left_unfinished_is_kept_and_trained_afresh(study):
    study.settings["arms"] = {"sums": {}}
    old = study.edit().prepare().arm("sums").run(42)
    old.reopen()
    before = study.trained()
    assert json.loads(study.run("train").store.arm("sums").run(42).outcome.read_text())["verifier"] == 3
    assert len(set(study.trained().values()) - set(before.values())) == 4
    assert before.items() <= study.trained().items()


def test_helpers_are_adopted_once_and_declared_files_when_first_seen(study, caplog):
    Path("words.txt").write_text("moon")
    study.settings["arms"]["own"]["files"] = "words.txt"
    assert has_ended(study.edit(), "own")
    assert "helper.py, words.txt" in caplog.text
    for name in ("words.txt", "helper.py"):
        text = Path(name).read_text()
        Path(name).write_text(f"{text}\nEDITED = 1")
        assert not has_ended(study, "own")
        Path(name).write_text(text)
    assert has_ended(study, "own")


def test_a_new_arm_with_the_same_text_and_another_helper_does_not_take_the_released_run(study):
    Path("b").mkdir()
    shutil.copy("reward.py", "b")
    Path("b/helper.py").write_text("def count(text):\n    return 0")
    task = study.settings["arms"]["own"]["task"] | {"reward": "b/reward.py:moon"}
    study.settings["arms"] = {"b": {"task": task}} | study.settings["arms"]
    study.edit()
    assert (has_ended(study, "own"), has_ended(study, "b")) == (True, False)


def test_new_test_data_keeps_the_released_weights(study):
    Path("test.jsonl").write_text(json.dumps({"prompt": "the night", "answer": "2"}))
    assert all(has_ended(study, arm) for arm in ("sums", "own", "further"))
    arm = study.store.arm("sums")
    assert arm.older_parts(arm.run(42)) == ["verifier"]


def test_truncated_released_weights_are_not_published(study):
    whole = study.adapter("own")
    weights = study.prepare().arm("own").run(42).weights(4) / "adapter_model.safetensors"
    weights.write_bytes(whole[:100])
    study.settings["arms"] = {"own": study.settings["arms"]["own"]}
    study.edit().run("train")
    assert weights.read_bytes() == study.adapter("own")
    assert len(study.adapter("own")) == len(whole)


def test_a_released_result_knows_its_base_by_the_pin_beside_it(study):
    Path("policy/generation_config.json").write_text("{}")
    with pytest.raises(UserError, match="are not those that it was trained from"):
        grpoflow.load("results/own/final", base="policy")
