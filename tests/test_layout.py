"""The package's shape, and that it works away from the checkout."""

import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
from ruamel.yaml import YAML

from harness import BIN, ROOT

MODULE = """
from grpoflow import BUNDLE

rule copy:
    input: lambda _: grpo.flow.store.report
    output: "copy.html"
    shell: "cp {input:q} {output}"

module grpo:
    snakefile: BUNDLE / "rules" / "study.smk"
    config: {"study": %r, "train": {"steps": 2}}

use rule * from grpo as grpo_*

onstart:
    print("the other workflow's handler")
"""


@pytest.mark.slow
def test_the_installed_wheel_trains_and_reports_as_another_workflows_module(project, tmp_path):
    """The environment is new, and holds the wheel alone. It borrows this one's dependencies by their folder."""
    subprocess.run([BIN / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    venv.create(tmp_path / "env")
    python, wheel = tmp_path / "env/bin/python", next(tmp_path.glob("*.whl"))
    subprocess.run([BIN / "pip", "--python", python, "install", "--quiet", "--no-deps", wheel], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(*args):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([python, *args], cwd=tmp_path, env=environment, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert run("-c", "import grpoflow; print(grpoflow.BUNDLE)").startswith(str(tmp_path))
    run(tmp_path / "env/bin/grpoflow", "init", ".")
    assert "rule train" in run("-m", "snakemake", "--dry-run", "--printshellcmds")
    (tmp_path / "Snakefile").write_text(MODULE % str(project.config))
    assert "the other workflow's handler" in run("-m", "snakemake", "--cores", "2", "--config", "theirs=1")
    assert "<svg" in (tmp_path / "copy.html").read_text()
    assert project.sql("SELECT status, steps FROM runs") == [("finished", 2)]


def conda_pins():
    return YAML(typ="safe").load(ROOT / "envs/conda.yaml")["dependencies"][-1]["pip"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pins",
    [
        *(pytest.param([f"-r {file}"], id=file.stem) for file in sorted(ROOT.glob("envs/*.txt"))),
        pytest.param([*conda_pins(), "vllm==0.32.0"], id="sdm"),
        *(
            pytest.param([f"{ROOT}[{extra},bitsandbytes,wandb,tensorboard,textarena,reasoning-gym]"], id=extra)
            for extra in ("vllm", "openenv")  # these two need different major versions of mcp
        ),
    ],
)
def test_each_documented_set_of_pins_resolves(pins, tmp_path):
    """uv reads only the packages' metadata, where pip would download gigabytes of CUDA."""
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    command = [BIN / "uv", "pip", "compile", "--quiet", "--python", BIN / "python", tmp_path / "pins.txt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_jobs_run_in_the_conda_environment(project):
    if not shutil.which("conda"):
        pytest.skip("conda is not installed")
    project.snakemake("--sdm", "conda", "--conda-prefix", project.folder.parent / "conda")
    assert project.sql("SELECT status FROM runs") == [("finished",)]
    [python] = project.folder.parent.glob("conda/*/bin/python")
    assert subprocess.check_output([python, "-V"], text=True).split()[1] == project.outcome()["versions"]["python"]
