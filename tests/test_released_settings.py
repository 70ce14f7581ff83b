"""A moved study of commit 28fd714, whose arms use many settings. `released/make_settings.py` made it."""

import re
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from grpoflow.errors import UserError
from grpoflow.pipeline.preflight import preflight
from grpoflow.store import version1
from harness import OLD_DEFAULTS, ROOT, Project, stored


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/released/28fd714-settings.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return Project.existing(tmp_path)


@pytest.fixture
def study(released):
    """After the changelog's upgrade steps, and without a setting that no longer makes another run."""
    released.settings["arms"]["spelled"] = {"train": {"advantage": "grpo"}}
    for arm in ("late", "game"):
        released.settings["arms"][arm]["eval"] = {"task": released.settings["arms"][arm]["task"]}
    return released.edit(**OLD_DEFAULTS)


def assert_only_added_scores(study, before):
    """The release sampled the base model twice, under `auto` and `torch`. `dapo` had scored the other copy.

    The two other scores are of the suite of sums, since the math verifier has changed.
    """
    assert before <= stored(study)
    assert stored(study) - before <= stored(study, "scores")
    assert len(stored(study) - before) == 4


def everything(study):
    return {path: path.stat().st_mtime_ns for path in study.results.rglob("*")}


def test_a_removed_setting_is_refused_with_what_to_write_and_the_results_still_open(released, cli):
    with pytest.raises(UserError, match=r"use train\.advantage: gdpo for"):
        released.update()
    before = everything(released)
    assert cli("status", "results")[1].count("finished") == len(released.settings["arms"])
    assert everything(released) == before


def test_the_changed_defaults_stop_a_released_study_with_what_to_add(released):
    released.settings["arms"]["spelled"] = {"train": {"advantage": "grpo"}}
    released.edit().stage("fetch", released.store.pin("policy").stem)
    with pytest.raises(UserError, match=r"to keep the runs:  seeds: \[42\]  and  guardrail: {window: 25}\n"):
        preflight(released.store)
    with pytest.raises(UserError, match=r"default of seeds from \[42\] to \[42, 43, 44\], so more runs would"):
        preflight(released.edit(guardrail={"window": 25}).store)
    preflight(released.edit(seeds=[42]).store)


@pytest.mark.processes
def test_a_dry_run_moves_nothing_and_the_workflow_makes_nothing_costly_again(study):
    study.stage("fetch", study.store.pin("policy").stem)  # until a moved model is hashed, no run can be looked up
    before, costly, arms = everything(study), stored(study), study.settings["arms"]
    weights = {arm: study.adapter(arm) for arm in arms}
    columns = "SELECT table_name, string_agg(format('\"{}\"', column_name)) FROM duckdb_columns() GROUP BY ALL"
    tables = ("metrics", "test_metrics", "samples", "rollouts", "steps")
    queries = [f"SELECT {names} FROM {table} ORDER BY ALL" for table, names in study.sql(columns) if table in tables]
    rows = list(map(study.sql, queries))
    for flag in ("-np", "-p"):
        rules = set(re.findall(r"^(?:local)?rule (\w+):", study.snakemake(flag), re.M))
        assert "publish" in rules
        assert not rules & {"prepare", "train", "sample"}
        assert (everything(study) == before) == (flag == "-np")
    assert_only_added_scores(study, costly)
    assert {arm: study.adapter(arm) for arm in arms} == weights
    assert list(map(study.sql, queries)) == rows
    assert not study.update()


def test_a_run_is_extended_as_the_release_would_have_unless_its_reward_read_its_length(study, released_draws):
    before = set(study.trained().values())
    study.settings["arms"] = {name: study.settings["arms"][name] for name in ("plain", "late")}
    study.edit(train={"steps": 6}).run("train")
    assert sorted(int(path.stem) for path, when in study.trained().items() if when not in before) == [
        1,
        2,
        3,
        4,
        5,
        5,
        6,
        6,
    ]
    torch.testing.assert_close(load(study.adapter("plain")), load_file("expected.safetensors"), atol=3e-4, rtol=0)


def test_a_run_that_no_study_described_is_found_when_one_asks_for_it_later(study):
    costly = stored(study)
    study.update()
    study.settings["arms"] = {"plain": {"train": {"learning_rate": 0.02}}}
    assert not study.edit().update() & {"train", "sample", "score"}
    assert_only_added_scores(study, costly)


def test_a_migration_that_is_cut_short_goes_on(study, monkeypatch):
    costly, left, move = stored(study), iter(range(8)), version1._move
    with monkeypatch.context() as patch:
        patch.setattr(version1, "_move", lambda *args: [next(left), move(*args)])
        with pytest.raises(StopIteration):
            study.prepare()
    assert not study.update(until_database=False) & {"prepare", "train", "sample"}
    assert_only_added_scores(study, costly)


def test_an_edited_helper_is_not_taken_for_the_released_one(study):
    Path("words.py").write_text("HINT = 'dog'")
    store = study.prepare()
    assert [name for name in store.study.arms if not store.arm(name).run(42).outcome.exists()] == ["game"]
