"""What a user's code reads without declaring it, and models that change under a job."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow.parquet
import pytest

from grpoflow.errors import UserError
from grpoflow.store.unused import unused
from grpoflow.system import reads
from grpoflow.system.reads import Watch, present_digest, watching
from grpoflow.system.usercode import call_named
from grpoflow.system.workspace import Workspace
from harness import stored

BY_FILE = "def moon(completions, **_):\n    return [c.split().count(open('word.txt').read()) for c in completions]"


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(reads, "_written", set())
    monkeypatch.setattr("grpoflow.system.opened._first_spawn", [])
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("words.txt", "declared.txt", "computed.py", "lexicon/a.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("1")
    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "table.parquet")
    with closing(sqlite3.connect("words.db")) as db:
        db.execute("CREATE TABLE words (word)")
    return tmp_path


@contextmanager
def job():
    watch = Watch({"declared.txt": present_digest("declared.txt")}, present_digest, [], {"JUDGE"})
    with Workspace("job").entered(), watching(watch):
        yield watch


def call(body):
    return call_named("r.py:f", {"r.py": f"import os, pathlib, sqlite3, subprocess\ndef f():\n    {body}"}, {})


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("open('words' + '.txt').read()", "words.txt"),
        ("pathlib.Path(__file__).with_name('words').with_suffix('.txt').read_text()", "words.txt"),
        ("import numpy; numpy.loadtxt('words' + '.txt')", "words.txt"),
        ("import pyarrow.parquet as pq; pq.read_table('table.parquet')", "table.parquet"),
        ("__import__('com' + 'puted')", "computed.py"),
        ("[path.read_text() for path in pathlib.Path('lexicon').glob('*')]", "lexicon/ lexicon/a.txt"),
        ("sqlite3.connect('words.db').execute('SELECT * FROM words')", "words.db"),
        ("try: open('absent.txt')\n    except OSError: pass", "absent.txt"),
        ("os.environ.get('WORD'), os.getenv('UN' + 'SET')", "$WORD $UNSET"),
        ("dict(os.environ)['WORD']", "$WORD"),
        ("subprocess.run('true', env={**os.environ}), os.environ.copy(), list(os.environ.items())", ""),
        ("[os.getenv(name) for name in ('JUDGE', 'OPENAI_API_KEY', 'HF_TOKEN', 'DB_PASSWORD', 'SLURM_JOB_ID')]", ""),
        ("open('declared.txt').read()", ""),
        ("import fractions, tempfile; tempfile.TemporaryDirectory().cleanup()", ""),
        ("open('calls.log', 'a').write('x'); open('calls.log').read()", ""),
        ("count = int(open('words.txt').read()); pathlib.Path('words.txt').write_text(str(count + 1))", ""),
        ("db = sqlite3.connect('words.db'); db.execute('INSERT INTO words VALUES (1)'); db.commit()", ""),
        ("subprocess.run('date +%N > out', shell=True); open('out').read()", ""),
    ],
)
def test_inputs_are_recorded_and_the_codes_own_files_and_keys_are_not(folder, monkeypatch, body, found):
    monkeypatch.setenv("WORD", "moon")
    with job() as watch:
        for _ in range(2):
            call(body)
        Path("words.txt").read_text(), os.getenv("BY_GRPOFLOW")
        assert sorted(watch.reads({})) == sorted(found.split())
        assert "moon" not in json.dumps(watch.reads({}))


@pytest.mark.parametrize("name", ["declared.txt", "words.txt"])
def test_a_file_that_changes_under_a_job_stops_it_even_if_the_code_catches_that(folder, name):
    body = f"subprocess.run('true')\n    try: return open('{name}').read()\n    except Exception: return ''"
    os.utime(name, (1, 1))
    with job():
        assert call(body) == "1"
        Path(name).write_text("22")
        with pytest.raises(UserError, match=f"{name}: it changed after the study started"):
            call(body)


@pytest.fixture
def study(moon):
    Path("word.txt").write_text("moon")
    Path("r.py").write_text(BY_FILE)
    return moon.edit(train={"steps": 2}, eval={"samples": 2, "prompts": 1})


def counts(study, word):
    trained = study.sql("SELECT completion, reward FROM rollouts UNION ALL SELECT completion, moon FROM test_samples")
    return all(reward == text.split().count(word) for text, reward in trained)


def test_an_undeclared_file_reruns_what_read_it_and_going_back_costs_nothing(study, cli):
    study.update()
    assert study.sql("SELECT undeclared_files FROM runs") == [("word.txt",)]
    assert not study.update()
    Path("word.txt").write_text("king")
    assert "e0: word.txt changed (reruns train)" in cli("status", study.config)[1]
    assert "finished" in cli("status", study.results)[1]  # the folder stands for the study as it last ran
    assert {"train", "score"} <= study.update()
    assert counts(study, "king")
    assert "run" not in {item.kind for item in unused(study.store)}
    before, steps = stored(study), study.trained()
    Path("word.txt").write_text("moon")
    assert not study.update() & {"train", "sample", "score"}
    assert stored(study) == before
    assert counts(study, "moon")
    Path("word.txt").write_text("king")
    study.edit(train={"steps": 3}).update()
    assert len(set(study.trained().values()) - set(steps.values())) == 1
    assert counts(study, "king")


def test_a_variable_reruns_an_environment_and_only_its_hash_is_stored(game, monkeypatch):
    Path("words.py").write_text("import os\nHINT = os.environ['HINT']")
    game.edit(train={"steps": 1})
    for hint, reruns in (("stone", True), ("stone", False), ("bread", True)):
        monkeypatch.setenv("HINT", hint)
        assert ({"train", "sample"} <= game.update()) == reruns
        assert all(opening.endswith(hint) for (opening,) in game.sql("SELECT opening FROM turns WHERE turn = 1"))
    assert not any("stone" in path.read_text() for path in game.results.rglob("opened.json"))


def test_a_metrics_own_file_rescores_and_does_not_retrain(study):
    Path("m.py").write_text("def scaled(completions, **_):\n    return [int(open('k').read())] * len(completions)")
    for value in (1, 2):
        Path("k").write_text(str(value))
        assert ("train" in study.edit(eval={"metrics": "m.py:scaled"}).update()) == (value == 1)
        assert study.sql("SELECT DISTINCT value FROM test_metrics WHERE metric = 'scaled'") == [(value,)]


def test_random_numbers_follow_from_the_run_and_the_step(moon, twin):
    source = (
        "import random, numpy, torch\nOFFSET = random.random()\ndef moon(completions, **_):\n"
        "    return [OFFSET + random.random() + numpy.random.rand() + torch.rand(1).item() for _ in completions]"
    )

    def rewards(seed):
        return [tuple(row["reward"] for row in step["rollouts"]) for step in moon.records(seed=seed)]

    Path("r.py").write_text(source)
    moon.edit(seeds=[1, 2], train={"steps": 2}).run("train").edit(train={"steps": 4}).run("train")
    extended = [rewards(seed) for seed in (1, 2)]
    assert len({*extended[0], *extended[1]}) == 8
    moon.edit(results=str(twin.results), resources={"runs_per_job": 2, "threads": 2}).share("train")
    assert [rewards(seed) for seed in (1, 2)] == extended


@pytest.mark.parametrize("stage", ["fetch", "train", "sample"])
def test_a_job_refuses_a_model_that_was_overwritten_since_the_study_started(moon, models, stage):
    shutil.copytree(models["policy"], "policy")
    moon.edit(model="policy", train={"steps": 1}, eval={"samples": 2})
    store = moon.store if stage == "fetch" else moon.run("train").store if stage == "sample" else moon.prepare()
    before, weights = stored(moon), Path("policy/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    wildcards = [store.pin("policy").stem] if stage == "fetch" else ["e0", 42]
    with pytest.raises(UserError, match="policy: it changed after the study started"):
        moon.stage(stage, *wildcards, store=store)
    assert stored(moon) == before


def test_a_model_that_is_overwritten_after_it_has_loaded_leaves_no_checkpoint(moon, models):
    shutil.copytree(models["policy"], "policy")
    Path("r.py").write_text(
        "def moon(completions, **_):\n    open('policy/config.json', 'a').write(' ')\n    return [0] * len(completions)"
    )
    store = moon.edit(model="policy").prepare()
    Path("policy/README.md").write_text("A note changes nothing.")
    with pytest.raises(UserError, match="policy: it changed after the study started"):
        moon.stage("train", "e0", 42, store=store)
    assert store.arm("e0").run(42).saved_steps() == [0]
