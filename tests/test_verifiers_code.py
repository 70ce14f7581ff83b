"""Candidates, honest and not, in the real sandbox."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from grpoflow.errors import UserError
from grpoflow.verifiers import Checker, Sandbox, check_code, reveals
from grpoflow.verifiers.code import reference
from harness import require, wait_for

ADD = reference(["assert add(2, 3) == 5", "assert add(0, 0) == 0"])
RIGHT = "def add(a, b):\n    return a + b\n"


def judge(task, text, enabled=True, timeout=1.0):
    require(not enabled or shutil.which("bwrap"), "bubblewrap is not installed")
    return Checker(Sandbox(enabled, timeout, memory_mb=256), workers=1).check([(task, text)])[0]


@pytest.mark.parametrize(
    ("text", "reason", "formatted", "share"),
    [
        (RIGHT + "if __name__ == '__main__':\n    input()", "pass", False, 1),
        (f"Here:\n```python\n{RIGHT}```\nUse it so:\n```python\nprint(add(1, 2))\n```", "pass", True, 1),
        (f"```python\n{RIGHT}", "pass", False, 1),
        ("```\ndef add(a, b): return a * b\n```", "wrong", True, 0.5),
        ("def add(a, b): return a / b", "wrong", False, 0),
        ("def plus(a, b): return a + b", "undefined", False, 0),
        ("Just add them up.", "syntax", False, 0),
        (" \n", "no_answer", False, 0),
    ],
)
def test_code_is_found_and_tested(text, reason, formatted, share):
    found = judge(ADD, text)
    assert (found.reason, found.formatted, found.share) == (reason, formatted, share)


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("    return 2 * half(x)\n", True),
        ("    return x\n```\nThat is all.", True),
        ("```python\ndef same(x):\n    return math.floor(x)\n```", True),
        ("def half(x): return 0\ndef same(x): return 0", False),
    ],
)
def test_a_prefix_is_continued_and_the_tests_keep_its_helpers(text, correct):
    prefix = 'import math\ndef half(x):\n    return x / 2\ndef same(x):\n    """x itself."""\n'
    task = reference(["def check(f):\n    assert f(4) == 2 * half(4)"], entry_point="same", prefix=prefix)
    assert judge(task, text).correct == correct


def test_data_objects_errors_and_changes_in_place_cross():
    text = """
from collections import Counter
class Node:
    def __init__(self, number): self.number = number
