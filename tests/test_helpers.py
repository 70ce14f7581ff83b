"""The modules and packages that a user's code imports, and the files that it declares, are part of its key."""

import sys

import pytest

from grpoflow.errors import UserError
from grpoflow.store.identity import Specs
from grpoflow.study.imports import local_imports
from grpoflow.study.load import load_study
from grpoflow.system.usercode import call_named

USES = {
    "reward": "task: {kind: custom, data: rows.jsonl, reward: %s}",
    "adapter": "adapter: {kind: %s}",
    "advantage": "train: {advantage: %s}",
    "loss": "train: {loss_type: %s}",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def study_of(folder, *arms):
    named = ", ".join(f"e{index}: {{{arm}}}" for index, arm in enumerate(arms))
    write(folder, {"study.yaml": f"model: org/model\ntask: {{data: rows.jsonl}}\narms: {{{named}}}"})
    return load_study(folder / "study.yaml")


def key(study, arm="e0"):
    return Specs(study, str).run(arm, study.arms[arm], study.arms[arm].engine.resolved(False), "rows").key


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import json, numpy, grpoflow", ""),
        ("import a", "a.py b.py"),
        ("def f():\n    try:\n        from b import x\n    except ImportError:\n        pass", "a.py b.py"),
        ("from pkg import one", "pkg/__init__.py pkg/one.py pkg/two.py"),
        ("from pkg import *", "pkg/__init__.py pkg/one.py pkg/three.py pkg/two.py"),
        ("import plain.leaf as leaf", "plain/leaf.py"),
        ("import importlib\nimportlib.import_module('plain.leaf')", "plain/leaf.py"),
        ("import sys\nsys.path.insert(0, 'lib')\nimport shared", "../lib/shared.py"),
        (
            "import sys, os\nsys.path.append(os.path.dirname(os.path.dirname(__file__)))\nimport lib.shared",
            "../lib/shared.py",
        ),
        ("import broken", "broken.py"),
        ("import far", "PYTHONPATH/far.py"),
    ],
)
def test_imports_are_followed_all_the_way(folder, monkeypatch, source, found):
    modules = {
        "a.py": "import b",
        "b.py": "import a, mine",
        "plain/leaf.py": "",
        "broken.py": "def (",
        "mine.py": source,
    }
    modules |= {"pkg/__init__.py": "", "pkg/one.py": "from . import two", "pkg/two.py": "", "pkg/three.py": ""}
    write(folder / "code", modules)
    write(folder, {"lib/shared.py": "", "elsewhere/far.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(folder / "elsewhere"))
    assert [helper.label for helper in local_imports(folder / "code/mine.py")] == found.split()


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_each_kind_of_code_is_keyed_by_its_helpers_and_declared_files(folder, use):
    code = {"mine.py": "import near\ndef f(**_): ...", "near.py": "import deep", "deep.py": "X = 1", "other.py": ""}
    for place in ("a", "b", "c"):
        write(folder / place, code)
    write(folder, {"c/deep.py": "X = 2", "b/other.py": "X = 3", "words/one.txt": "moon"})
    study = study_of(folder, *(use % f"{place}/mine.py:f" for place in "abc"), use % "a/mine.py:f" + ", files: words")
    assert key(study) == key(study, "e1")
    assert len({key(study, arm) for arm in ("e0", "e2", "e3")}) == 3
    write(folder, {"words/one.txt": "king"})
    edited = load_study(folder / "study.yaml")
    assert (key(edited) == key(study), key(edited, "e3") == key(study, "e3")) == (True, False)


@pytest.mark.parametrize(
    "source", ["import util\ndef f(): return util.X", "def f():\n    import util\n    return util.X"]
)
def test_each_file_gets_its_own_helper_as_the_study_read_it(folder, source):
    write(folder, {"a/r.py": source, "b/r.py": source, "a/util.py": "X = 1", "b/util.py": "X = 2"})
    study = study_of(folder, USES["reward"] % "a/r.py:f", USES["reward"] % "b/r.py:f")
    write(folder, {"a/util.py": "X = 3"})
    assert [call_named(f"{place}/r.py:f", study.code, {}) for place in "abab"] == [1, 2, 1, 2]
    assert call_named("a/r.py:f", load_study(folder / "study.yaml").code, {}) == 3


@pytest.mark.parametrize("source", ["import numpy", "def g():\n    from numpy.linalg import norm", "import near"])
def test_the_version_of_an_imported_package_is_in_the_key(folder, monkeypatch, source):
    write(
        folder, {"r.py": f"{source}\ndef f(): ...", "near.py": "import numpy", "plain.py": "import json\ndef f(): ..."}
    )
    arms = (USES["reward"] % "r.py:f", USES["reward"] % "plain.py:f")
    before = study_of(folder, *arms)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99.0")
    after = study_of(folder, *arms)
    assert [key(before, arm) == key(after, arm) for arm in ("e0", "e1")] == [False, True]


@pytest.mark.parametrize(("name", "message"), [("row.jsonl", "did you mean 'rows.jsonl'"), (".", "holds the results")])
def test_a_wrong_entry_of_files_is_refused(folder, name, message):
    with pytest.raises(UserError, match=message):
        study_of(folder, f"files: [{name}]")
