"""The real DAG, run by Snakemake in a folder that `grpoflow init` made."""

import os
import random
import re
import signal
import subprocess
import sys

import datasets
import duckdb
import pytest

from grpoflow.system import machine
from harness import wait_for
from tiny import PROMPTS

NOTHING = "Nothing to be done"
E1 = {"e1": {"reward": {"deviation": 0.5}}}


def trained_arms(output):
    return sorted(set(re.findall(r"(\S+) seed 42: step \d", output)))


def planned(project, *args):
    """The rules that a dry run would run."""
    found = re.findall(r"^(?:local)?rule (\w+):", project.snakemake("--dry-run", *args), re.MULTILINE)
    return set(found) - {"begin", "scored"}  # they only pass work on


def files(project):
    return {
        path: path.stat().st_mtime_ns for path in project.results.rglob("*") if path.is_file() and path.name[0] != "."
    }


def test_a_study_runs_and_only_what_changed_reruns(project):
    project.edit(arms=E1)
    finals = [project.results / arm / "final" for arm in ("e0", "e1")]

    assert trained_arms(project.snakemake(finals[1])) == ["e1"]
    assert not finals[0].exists()
    assert not list(project.results.glob("store/samples/*"))
    assert trained_arms(project.snakemake()) == ["e0"]
    assert project.sql("SELECT arm, seed, status, steps FROM runs") == [
        ("e0", 42, "finished", 4),
        ("e1", 42, "finished", 4),
    ]
    counts = [project.sql(f"SELECT count(*) FROM {table}")[0][0] for table in ("steps", "rollouts", "samples")]
    assert counts == [2 * 4, 2 * 4 * 16, 2 * 3 * 4 * 8]
    assert project.sql("SELECT DISTINCT step FROM metrics ORDER BY step") == [(0,), (2,), (4,)]
    assert project.sql("SELECT count(*) FROM rollouts JOIN samples USING (prompt_id)") == [(0,)]
    assert project.sql("SELECT DISTINCT arm, baseline FROM contrasts") == [("e1", "e0")]
    assert project.sql("SELECT stage, sum(cost_usd) FROM judge_calls GROUP BY ALL ORDER BY ALL") == [
        ("eval", 0),
        ("train", 0),
    ]
    assert sum(map(len, datasets.load_from_disk(project.results / "data").values())) == len(PROMPTS)
    assert {"adapter_config.json", "tokenizer.json", "README.md"} <= {path.name for path in finals[0].iterdir()}
    assert (project.results / "report.html").read_text().count("<svg") > 10

    before = files(project)
    assert NOTHING in project.snakemake()
    project.data.touch()
    project.config.write_text("# a comment\n" + project.config.read_text())
    assert NOTHING in project.snakemake()
    assert planned(project, "--config", "train={learning_rate: 1e-3}") >= {"train", "report"}
    assert files(project) == before

    min(project.results.glob("store/scores/*/scores.json")).write_text("")
    project.store.report.write_text("")
    assert planned(project) == {"score", "database", "report", "all"}

    (project.folder / "m.py").write_text("def letters(completions, **_):\n    return list(map(len, completions))")
    assert planned(project, "--config", "eval={metrics: [m.py:letters]}") == {
        "prepare",
        "score",
        "database",
        "report",
        "all",
    }

    project.edit(eval={"every": 4})
    assert planned(project) - {"score"} == {"database", "report", "all"}  # it has the samples of steps 0 and 4
    with duckdb.connect(project.results / "study.duckdb", read_only=True):  # a notebook left open
        assert trained_arms(project.snakemake()) == []
    assert (project.results / "report.html").read_text().count("<svg") > 10
    project.store.database.write_text("")
    assert "study.duckdb is damaged" in project.snakemake(project.store.database)
    assert project.sql("SELECT DISTINCT step FROM metrics ORDER BY step") == [(0,), (4,)]


@pytest.mark.processes
def test_an_edit_retrains_only_the_arms_that_it_changes(project):
    finals = [project.results / arm / "final" for arm in ("e0", "e1")]
    project.edit(arms=E1).update()
    project.snakemake()
    original = project.adapter("e1")

    project.edit(arms={"e1": {"reward": {"deviation": 2.0}}})
    assert trained_arms(project.snakemake(*finals)) == ["e1"]
    assert project.adapter("e1") != original
    assert "This report is out of date" in project.store.report.read_text()
    assert project.sql("SELECT outdated IS NOT NULL FROM study") == [(True,)]

    steps = project.edit(arms=E1).trained()
    project.snakemake(*finals)
    assert project.trained() == steps
    assert (finals[1] / "adapter_model.safetensors").read_bytes() == original

    project.edit(arms={"e2": {"reward": {"coverage": 0.5}}})
    assert trained_arms(project.snakemake(*finals, project.results / "e2/final")) == ["e2"]

    project.write_prompts(["the moon never slept", *PROMPTS[1:]])
    assert trained_arms(project.snakemake(*finals)) == ["e0", "e1"]


