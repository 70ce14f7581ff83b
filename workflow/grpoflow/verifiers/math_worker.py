"""A script that compares answers by math-verify, one JSON line at a time, until its input closes."""

import ast
import json
import logging
import os
import re
import resource
import signal
import sys
from functools import lru_cache
from typing import Any, NoReturn

MEMORY_BYTES = 2 << 30
MAX_PLACES = 400


def arithmetic(text: str, *_: Any, **__: Any) -> Any:
    """Stands in for SymPy's `parse_expr`, which hands its text to `eval`. Knows numbers, names and operators."""
    import sympy  # type: ignore[import-untyped]

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return sympy.Number(number)
            case ast.Name(id=name):
                return sympy.Symbol(name)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return build(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return build(node.left) + build(node.right) * (-1 if isinstance(node.op, ast.Sub) else 1)
            case ast.BinOp(op=ast.Mult() | ast.Div()):
                return build(node.left) * build(node.right) ** (-1 if isinstance(node.op, ast.Div) else 1)
            case ast.BinOp(op=ast.Pow()):
                return sympy.Pow(build(node.left), build(node.right), evaluate=False)
        raise SyntaxError("not arithmetic")

    return build(ast.parse(text.strip(), mode="eval").body)


def forbid_eval() -> None:
    """Close SymPy's way from text to `eval`. Its `sympify` takes that way with any string that it is given."""
    from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise SyntaxError("text is never evaluated")

    sympy_parser.eval_expr = refuse
    sympy_parser.parse_expr = sys.modules["sympy.parsing"].parse_expr = arithmetic  # type: ignore[attr-defined]


def tighten() -> None:
    """Replace the steps of math-verify's comparison that accept wrong answers.

    It looks each step up by name as it descends into tuples, sets and intervals, so ours apply at every depth.
    """
    import sympy
    from math_verify import grader  # type: ignore[import-untyped]

    same_expression, same_solutions = grader.sympy_expr_eq, grader.sympy_solve_and_compare
    same_simplified = grader.sympy_symbolic_eq

    def expressions(gold: Any, answer: Any, *args: Any, **keywords: Any) -> bool:
        if grader.is_equation(gold) != grader.is_equation(answer):
            equation = gold if grader.is_equation(gold) else answer
            if not _states_a_value(equation):
                return False
            value = grader.take_last_relation(equation).rhs
            gold, answer = (value, answer) if equation is gold else (gold, value)
        is_pair = isinstance(gold, sympy.Tuple) or (isinstance(gold, sympy.Interval) and gold.is_open)
        if is_pair and isinstance(answer, sympy.FiniteSet):  # a list without brackets counts in its written order
            gold = gold if isinstance(gold, sympy.Tuple) else sympy.Tuple(gold.start, gold.end)
            answer = sympy.Tuple(*getattr(answer, "_unsorted_args", answer.args))
        items = list(getattr(gold, "_unsorted_args", ())) if isinstance(gold, sympy.FiniteSet) else []
        if len(set(items)) < len(items):  # as a set, the list "2, 2, 3" would equal "2, 3, 3"
            lists = (items, getattr(answer, "_unsorted_args", [answer]))
            gold, answer = (sympy.Tuple(*sorted(each, key=grader.sort_key)) for each in lists)
        return bool(same_expression(gold, answer, *args, **keywords))

    def solutions(gold: Any, answer: Any, *args: Any) -> bool:
        if isinstance(gold, sympy.Eq) and not sympy.solve(gold, gold.free_symbols):
            # Two equations without a real solution are not thereby the same.
            ratio = sympy.simplify((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs))
            return isinstance(answer, sympy.Eq) and bool(gold.free_symbols and ratio.is_number and ratio.is_nonzero)
        return bool(same_solutions(gold, answer, *args))

    def simplified(gold: Any, answer: Any) -> bool:
        """Simplifying is slow, and two numbers have been compared by value already."""
        return not all(getattr(side, "is_number", False) for side in (gold, answer)) and same_simplified(gold, answer)

    grader.sympy_expr_eq, grader.sympy_solve_and_compare = expressions, solutions
    grader.sympy_numeric_eq, grader.sympy_symbolic_eq = _same_number, simplified


def _states_a_value(equation: Any) -> bool:
    """Whether an equation gives a value, as `x = 3` and `1 + 2 = 3` do, and `x^2 + 7x = 0` does not."""
    import sympy

    links = getattr(equation, "_unsorted_args", [equation])
    sides, value = [link.lhs for link in links], links[-1].rhs

    def is_name(side: Any) -> bool:
        if isinstance(side, sympy.Tuple) or (isinstance(side, sympy.Mul | sympy.Add) and value != 0):
            return all(is_name(part) or part == sympy.E for part in side.args)  # (x, y), m + n, AB or a word
        return isinstance(side, sympy.Symbol | sympy.core.function.AppliedUndef)

    named = all(map(is_name, sides)) if value == 0 else is_name(sides[0])
    return named or _same_number(sides[-1], value)


def _same_number(gold: Any, answer: Any, *_: Any) -> bool:
    """Exact equality, but for a long decimal that rounds the other number, and a percent sign that one side omits."""
    import sympy
    from math_verify.grader import get_pct_val  # type: ignore[import-untyped]

    if any(isinstance(side, sympy.MatrixBase | sympy.MatrixExpr) for side in (gold, answer)):
        gold, answer = gold.doit(), answer.doit()
        if not all(isinstance(side, sympy.MatrixBase) for side in (gold, answer)) or gold.shape != answer.shape:
            return False
        return all(map(_same_number, gold, answer))
    if not all(isinstance(side, sympy.Expr) for side in (gold, answer)):
        return False
    for one, other in ((gold, answer), (answer, gold)):
        percent = get_pct_val(one)
        if percent is not None and get_pct_val(other) is None and abs(percent) >= 1 and _same_number(percent, other):
            return True
    a, b = (
        side.xreplace({number: sympy.Rational(str(number)) for number in side.atoms(sympy.Float)}).doit()
        for side in (gold, answer)
    )
    if a.has(sympy.nan, sympy.zoo) or b.has(sympy.nan, sympy.zoo):
        return False
    difference = a - b
    if a == b or difference == 0:
        return True
    if not (difference.is_number and difference.is_finite is not False):
        return False
    # A part that keeps no significant digit at this precision cannot be told from zero.
    parts = [] if difference.is_Rational else difference.evalf(20, maxn=500).as_real_imag()
    if parts and all(part == 0 or (part.is_Float and not part.is_comparable) for part in parts):
        return True
    return (gold.has(sympy.Float) and _rounds(a, b)) or (answer.has(sympy.Float) and _rounds(b, a))


def _rounds(decimal: Any, exact: Any) -> bool:
    """Whether a decimal is a number rounded to six or more places, of which four or more are significant."""
    import sympy

    if not (decimal.is_Rational and exact.is_real and 10**MAX_PLACES % decimal.q == 0):
        return False
    places = max(sympy.multiplicity(prime, decimal.q) for prime in (2, 5))
    digits, error = abs(decimal) * 10**places, abs((decimal - exact).evalf(30))
    if places > 5 and digits >= 10**15:  # all the digits of a binary float, such as 0.30000000000000004
        return bool(error <= abs(decimal) / 10**14)
    # The parser drops a sixth place that is zero.
    return bool(places >= 5 and digits >= 1000 and error <= sympy.Rational(1, 2 * 10 ** max(places, 6)))


@lru_cache(maxsize=256)
def read(text: str, marked: bool) -> list[Any]:
    """An answer as an expression, if it parses, and as text. If it is not `marked`, math-verify looks for one."""
    from latex2sympy2_extended import latex2sympy2 as latex  # type: ignore[import-untyped]
    from math_verify import parse
    from math_verify.grader import should_treat_as_complex

    if not marked:
        return list(parse(text, parsing_timeout=0))
    # The library's own search for units would take the "ab" of "4ab" for one, and it would read R as r.
    source = latex.normalize_latex(text, latex.NormalizationConfig(malformed_operators=True, nits=True, boxed="all"))
    if not re.search(r"\\int|\}\{d[a-z]\}", source):  # outside calculus, the "dc" of "3dc" is no differential
        source = re.sub(
            r"((?:\\text|\\begin|\\end|_)\{[^{}]*\}|\\[A-Za-z]+)|d(?= ?[A-Za-z])",
            lambda found: found[1] or "{d}",
            source,
        )
    settings = {"normalization_config": None, "conversion_config": latex.ConversionConfig(lowercase_symbols=False)}
    try:
        return [latex.latex2sympy(source, is_real=not should_treat_as_complex(source), **settings), source]
    except Exception:  # the parser raises plain exceptions
        return ["".join(source.split())] if source else []


def compare(gold: str, text: str, marked: bool) -> str:
    """The reason of the verdict."""
    from math_verify import verify

    if not (answer := read(text, marked)):
        return "no_answer"
    return "pass" if verify(read(gold, True), answer, allow_set_relation_comp=True, timeout_seconds=0) else "wrong"


def parses(text: str) -> str:
    """Whether an answer can be compared by its value, and not only by its spelling."""
    return "yes" if len(read(text, True)) > 1 else "no"


def main() -> None:
    """Serve. The timer counts CPU time, and its signal ends the process wherever it is stuck."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    forbid_eval()
    tighten()
    # math-verify hides its own failures, so a broken installation would call every answer wrong.
    if compare(r"\frac{\sqrt{4}}{4}", "It is 1/2.", False) != "pass":
        sys.exit("math-verify fails on a known answer; reinstall it")
    if compare("0.0000004", "0.0000001", True) != "wrong":
        sys.exit("this version of math-verify ignores the stricter comparison; install the pinned one")
    print("ready", file=replies)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        name, *arguments = json.loads(line)
        reason = compare(*arguments) if name == "compare" else parses(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reason, file=replies)


if __name__ == "__main__":
    main()
