import logging
import os
import sys

import pytest
from hypothesis import settings

import tiny
from grpoflow.cli import main
from grpoflow.system.process import set_up_process
from grpoflow.system.secrets import take_secret
from harness import ROOT, Project
from mock_provider import KEY, MockProvider

os.environ["OMP_NUM_THREADS"] = "1"  # as in the tests' own jobs, so that both give the same bytes
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the tolerances are those of float32 on a CPU
set_up_process()
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.make_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def project(tmp_path, models):
    return Project(tmp_path / "a study [1]", models)


@pytest.fixture
def twin(tmp_path, models):
    return Project(tmp_path / "twin", models)


@pytest.fixture
def provider(monkeypatch):
    take_secret.cache_clear()
    monkeypatch.setenv("MOCK_JUDGE_KEY", KEY)
    with MockProvider() as running:
        yield running


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `grpoflow` in this process, and return its exit code, stdout and stderr."""

    def run(*args):
        capsys.readouterr()
        handlers = logging.getLogger("grpoflow").handlers
        monkeypatch.setattr(sys, "argv", ["grpoflow", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        logging.getLogger("grpoflow").handlers = handlers  # the command's own writes to a capture that will be closed
        return (ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def released_draws(monkeypatch):
    """Earlier releases drew a token by inverting its distribution. With that, a run goes on just as it did there."""
    import numpy as np

    from grpoflow.engines.torch import batch

    def draw(logits, noise, sampling):
        logprobs = (logits / sampling.temperature).log_softmax(1)
        cumulative = logprobs.exp().double().cumsum(1)
        tokens = (cumulative <= noise[:, 0] * cumulative[:, -1:]).sum(1, keepdim=True)
        return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))

    monkeypatch.setattr(batch, "_noise", lambda stream, _: np.full((1, 1), stream.random()))
    monkeypatch.setattr(batch, "_draw", draw)


@pytest.fixture
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public reference data is not here")
    return folder


@pytest.fixture
def moon(project, monkeypatch):
    """A study that rewards the word "moon", and needs no judge."""
    monkeypatch.chdir(project.folder)
    (project.folder / "mine.py").write_text(tiny.OWN_ADAPTER)
    (project.folder / "r.py").write_text(
        "def moon(completions, **_):\n    return [c.split()[:2].count('moon') for c in completions]"
    )
    rows = [
        {"prompt": " ".join(prompt.split()[: 1 + index % 3]) + " a" * (index % 5)}
        for index, prompt in enumerate(tiny.PROMPTS)
    ]
    return project.task("custom", rows, reward="r.py:moon").edit(train={"max_tokens": 6, "group_size": 16})


@pytest.fixture
def table(project, monkeypatch):
    from scripted import Table

    monkeypatch.chdir(project.folder)
    return Table(project)


@pytest.fixture
def game(project, monkeypatch):
    """A study of a game of two or three turns, which rewards the word "moon"."""
    monkeypatch.chdir(project.folder)
    (project.folder / "game.py").write_text(tiny.GAME)
    (project.folder / "words.py").write_text("HINT = 'king'")
    project.settings["task"] = {"kind": "env", "env": "game.py:Game", "max_turns": 3, "max_turn_tokens": 4}
    return project.edit(eval={"prompts": 2, "test_prompts": 2, "samples": 2})


def pytest_collection_modifyitems(items):
    """The tests of the whole workflow are the longest. Started last, they would leave the other core idle."""
    items.sort(key=lambda item: item.path.name != "test_workflow.py")
