"""The package's shape, and that it works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness import BIN, ROOT

PACKAGE = ROOT / "workflow" / "grpoflow"
LAYERS = [
    *(["errors"], ["config"], ["core"], ["models"], ["data", "rewards", "adapters", "verifiers"]),
    *(
        ["judge"],
        ["tasks", "engines"],
        ["scoring"],
        ["train", "evaluate"],
        ["report"],
        ["pipeline"],
        ["commands"],
        ["cli"],
    ),
]


def test_imports_point_one_way_and_only_train_knows_trl():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own, source = path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text()
        for other in set(re.findall(r"from grpoflow\.(\w+)", source)) - {own}:
            assert depth[other] < depth[own], f"{path} imports {other}"
        assert own == "train" or not re.search(r"(from|import) trl\b", source), path


@pytest.mark.slow
def test_the_wheel_alone_makes_a_study_that_plans(tmp_path):
    subprocess.run([BIN / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import grpoflow; print(grpoflow.BUNDLE)"], **options)
    assert where.startswith(str(tmp_path))
    subprocess.check_output([BIN / "grpoflow", "init", "."], **options)
    assert "rule train" in subprocess.check_output([BIN / "snakemake", "--dry-run"], **options)


@pytest.mark.slow
def test_jobs_run_in_the_conda_environment(project):
    if not shutil.which("conda"):
        pytest.skip("conda is not installed")
    project.snakemake("--sdm", "conda", "--conda-prefix", project.folder.parent / "conda")
    assert project.sql("SELECT status FROM runs") == [("finished",)]
    [python] = project.folder.parent.glob("conda/*/bin/python")
    assert subprocess.check_output([python, "-V"], text=True).split()[1] == project.outcome()["versions"]["python"]
