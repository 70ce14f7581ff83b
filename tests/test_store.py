"""What is reused, what is rebuilt after damage, and what is pruned. The tests share one finished study."""

import json
import logging
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import grpoflow
import tiny
from grpoflow.errors import UserError
from grpoflow.store.formats import Damaged
from grpoflow.store.seals import Check
from grpoflow.system.files import staged
from grpoflow.system.locks import lease
from harness import Project

REWARD = "import helper\n\ndef moon(completions, **_):\n    return [helper.count(text) for text in completions]"
HELPER = "def count(text):\n    return text.split().count(%r)"
REPEATABLE = "COLUMNS(lambda c: c NOT LIKE '%seconds' AND c <> 'peak_memory_gb')"


def rows(words):
    return "".join(json.dumps({"prompt": f"the {word}"}) + "\n" for word in words)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, models):
    """Its paths are relative, and its model is inside it. It is run once, and its folder put back for each test."""
    folder = tmp_path_factory.mktemp("store") / "study"
    project = Project(folder, models)
    shutil.copytree(models["policy"], folder / "policy")
    for name, text in {"r.py": REWARD, "helper.py": HELPER % "moon", "test.jsonl": rows(tiny.WORDS[:4])}.items():
        (folder / name).write_text(text)
    project.task("custom", [{"prompt": text} for text in tiny.PROMPTS], reward="r.py:moon", test_data="test.jsonl")
    project.edit(model="policy", results="results", task={"data": "prompts.jsonl"})
    project.edit(train={"max_tokens": 6}, eval={"prompts": 2, "samples": 2})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        project.update()
    return shutil.copytree(folder, folder.with_name("copy")), folder


@pytest.fixture
def study(finished, monkeypatch):
    copy, folder = finished
    shutil.rmtree(folder, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(copy, folder))
    monkeypatch.setattr(logging.getLogger("grpoflow"), "propagate", True)
    return Project.existing(folder)


def costly(study, *parts):
    paths = (
        path for part in parts or ("runs", "samples", "scores") for path in (study.results / "store" / part).rglob("*")
    )
    return {
        path.relative_to(study.folder): path.stat().st_mtime_ns
        for path in paths
        if path.is_file() and path.name[0] != "." and path.name != "spec.json"
    }


def newly_trained(study, before):
    return sorted(int(path.stem) for path, when in study.trained().items() if when not in before.values())


def result(study):
    tables = ("runs", "steps", "rollouts", "samples", "test_samples", "metrics", "test_metrics", "prompts")
    final = {path.name: path.read_bytes() for path in (study.results / "e0/final").glob("[!R]*")}
    return final, study.adapter(), [study.sql(f"SELECT {REPEATABLE} FROM {table} ORDER BY ALL") for table in tables]


def test_an_edited_helper_retrains_from_the_start_and_is_never_extended(study):
    before, weights = study.trained(), study.adapter()
    Path("helper.py").write_text(HELPER % "king")
    study.edit(train={"steps": 6}).run("train")
    assert newly_trained(study, before) == [1, 2, 3, 4, 5, 6]
    before = study.trained()
    Path("helper.py").write_text(HELPER % "moon")
    assert study.edit(train={"steps": 4}).run("train").adapter() == weights
    assert study.trained() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda study: study.edit(train={"save_every": 4}, eval={"every": 4}),
        lambda study: study.edit(train={"save_every": 1, "keep": 2}),
        lambda study: study.edit(engine={"kind": "torch"}),
        lambda study: Path("policy/README.md").write_text("A tiny model."),
        lambda study: Path("policy/config.json").touch(),
    ],
    ids=["save_every", "keep", "engine", "readme", "touched"],
)
def test_a_change_that_cannot_alter_the_weights_stores_nothing_new(study, change):
    before, key = costly(study), study.outcome()["key"]
    change(study)
    study.run()
    assert costly(study) == before
    assert study.sql("SELECT status, chosen_step, key FROM runs") == [("finished", 4, key)]


def test_new_test_data_samples_only_the_test_split_unless_it_takes_a_training_row(study):
    runs, samples = costly(study, "runs"), costly(study, "samples")
    Path("test.jsonl").write_text(rows(tiny.WORDS[4:8]))
    study.run()
    assert costly(study, "runs") == runs
    assert len(costly(study, "samples").items() - samples.items()) == 2
    tested = "SELECT DISTINCT prompt FROM test_samples JOIN prompts USING (prompt_id)"
    assert {prompt for (prompt,) in study.sql(tested)} < {f"the {word}" for word in tiny.WORDS[4:8]}
    [(trained_on,)] = study.sql("SELECT min(prompt) FROM rollouts JOIN prompts USING (prompt_id)")
    Path("test.jsonl").write_text(json.dumps({"prompt": trained_on}))
    assert not study.prepare().arm("e0").run(42).outcome.exists()


