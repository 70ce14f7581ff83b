"""Editing one's own code: what reruns, what `check` finds, where prints go, and the debugger."""

import io
import json
import sys
from pathlib import Path

import pytest

import tiny
from grpoflow.study.reach import reach, undefined

FILE = '''
"""Two rewards."""
import math, re
from collections import Counter

SCALE = 2
WORD = re.compile("moon")

def count(text):
    return len(WORD.findall(text))

def one(completions, **_):
    return [SCALE * count(each) for each in completions]

def two(completions, **_):
    return [math.sqrt(len(each)) + 3 for each in completions]

if __name__ == "__main__":
    print(one(["moon"]))
'''


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("SCALE = 2", "SCALE = (  # a comment\n    2)", []),
        ("Two rewards.", "Rewards.", []),
        ('one(["moon"])', 'two(["sun"])', []),
        ("import math, re", "import json, math, re\ndef unused(): return json.dumps(1)", []),
        ("+ 3", "+ 4", ["two"]),
        ("SCALE = 2", "SCALE = 3", ["one"]),
        ('"moon")\n', '"sun")\n', ["one"]),
        ("findall", "split", ["one"]),
        ("import math, re", "import cmath as math, re", ["two"]),
        ("def two", "def len(_): return 1\ndef two", ["one", "two"]),
        # Each of these runs when the file is loaded, and may change anything.
        ("SCALE = 2", "SCALE = 2\nmath.sqrt = abs", ["one", "two"]),
        ("SCALE = 2", "SCALE = 2\nUNUSED = setup()", ["one", "two"]),
        ("SCALE = 2", "SCALE = 2\nimport numpy", ["one", "two"]),
        ("SCALE = 2", "SCALE = 2\n@register\ndef unused(): pass", ["one", "two"]),
        ("SCALE = 2", "SCALE = 2\nclass Unused(Plugin): pass", ["one", "two"]),
        ("SCALE = 2", "SCALE = 2\ndef unused(x=setup()): pass", ["one", "two"]),
    ],
)
def test_an_edit_changes_only_the_functions_that_reach_it(old, new, changed):
    assert FILE.count(old) == 1
    assert [name for name in ("one", "two") if reach(FILE, name) != reach(FILE.replace(old, new), name)] == changed


@pytest.mark.parametrize(
    "way",
    [
        "def f(name): return globals()[name]()",
        "def f(name): return eval(name)",
        "import sys\ndef f(name): return getattr(sys.modules[__name__], name)()",
        "def f(x: 'list[hidden]'): pass",
        "TABLE = {}\nTABLE['a'] = hidden\ndef f(name): return TABLE[name]()",
        "def setup():\n    global g\n    g = hidden\nsetup()\ndef f(): return g()",
        "class f:\n    def step(self): return hidden()",
    ],
)
def test_a_name_that_is_reached_indirectly_counts(way):
    one, other = (f"def hidden(): return {value}\n{way}" for value in (1, 2))
    assert reach(one, "f") != reach(other, "f")
    assert undefined(one, "f") is None


def test_only_the_arms_that_use_an_edit_get_new_keys(moon):
    Path("r.py").write_text(f"import helper\n{FILE}")
    Path("helper.py").write_text("RATE = 1")
    moon.edit(task={"reward": "r.py:one"}, arms={"e1": {"task": {"reward": "r.py:two"}}}).prepare()

    def changed(file, old, new):
        before = {arm: moon.store.arm(arm).run(42).spec.key for arm in ("e0", "e1")}
        Path(file).write_text(Path(file).read_text().replace(old, new))
        return [arm for arm, key in before.items() if moon.store.arm(arm).run(42).spec.key != key]

    assert changed("r.py", "+ 3", "+ 4") == ["e1"]
    assert changed("helper.py", "= 1", "= 1  # a comment") == []
    assert changed("helper.py", "= 1", "= 2\ndef late():\n    from r import two") == ["e0", "e1"]
    assert changed("r.py", "+ 4", "+ 5") == ["e0", "e1"]


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("return [lenght(c) for c in completions]", {}, "r.py:2: NameError: moon needs 'lenght'"),
        ("return [1 if c else rare for c in completions]", {}, "r.py:2: NameError: moon needs 'rare'"),
        ("return [c.size for c in completions]", {}, "r.py:moon raised AttributeError"),
        ("return 1", {}, "not a list of 2"),
        (
            "return [1, 1]\ndef m(completions): return [1 / 0]",
            {"eval": {"metrics": ["r.py:m"]}},
            "r.py:m raised ZeroDivisionError",
        ),
    ],
)
def test_check_tries_each_function(moon, cli, body, settings, message):
    Path("r.py").write_text(f"def moon(completions):\n    {body}")
    code, _, err = cli("check", moon.edit(**settings).config)
    assert (code, message in err) == (2, True), err


GFPO = """
import numpy as np

def advantage(rewards, lengths, keep, **_):
    print("kept", keep)
    kept = lengths.argsort(1).argsort(1) < keep
    mean, std = (f(rewards, axis=1, keepdims=True, where=kept) for f in (np.mean, np.std))
    return kept * (rewards - mean) / (std + 1e-6)
"""


@pytest.mark.parametrize(("size", "keep"), [(4, 2), (8, 2), (16, 2), (16, 8), (24, 4)])
def test_check_accepts_a_method_that_learns_from_the_shortest_completions(moon, cli, size, keep):
    Path("gfpo.py").write_text(GFPO)
    train = {"group_size": size, "prompts_per_step": 1, "advantage": {"kind": "gfpo.py:advantage", "keep": keep}}
    code, out, err = cli("check", moon.edit(train=train).config, "--json")
    assert (code, json.loads(out)["valid"], "warning" in err) == (0, True, False), err


def test_a_print_names_its_run_and_reaches_that_runs_log(game, capsys):
    Path("game.py").write_text(tiny.GAME.replace("    def step(self, action):\n", STEP.format("print('stepped')")))
    Path("r.py").write_text(
        "def r(completions):\n    print('saw', len(completions))\n    return [0] * len(completions)"
    )
    game.edit(task={"reward": "r.py:r"}, train={"steps": 1}, seeds=[1, 2], resources={"runs_per_job": 2})
    game.share("train")
    lines = {f"e0 seed {seed}: {line}" for seed in (1, 2) for line in ("saw 16", "stepped")}
    assert set(capsys.readouterr().out.splitlines()) == lines
    log = (game.results / "logs/train/e0.seed-2.log").read_text()
    assert {line for line in lines if line in log} == {"e0 seed 2: saw 16", "e0 seed 2: stepped"}


STEP = "    def step(self, action):\n        {}\n"


def test_debug_takes_a_step_here_and_stops_where_an_environment_raises(game, cli, monkeypatch):
    code, out, _ = cli("debug", game.config)
    assert (code, "advantage" in out, "grad_norm" in out, game.results.exists()) == (0, True, True, False)
    Path("game.py").write_text(tiny.GAME.replace("    def step(self, action):\n", STEP.format("clue = 7; {}[clue]")))
    monkeypatch.setattr(sys, "stdin", io.StringIO("p clue * 6\ncontinue\n"))
    code, out, err = cli("debug", game.config)
    assert (code, "(Pdb) 42" in out, "KeyError: 7" in err) == (2, True, True), out + err
