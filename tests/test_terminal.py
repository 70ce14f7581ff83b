"""What the terminal shows while a study runs."""

import io
import re

import pytest
from rich.console import Console

from grpoflow.pipeline import live
from grpoflow.pipeline.live import LiveView, warnings_folder


@pytest.mark.processes
def test_a_study_prints_few_lines_and_ends_with_its_verdict_or_its_cause(moon):
    moon.profile.write_text(moon.profile.read_text().replace("# logger:", "logger:"))
    (moon.folder / "bad.py").write_text("def moon(**_):\n    raise KeyError('no such thing')")
    (moon.folder / "flat.py").write_text("def moon(completions, **_):\n    return [0] * len(completions)")
    moon.edit(seeds=[1, 2], arms={"e1": {"task": {"reward": "flat.py:moon"}}}, resources={"runs_per_job": 4})
    moon.edit(train={"steps": 2}, guardrail={"tied_steps": 2})
    dry = moon.snakemake("-n")
    assert (bool(re.search(r"train +1\n", dry)), len(dry.splitlines()) <= 30) == (True, True), dry
    assert "rule train:" in moon.snakemake("-n", "-p")
    lines = moon.snakemake().splitlines()
    assert len(lines) <= 60
    assert not [line for line in lines if "when the DAG was created" in line]
    assert lines[-1] == f"The report is {moon.store.report}"
    assert "e1 against e0: too few seeds to name a winner." in lines[-5:]
    assert any(
        re.match(r"e0 seed 2: finished and evaluated, step 2/2, reward [\d.]+ in training", line) for line in lines
    )
    assert sum("e1 seed 1: every group of the last 2 steps was tied" in line for line in lines) == 1
    assert "rule train" in max(moon.folder.glob(".snakemake/log/*")).read_text()

    output = moon.edit(arms={"bad": {"task": {"reward": "bad.py:moon"}}}).snakemake(
        moon.results / "bad/final", ok=False
    )
    assert len(output.splitlines()) <= 30
    assert "error: train.bad.1: bad.py:moon raised KeyError" in output
    assert output.splitlines()[-1] == "KeyError: 'no such thing'"

    (moon.folder / "dies.py").write_text("import os\ndef moon(**_):\n    os.kill(os.getpid(), 9)")
    moon.settings["arms"] = {name: {"task": {"reward": f"{name}.py:moon"}} for name in ("bad", "dies")}
    output = moon.edit(seeds=[1], resources={"threads": 8}).snakemake("--until", "train", ok=False)
    assert "error: train.bad.1: bad.py:moon raised KeyError" in output
    assert "error: the train job of bad seed 1, dies seed 1 was killed" in output
    assert "dies seed 1: killed, step 0/2" in output


def test_a_terminal_gets_one_table_with_the_warnings_above_it(moon, monkeypatch, cli):
    screen = io.StringIO()
    monkeypatch.setattr(
        live, "Console", lambda **options: Console(file=screen, force_terminal=True, width=100, markup=False)
    )
    store = moon.edit(seeds=[1, 2], arms={"untrained": {"train": {"steps": 0}}}).prepare()
    moon.stage("train", "e0", 1)
    view = LiveView(store, store.study.runs)
    (warnings_folder(store) / "job.txt").write_text("warning: [bold]as written\nhalf a li")
    view.close()
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", screen.getvalue())
    assert re.search(
        r"\[bold\]as written\n.*e0 +1 +finished +4/4 +reward [\d.]+ +\$0.00.*e0 +2 +waiting +0/4", shown, re.S
    )
    assert re.search(r"About [\d.]+ s of training left", shown)
    assert re.search(r"untrained +1 +waiting +0/0", shown)
    assert "half a li" not in shown

    moon.settings["arms"] = {"renamed": {}}
    out = cli("status", moon.edit().config)[1]
    assert "training reward" in out
    assert "The workflow would train: renamed seed 2." in out