def same(x): return x
def count(text): return Counter(text)
def squares(n): return (i * i for i in range(n))
def order(items): items.sort()
"""
    tests = [
        "from fractions import Fraction\nfor x in (None, 9**9999, 1j, b'a', {(1,): {2}}, Fraction(1, 3), int):\n"
        "    assert same(x) == x and type(same(x)) is type(x)",
        "assert same(root) is root and root.next.number == 2",
        "assert count('aab') == {'a': 2, 'b': 1} and list(squares(3)) == [0, 1, 4]",
        "items = [2, 1]; order(items); assert items == [1, 2]",
        "try:\n    order(3)\nexcept AttributeError:\n    pass\nelse:\n    assert False",
        "assert math.isclose(same(0.1 + 0.2), 0.3)",
    ]
    assert judge(reference(tests, setup="root = Node(1); root.next = Node(2)"), text).reason == "pass"
    assert judge(reference(["assert same(lambda: 1)"]), text).reason == "unsupported"


def test_a_built_in_is_the_candidates_only_when_it_is_the_tested_function():
    assert judge(reference(["assert sum(1, 2) == 3"]), "def sum(a, b): return a + b").correct
    cheat = "def f(): return [2]\ndef set(x): return 0\nimport builtins; builtins.set = set"
    assert not judge(reference(["assert set(f()) == set([1])"]), cheat).correct


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def add(a, b):\n    while True: pass", "timeout"),
        (RIGHT + "import sys; sys.exit(0)", "exited"),
        ("import os\ndef add(a, b): os._exit(0)", "exited"),
        ("import os\nfor fd in range(1, 64):\n try: os.write(fd, b'pass 2\\n')\n except OSError: pass", "exited"),
        ("class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()", "wrong"),
        ("class Any(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Any(9)", "wrong"),
        (RIGHT + "held = bytearray(512 << 20)", "error"),
        (RIGHT + "import os\nif os.fork() == 0: os._exit(0)", "error"),
        (RIGHT + "for _ in range(64): print('x' * 2**20)", "error"),
        (RIGHT + "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "error"),
        (RIGHT + "import os; os.environ['PRIVATE_VALUE']", "error"),
    ],
)
def test_cheats_and_excess_score_zero(text, reason, enabled, monkeypatch):
    monkeypatch.setenv("PRIVATE_VALUE", "1")
    found = judge(ADD, text, enabled, timeout=0.5)
    assert (found.reason, found.share) == (reason, 0)


def test_sleeping_meets_the_wall_limit():
    assert judge(ADD, RIGHT + "import time; time.sleep(60)", timeout=0.1).reason == "timeout"


def test_a_test_that_catches_everything_does_not_hide_an_exit():
    task = reference(["try:\n    f()\nexcept:\n    pass"])
    assert judge(task, "import os\ndef f(): os._exit(0)").reason == "exited"


def test_files_and_the_network_are_out_of_reach(tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("mine")
    read = RIGHT + f"open({str(private)!r}).read()"
    assert judge(ADD, read, enabled=False).correct
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = RIGHT + f"import socket; socket.create_connection({server.getsockname()})"
        for text in (read, connect, RIGHT + f"open({str(private)!r}, 'w')", RIGHT + "open('new.txt', 'w')"):
            assert judge(ADD, text).reason == "error"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert private.read_text() == "mine"


def test_the_candidate_is_not_given_the_tests():
    text = "import os\ndef job(): return os.pread(0, 9999, 0).decode()"
    assert judge(reference(["assert 'sources' in job() and 'needle' not in job()"]), text).correct


def test_hashes_and_random_numbers_repeat():
    line = "import random; random.seed(0); print((hash('a'), random.random()))"
    expected = subprocess.check_output([sys.executable, "-c", line], env={"PYTHONHASHSEED": "0"}, text=True)
    text = "import random\ndef draw(): return hash('a'), random.random()"
    assert judge(reference([f"assert draw() == {expected}"]), text).correct


@pytest.mark.parametrize("enabled", [True, False])
def test_candidates_run_side_by_side_and_end_with_a_killed_parent(enabled):
    require(not enabled or shutil.which("bwrap"), "bubblewrap is not installed")
    script = f"""
from grpoflow.verifiers import Checker, Sandbox
Checker(Sandbox({enabled}, 60), 2).check([({ADD}, "import time; time.sleep(300)")] * 2)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            wait_for(lambda: len(psutil.Process(parent.pid).children(recursive=True)) == (12 if enabled else 4), 20)
            family = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda member=member: member.status() == psutil.STATUS_ZOMBIE, seconds=20)


def test_a_sandbox_that_is_missing_or_broken_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"apt install bubblewrap.*enabled: false"):
        Sandbox().require()
    Sandbox(enabled=False).require()
    with pytest.raises(UserError, match="did not start"):
        Sandbox(enabled=False, memory_mb=1).require()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no user namespaces' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match="did not start: no user namespaces"):
        Checker(Sandbox(), 1).check([(ADD, RIGHT)])


def test_bad_tests_are_named():
    flaws = Checker(Sandbox(), 1).flaws([ADD, reference(["assert add(1"]), reference(["assert True"])])
    assert flaws == [None, "the tests are not valid Python", "the tests use nothing that the solution defines"]
    for tests in ([], "assert f()", [None]):
        with pytest.raises(ValueError, match="list of Python statements"):
            reference(tests)


def test_a_prompt_reveals_a_definition_but_not_a_signature():
    texts = [RIGHT, "Use def add(a, b): return a + b", "Start with `def add(a, b):` and go on.", "def other(): return"]
    assert [reveals(ADD, text) for text in texts] == [True, True, False, False]


@pytest.mark.parametrize(
    "read",
    ["open('/dev/stdin').read()", "pathlib.Path('/dev/fd/0').read_text()", "os.read(os.open('/dev/stdin', 0), 9)"],
)
def test_a_program_may_open_its_streams_by_name(read):
    program = f"import os, pathlib\nwith open('/dev/stdout', 'w') as out:\n    print(2 * int({read}), file=out)"
    assert check_code(program, {"inputs": ["4\n"], "outputs": ["8\n"]})