def test_other_saving_goes_on_from_the_stored_run_and_retrains_only_for_a_checkpoint_that_it_lacks(study):
    before, stored = study.trained(), costly(study)
    longer = study.edit(train={"steps": 8, "save_every": 4}, eval={"every": 4}).run("train").adapter()
    assert newly_trained(study, before) == [5, 6, 7, 8]
    before = study.trained()
    assert study.edit(train={"save_every": 1}, eval={"every": 3}).run("train").adapter() == longer
    assert newly_trained(study, before) == [3, 4, 5, 6, 7, 8]
    assert stored.items() <= costly(study).items()


def test_another_engine_or_other_weights_are_another_run(study):
    assert not study.edit(engine={"kind": "vllm"}).store.arm("e0").run(42).outcome.exists()
    Path("policy/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + " ")
    assert not study.edit(engine={"kind": "auto"}).prepare().arm("e0").run(42).outcome.exists()


def test_splits_that_an_older_reader_misread_are_kept_and_marked(study, monkeypatch, capsys):
    study.write_prompts([f"<|user|>\n{prompt}" for prompt in tiny.PROMPTS])
    with monkeypatch.context() as older:
        older.setattr("grpoflow.data.rows.is_templated", lambda _: False)
        older.setattr("grpoflow.pipeline.prepare.READER_VERSION", 1)
        older.setattr("grpoflow.pipeline.screening._model_screens", lambda *_: [])
        study.edit(train={"steps": 2}).run("train")
    before = study.trained()
    study.update()
    assert "an older reader misread prompts.jsonl" in capsys.readouterr().err
    assert study.trained() == before
    assert study.sql("SELECT trained_under FROM runs") == [("older reader",)]
    with pytest.raises(UserError, match="an older reader misread it, so no more is trained"):
        study.edit(train={"steps": 3}).run("train")


def test_identical_weights_count_as_one_run(study):
    shutil.copytree("results/e0/final", "saved")
    arms = {"e0": {}, "theirs": {"init_from": "saved"}}
    study.edit(seeds=[1, 2, 3], train={"steps": 0}, arms=arms, comparison={"metric": "tokens"}).run()
    main = "SELECT seeds, repeated_seeds, verdict, seeds_needed FROM contrasts WHERE verdict IS NOT NULL"
    assert study.sql(main) == [(1, 2, "few_seeds", None)]
    Path("saved/README.md").write_text("My own card.")
    assert study.store.arm("theirs").is_evaluated(3)


def test_a_moved_study_loads_starts_and_reports_without_training(study, tmp_path, monkeypatch, cli):
    before, ids = costly(study), torch.tensor([[5, 6, 7]])
    expected = grpoflow.load("results/e0/final")[0](ids).logits
    sent = shutil.copytree("results/e0/final", tmp_path / "mail/deep/sent")
    moved = Project.existing(study.folder.rename(tmp_path / "moved"))
    monkeypatch.chdir(tmp_path / "mail")
    assert torch.equal(grpoflow.load(moved.results / "e0/final", base=moved.folder / "policy")[0](ids).logits, expected)
    assert torch.equal(grpoflow.load(sent, base=moved.folder / "policy")[0](ids).logits, expected)
    with pytest.raises(UserError, match="that folder is gone; name the right folder as base"):
        grpoflow.load(sent)
    other = tiny.make_policy(tmp_path / "other/policy", "qwen3")
    with pytest.raises(UserError, match="are not those that it was trained from"):
        grpoflow.load(sent, base=other)
    assert "finished" in cli("status", moved.results)[1]
    assert json.loads(cli("cost", moved.results, "--json")[1])["total_usd"] == 0
    assert "is not a results folder" in cli("status", sent)[2]

    monkeypatch.chdir(moved.folder)
    assert costly(moved.run("train", "sample", "score")) == before
    assert torch.equal(AutoPeftModelForCausalLM.from_pretrained("results/e0/seed-42/final")(ids).logits, expected)
    assert cli("check", moved.edit(init_from=str(sent)).config)[0] == 0
    assert "was trained from" in cli("check", moved.edit(model=str(other)).config)[2]


def test_an_adapter_of_ones_own_is_published_with_its_helpers(study, tmp_path):
    Path("scales.py").write_text("SCALE = 10")
    Path("mine.py").write_text("import scales\n" + tiny.OWN_ADAPTER.replace("= scale", "= scales.SCALE"))
    study.edit(adapter={"kind": "mine.py:Shift", "options": {"scale": 0}}, train={"steps": 1}).run("train")
    ids, final = torch.tensor([[5, 6, 7]]), "results/e0/seed-42/final"
    expected = grpoflow.load(final, trust_remote_code=True)[0](ids).logits
    Path("scales.py").write_text("SCALE = 0")
    assert torch.equal(grpoflow.load(shutil.move(final, tmp_path), True)[0](ids).logits, expected)


HARMS = {
    "deleted": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
}
RUN = "store/runs/*/*"
#: Each kind of stored file, and the steps that are trained again once one is lost.
KINDS = {
    "store/models/*.json": [],
    "store/data/*/splits.json": [],
    "store/data/*/arrow/*/*": [],
    f"{RUN}/run.json": [],
    f"{RUN}/beginning.json": [],
    f"{RUN}/tokenizer/*": [],
    f"{RUN}/steps/000004.json": [3, 4],
    f"{RUN}/checkpoints/000004/weights/*": [],
    f"{RUN}/checkpoints/00000[02]/weights/*": [],
    f"{RUN}/checkpoints/*/checkpoint.json": [],
    f"{RUN}/checkpoints/000004/state/*": [],
    "store/samples/*/samples.json": [],
    "store/scores/*/scores.json": [],
    "store/**/.*.seal": [],
    f"{RUN}/spec.json": [],
    "store/database/spec.json": [],
    "e0/seed-42/spec.json": [],
    "store/study.json": [],
    "e0/seed-42/final/[!R]*": [],
    "e0/seed-42/run.json": [],
    "e0/final/[!R]*": [],
    "data/*/*": [],
    "study.duckdb": [],
}


def test_each_kind_of_stored_file_is_deleted_emptied_and_truncated_in_turn(study):
    expected, chance = result(study), random.Random(0)
    for kind, retrained in KINDS.items():
        for name, harm in HARMS.items():
            path, before = chance.choice(sorted(study.results.glob(kind))), study.trained()
            saved = path.read_bytes(), path.stat().st_mtime_ns
            harm(path)
            ran = study.update(
                until_database=kind in ("study.duckdb", "store/database/spec.json") or name == "truncated"
            )
            assert newly_trained(study, before) == retrained, (kind, name)
            if "database" in ran:
                assert result(study) == expected, (kind, name)
            if not path.exists() or path.stat().st_size < len(saved[0]) * 0.9:  # no job has a use for it yet
                assert "checkpoints" in kind or "seal" in kind, (kind, name)
                path.write_bytes(saved[0])
    study.update()
    assert result(study) == expected
    assert not study.update()


@pytest.mark.parametrize(
    ("lost", "retrained"),
    [
        (["checkpoints/000004"], []),
        (["checkpoints/000004", "../../../../e0/seed-42", "../../../../e0/final"], [3, 4]),
        (["checkpoints"], [1, 2, 3, 4]),
        (["checkpoints/000000", "../../../samples"], []),
        (["checkpoints/000002", "../../../samples"], [1, 2, 3, 4]),
        (["tokenizer", "run.json", ".run_json.seal"], []),
    ],
)
def test_what_cannot_be_copied_back_is_trained_again_from_the_last_good_checkpoint(study, lost, retrained):
    expected, before, run = result(study), study.trained(), study.store.arm("e0").run(42)
    for path in (run.folder / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    study.update()
    assert newly_trained(study, before) == retrained
    assert result(study) == expected


def test_a_run_without_its_final_weights_is_no_result(study, cli):
    weights = study.store.arm("e0").run(42).weights(4) / "adapter_model.safetensors"
    os.truncate(weights, 100)
    assert f"{weights} is damaged" in cli("status", study.config)[1]
    assert study.run("database").sql("SELECT status, chosen_step FROM runs") == [("damaged", None)]


def test_a_change_that_keeps_size_and_time_is_found_by_the_job_that_uses_the_file(study):
    expected, arm = study.adapter(), study.store.arm("e0")
    weights = arm.run(42).weights(4) / "adapter_model.safetensors"
    was = weights.stat()
    weights.write_bytes(expected[:-4] + bytes(4))
    os.utime(weights, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert not arm.damage(42, Check.CHANGED)
    with pytest.raises(Damaged, match=r"adapter_model\.safetensors is damaged"):
        study.edit(eval={"samples": 3}).run("sample")
    study.update(until_database=False)
    assert weights.read_bytes() == expected


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_a_ledger_that_has_lost_lines_is_named_with_the_way_out(study, cli, harm):
    ledger = study.results / "store/ledger/job.jsonl"
    ledger.parent.mkdir()
    ledger.write_text('{"format": 1, "id": 0, "status": "ok", "cached": false, "reported_usd": 2}\n')
    study.update(until_database=False)
    harm(ledger)
    code, _, err = cli("check", study.config)
    assert (code, "job.jsonl is" in err, "job.jsonl is" in cli("cost", study.config)[2]) == (2, True, True)
    Path(err.partition("or delete ")[2].split()[0]).unlink()
    assert cli("check", study.config)[0] == 0


def test_a_failed_write_names_the_file_and_the_systems_cause(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(UserError, match=r"state\.pt could not be written: File too large"):  # noqa: SIM117
            with staged(tmp_path / "state.pt") as draft:
                draft.write_bytes(bytes(2 * 10**7))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_status_says_when_a_run_has_gone_quiet(study, cli):
    run = study.store.arm("e0").run(42)
    for path in (run.outcome, run.step_file(4)):
        path.unlink()
    for path in (run.step_file(3), run.beginning.path, run.attempt_mark):
        os.utime(path, (time.time() - 600,) * 2)
    with lease(run.family):
        stuck = cli("status", study.config)[1]
        run.step_file(3).touch()
        working = cli("status", study.config)[1]
    assert (" overdue" in stuck, "no step has ended in 0:10:0" in stuck) == (True, True)
    assert ("overdue" in working, "0:00:00" in working, " 0:00:0" in working) == (False, False, True)


def test_prune_lists_then_deletes_what_no_arm_uses(study, cli):
    study.edit(arms={"old": {"train": {"learning_rate": 0.02, "steps": 1}}}).update(until_database=False)
    old = study.store.arm("old").run(42)
    del study.settings["arms"]["old"]
    for name in ("store/ledger/job.jsonl", "store/verdicts/job.jsonl", "old/notes.txt", "mine/final/notes.txt"):
        (study.results / name).parent.mkdir(parents=True, exist_ok=True)
        (study.results / name).write_text("{}\n")
    assert "results/old" not in cli("prune", study.edit(init_from="results/old/final").config)[1]
    study.edit(init_from=None, train={"steps": 6})  # the run of 4 steps is what this one goes on from

    everything = set(study.results.rglob("*"))
    listed = cli("prune", study.config)[1]
    assert (str(old.folder) in listed, "results/old" in listed, " kB" in listed) == (True, True, True)
    assert everything <= set(study.results.rglob("*"))
    with study.store.exclusive():
        assert "another snakemake is running" in cli("prune", study.config, "--delete")[2]
    assert cli("prune", study.config, "--delete")[0] == 0
    assert (old.family.exists(), [path.name for path in Path("results/old").iterdir()]) == (False, ["notes.txt"])
    assert len(list(study.results.glob("store/*/job.jsonl"))) == 2
    assert Path("results/mine/final/notes.txt").exists()
    assert (len(costly(study, "samples")), len(costly(study, "scores"))) == (4, 4)
    assert study.edit(train={"steps": 4}).store.arm("e0").run(42).outcome.exists()


def test_a_second_study_file_is_warned_of_and_the_firsts_results_are_kept(study, cli):
    first, database = study.config, study.store.database.read_bytes()
    study.config = shutil.copy(first, study.folder / "second.yaml")
    study.edit(train={"learning_rate": 0.02, "steps": 0})
    assert f"holds the results of {first}" in cli("check", study.config)[2]
    study.update(until_database=False)
    assert [path.read_bytes() for path in study.results.glob("store/studies/config-*/study.duckdb")] == [database]
    assert study.sql("SELECT outdated IS NOT NULL FROM study") == [(True,)]
    assert "is in use" in cli("prune", study.config)[1]
    first.unlink()
    assert "store/runs" in cli("prune", study.config)[1]
