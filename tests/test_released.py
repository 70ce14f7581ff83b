"""What commit 9ec5183 offered and stored keeps working. `released/make.py` made the files that these tests read."""

import importlib
import json
import re
import shutil
import tarfile

import duckdb
import pytest
import torch
import typer
from huggingface_hub import constants
from safetensors.torch import load_file

import grpoflow
from grpoflow.cli import app
from grpoflow.config.settings import StudyFile
from grpoflow.study.passthrough import PASSED
from harness import OLD_DEFAULTS, ROOT, Project, stored

RELEASED = ROOT / "tests" / "released"
SURFACE = json.loads((RELEASED / "9ec5183.json").read_text())
ARMS = ("lora", "reft", "full")
KILLED = {"killed": {"reward": {"deviation": 0.5}, "train": {"warmup_steps": 3}}}
PUBLIC = {
    "grpoflow": ["load", "BUNDLE", "__version__"],
    "grpoflow.adapters": ["BaseAdapter"],
    "grpoflow.models.positions": ["prompt_lengths"],
    "grpoflow.pipeline.controller": ["Controller"],
}


@pytest.fixture
def study(tmp_path, monkeypatch, provider):
    """The released study, with its API judge moved to this test's provider."""
    with tarfile.open(RELEASED / "9ec5183.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    project = Project.existing(tmp_path).edit(judge=provider.paid_judge(), **OLD_DEFAULTS)
    project.edit(task={"fitted_gates": False}, reward={"tau": 5.0})
    project.env["HF_HUB_CACHE"] = "hub"
    return project


def weights(study, arm):
    return load_file(next((study.results / arm / "seed-42/final").glob("*.safetensors")))


def test_the_released_snakefile_reruns_nothing_and_keeps_its_targets(study, provider):
    before = stored(study)
    targets = ["report.html", "study.duckdb", "data", "lora/final", "reft/seed-42/final", "full/seed-42/run.json"]
    output = study.snakemake("all", *(f"results/{target}" for target in targets))
    assert not {"prepare", "train", "sample", "score"} & set(re.findall(r"^(?:local)?rule (\w+):", output, re.M))
    assert before <= stored(study)
    assert not provider.requests


def test_a_rebuilt_database_has_every_released_table_column_and_value(study, provider):
    before, old = stored(study), shutil.copy(study.results / "study.duckdb", study.folder / "old.duckdb")
    study.run()
    assert before <= stored(study)
    assert not provider.requests
    with duckdb.connect(study.results / "study.duckdb", read_only=True) as db:
        db.execute(f"ATTACH '{old}' AS old (READ_ONLY)")
        columns = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE database_name = ?"
        released = db.execute(columns, ["old"]).fetchall()
        assert set(released) <= set(db.execute(columns, ["study"]).fetchall())
        # `study` holds the settings, which have since grown, and a run's `key` is now the hash of its spec.
        for table in {table for table, _, _ in released} - {"study"}:
            names = ", ".join(f'"{column}"' for own, column, _ in released if own == table and column != "key")
            theirs, ours = (
                db.execute(f"SELECT {names} FROM {at}.main.{table} ORDER BY ALL").fetchall() for at in ("old", "study")
            )
            if table == "judge_calls":  # the killed run made its calls after the released database was built
                assert set(theirs) < set(ours)
            else:
                assert ours == [pytest.approx(row) for row in theirs], table
    assert "<svg" in study.report()


def test_the_killed_run_resumes_with_its_optimiser_state_and_cached_verdicts(study, provider, released_draws):
    run = study.edit(arms=KILLED).prepare().arm("killed").run(42)
    assert (run.saved_steps(), run.steps_done()) == ([0, 2], 3)
    first = {path: when for path, when in study.trained().items() if path != run.step_file(3).absolute()}
    study.run("train")
    assert first.items() <= study.trained().items()
    # With a fresh optimiser or schedule, the weights would be off by about the learning rate, 0.01.
    torch.testing.assert_close(weights(study, "killed"), load_file("expected/killed.safetensors"), atol=3e-4, rtol=0)
    judged = [sum(row["gate"] == "pass" for row in record["rollouts"]) for record in study.records("killed")]
    assert judged[2] > 0
    assert len(provider.requests) <= judged[3]


def test_finished_runs_are_extended(study, released_draws):
    before = study.trained()
    study.edit(train={"steps": 6}).run("train")
    assert len(set(study.trained().values()) - set(before.values())) == 2 * len(ARMS)
    for arm in ARMS:
        torch.testing.assert_close(weights(study, arm), load_file(f"expected/{arm}.safetensors"), atol=3e-4, rtol=0)


@pytest.mark.parametrize("arm", ARMS)
def test_each_result_loads(study, arm):
    model, tokenizer = grpoflow.load(f"results/{arm}/final")
    held = list(model.parameters())
    for saved in weights(study, arm).values():
        assert any(torch.equal(saved, parameter) for parameter in held)
    assert model.generate(**tokenizer("cat dog", return_tensors="pt"), max_new_tokens=2).shape[1] > 2


def _choices(field):
    parts = field.get("anyOf", [field])
    return {choice for part in parts for choice in part.get("enum", [part["const"]] if "const" in part else [])}


def test_every_released_setting_keeps_its_choices_unless_the_changelog_names_it():
    old, new, changelog = SURFACE["schema"], StudyFile.model_json_schema(), (ROOT / "CHANGELOG.md").read_text()
    for name, block in {"": old, **old["$defs"]}.items():
        current = new["$defs"][name] if name else new
        assert set(current.get("required", ())) <= set(block.get("required", ())), name
        for key, field in block.get("properties", {}).items():
            if key in current["properties"]:
                assert _choices(field) <= _choices(current["properties"][key]), (name, key)
            else:
                assert f".{key}`" in changelog
    assert set(SURFACE["trl"]) <= PASSED.keys()


def test_every_released_command_flag_rule_and_make_target_is_there():
    commands = typer.main.get_command(app).commands
    for name, released in SURFACE["commands"].items():
        found = [[parameter.opts, parameter.required, parameter.default] for parameter in commands[name].params]
        assert [parameter for parameter in found if parameter in released] == released, name
        assert not any(required for _, required, _ in (each for each in found if each not in released)), name
    rules = "".join(path.read_text() for path in grpoflow.BUNDLE.glob("rules/*.smk"))
    assert set(SURFACE["rules"]) <= set(re.findall(r"^rule (\w+):", rules, re.M))
    assert set(SURFACE["make"]) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_every_name_that_the_manual_shows_keeps_its_import():
    for module, names in PUBLIC.items():
        for name in names:
            assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
