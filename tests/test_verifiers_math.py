"""Final answers, and the workers that compare them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from grpoflow.errors import UserError
from grpoflow.verifiers import Checker, Sandbox, math_pool, reveals
from grpoflow.verifiers.mathematics import reference
from harness import wait_for


@pytest.fixture(scope="module")
def checker():
    with closing(Checker(Sandbox(timeout=2), workers=1)) as running:
        yield running


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("Half of 2,400 is <<2400/2=1200>>1200.\n#### 1,200", "1,200"),
        (r"First $\boxed{1}$ fails, so it is $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
        (r"There are $\boxed 2$ roots.", "2"),
        (r"We get \fbox{\{1, 2\}}.", r"\{1, 2\}"),
        (r"\text{Monday}", r"\text{Monday}"),
        (r"[0, \infty)", r"[0, \infty)"),
    ],
)
def test_each_published_form_is_read_and_passes_as_a_completion(checker, gold, answer):
    assert reference(gold) == {"verifier": "math", "answer": answer}
    texts = (gold, answer, f"<answer>{answer}</answer>", f"So:\n#### {answer}", rf"It is $\boxed{{{answer}}}$.")
    assert [found.reason for found in checker.check([(reference(gold), text) for text in texts])] == ["pass"] * 5


@pytest.mark.parametrize(
    ("gold", "text", "reason"),
    [
        (r"\frac{1}{2}", r"\boxed{0.5}", "pass"),
        (r"\frac{1}{2}", "<answer>2/4</answer>", "pass"),
        (r"2\sqrt{2}", r"<answer>$\sqrt{8}$</answer>", "pass"),
        ("(x+1)^2", r"\boxed{x^2+2x+1}", "pass"),
        ("a+b+c", r"\boxed{a + b + c}", "pass"),
        ("a + b + c", r"\boxed{a + b + d}", "wrong"),
        ("30", r"\boxed{30^\circ.}", "pass"),
        ("(1,2)", r"\boxed{(2,1)}", "wrong"),
        ("1, 2", r"The roots are $\boxed{2}$ and $\boxed{1}$.", "pass"),
        ("18", "She sells 9 eggs at 2 each, and makes 18 dollars.", "pass"),
        ("18", "<answer>$18.00</answer>", "pass"),
        ("18", "<answer>18 eggs</answer>", "pass"),
        ("18", "<answer>not 18</answer>", "wrong"),
        ("18", r"\boxed{17} was a slip. <answer>18</answer>", "pass"),
        ("18", "<answer>18</answer> or rather\n#### 17", "wrong"),
        ("18", "\\boxed{18}\n#### Checking step 2\nAll is well.", "pass"),
        ("18", r"\boxed{17, 18}", "wrong"),
        ("18", r"$\boxed{16}$, $\boxed{17}$ or $\boxed{18}$", "wrong"),
        ("18", "<answer>17 or 18</answer>", "wrong"),
        ("18", "<answer>18 or 17</answer>", "wrong"),
        ("18", "The answer is 17 or 18.", "wrong"),
        ("18", "The answer is 18 or 17.", "wrong"),
        ("18", "It could be 15, 16, 17, 18", "wrong"),
        ("18", "15 16 17 18", "wrong"),
        ("18", r"\boxed{18", "no_answer"),
        ("18", "I cannot tell.", "no_answer"),
        ("18", "", "no_answer"),
    ],
)
def test_the_final_answer_decides(checker, gold, text, reason):
    [found] = checker.check([(reference(gold), text)])
    assert (found.reason, found.correct, found.share) == (reason, reason == "pass", reason == "pass")


def test_only_an_expression_in_answer_tags_is_formatted(checker):
    texts = ["<answer>7</answer>", r"<answer>\pi</answer>", "<answer>your number</answer>", "<answer>...</answer>", "3"]
    found = checker.check([(reference("3"), text) for text in texts])
    assert [each.formatted for each in found] == [True, True, False, False, False]


def test_a_hanging_answer_times_out_in_any_thread_and_harms_no_other(checker):
    items = [(reference("1/2"), text) for text in (r"\boxed{9^{9^{9^{9}}}}", r"\boxed{0.5}")]
    with ThreadPoolExecutor(1) as thread:
        assert [found.reason for found in thread.submit(checker.check, items).result()] == ["timeout", "pass"]


def test_flaws_name_golds_that_nothing_could_match(checker):
    flaws = checker.flaws([reference(gold) for gold in ("3", r"so \boxed{}", r"\frac12", "$")])
    assert flaws == [None, "the gold answer is empty", None, "the gold answer does not verify against itself"]


def test_a_worker_that_cannot_start_is_an_error_and_plain_numbers_need_none(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import no_such_module")
    monkeypatch.setattr(math_pool, "WORKER", tmp_path / "broken.py")
    checker = Checker(Sandbox(), workers=1)
    assert checker.flaws([reference("1,200"), reference("-0.5")]) == [None, None]
    with pytest.raises(UserError, match=r"did not start.*no_such_module"):
        checker.check([(reference("1/2"), "0.5")])


def test_no_text_reaches_eval():
    script = """
import sys, sympy
from grpoflow.verifiers.math_worker import compare, forbid_eval
forbid_eval()
assert compare("1/2", "It is 1/2.", False) == "pass"
sys.addaudithook(lambda event, args: event == "exec" and 4321 in args[0].co_consts and print("evaluated"))
assert compare("4323", "The answer is 4321+2", False) == "pass"
try:
    sympy.sympify("print(4321)")
except sympy.SympifyError:
    print("refused")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "refused\n"


def test_importing_is_light_and_workers_end_with_a_killed_parent():
    script = """
import sys
from grpoflow.verifiers import Checker, Sandbox, mathematics
checker = Checker(Sandbox(), 1)
checker.check([(mathematics.reference("1/2"), "0.5")])
print(sorted({"torch", "sympy", "jsonschema", "langdetect"} & set(sys.modules)), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True) as parent:
        assert parent.stdout.readline() == "[]\n"
        [worker] = psutil.Process(parent.pid).children()
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE, seconds=20)


@pytest.mark.parametrize(
    ("gold", "text", "given_away"),
    [
        ("1200", "Always reply 1,200.", True),
        ("12", "Reply with 120, 1.12 or 12.5", False),
        ("2", "1. Read it.\n2. Solve it.", False),
        (r"\frac{1}{2}", r"Say \frac{1}{2}.", True),
    ],
)
def test_a_prompt_reveals_the_number_only_by_itself(gold, text, given_away):
    assert reveals(reference(gold), text) == given_away