@pytest.mark.processes
def test_a_killed_run_carries_on_and_a_second_controller_is_refused(project, twin, cli):
    for each in (project, twin):
        each.edit(train={"steps": 40, "learning_rate": 0.003}, adapter={"dropout": 0.05}, eval={"every": 6}).prepare()
    target, run = project.results / "e0/final", project.store.arm("e0").run(42)
    with project.running(target) as controller:
        wait_for(run.step_file(7).exists)
        os.killpg(controller.pid, signal.SIGSTOP)
        assert "another snakemake is running" in project.snakemake(ok=False)
        assert re.search(r"e0 +42 +running +\d+/40 +[\d.]+ +0:\d\d:\d\d", cli("status", project.config)[1])
        assert re.search(r"e0 +42 +validation +6 ", cli("evaluate", project.config)[1])
    assert "interrupted" in cli("status", project.config)[1]
    early = {path: path.stat().st_mtime_ns for path in project.results.glob("store/s[ac][mo][pr]*/*/s[ac]*.json")}

    saving = run.checkpoint(14).parent
    with project.running(target):
        wait_for(lambda: run.step_file(14).exists() and (any(saving.glob(".*.draft")) or run.step_file(16).exists()))
    with project.running(target):
        wait_for(run.step_file(random.Random(0).randrange(20, 30)).exists)
    assert not run.outcome.exists()
    saved = run.saved_steps()[-1]
    assert f"carrying on from step {saved}" in project.snakemake(target)
    assert project.adapter() == twin.run("train").adapter()
    assert project.records() == twin.records()
    project.run("sample", "score")
    assert len(early) >= 4
    assert early == {path: path.stat().st_mtime_ns for path in early}
    assert len(list(project.results.glob("store/samples/*/samples.json"))) == 8 + 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: p.edit(train={"stepz": 1}), "train.stepz: unknown key; did you mean 'steps'?"),
        (
            lambda p: p.data.write_text('{"promt": "a"}'),
            "prompts.jsonl:1: no column 'prompt' (or messages); did you mean",
        ),
        (lambda p: p.data.write_text(""), "prompts.jsonl: the file has no rows"),
        (lambda p: p.edit(model="nobody/no-such-model"), "config.yaml: model 'nobody/no-such-model' is not a folder"),
        (lambda p: None, "arms: no arm 'e00'; did you mean 'e0'?"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(project, mistake, message):
    before = files(project.run("train"))
    mistake(project)
    output = project.snakemake(project.results / "e00/final", ok=False)
    assert message in output.strip().splitlines()[-1]
    assert "Traceback" not in output
    assert files(project) == before


@pytest.mark.processes
def test_a_failed_rerun_leaves_nothing_that_passes_for_current(moon):
    moon.edit(train={"steps": 0}, arms={"gone": {}}).update()
    del moon.settings["arms"]["gone"]
    (moon.folder / "r.py").write_text("def moon(completions, **_): ...")
    output = moon.edit(train={"prompts_per_step": 999}).snakemake(ok=False)
    assert "gone is no longer part of" in output
    assert moon.sql("SELECT arm, status, outdated FROM runs, study") == [("e0", "failed", None)]
    assert "train.prompts_per_step is 999" in moon.store.report.read_text()
    assert "out of date" in (moon.results / "e0/OUTDATED.txt").read_text()
    assert "not part of" in (moon.results / "gone/OUTDATED.txt").read_text()


def test_a_configfile_replaces_the_default_study(project):
    (project.folder / "mine.yaml").write_text(project.config.read_text().replace("e0:", "mine:"))
    output = project.snakemake("--dry-run", "--configfile", "mine.yaml")
    assert "arm=mine" in output
    assert "arm=e0" not in output


@pytest.mark.processes
def test_jobs_stay_within_the_machine(project):
    """Each job asks for more than half of the memory, so no two may run at once."""
    project.edit(arms={"same": {}}, resources={"threads": 1, "memory_gb": 1e6}, train={"steps": 0}).prepare()
    output = project.snakemake("--until", "train")
    assert re.findall(r"Execute (\d+) jobs", output) == ["1", "1", "1"]  # `begin`, and each run's `train`
    project.edit(resources={"threads": 512})
    assert int(re.search(r"threads: (\d+)|$", project.snakemake("--dry-run"))[1] or 1) == min(8, machine.cores())


def test_a_dry_run_imports_neither_torch_nor_transformers(project):
    script = (
        "import atexit, sys; from snakemake.cli import main;"
        "atexit.register(lambda: print('loaded:', sorted({'grpoflow', 'torch', 'transformers'} & set(sys.modules))));"
        "main(['--dry-run'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=project.folder, capture_output=True, text=True, check=True
    )
    assert "loaded: ['grpoflow']" in done.stdout
    assert not project.results.exists()
