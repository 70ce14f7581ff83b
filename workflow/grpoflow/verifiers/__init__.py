"""Checks of a model's text against a known answer, tests or constraints."""

from grpoflow.verifiers.api import (
    check_choice,
    check_code,
    check_countdown,
    check_instructions,
    check_json,
    check_math,
    check_qa,
)
from grpoflow.verifiers.checker import Checker, reveals
from grpoflow.verifiers.interface import Reference, Verdict
from grpoflow.verifiers.sandbox import Sandbox

__all__ = [
    "Checker",
    "Reference",
    "Sandbox",
    "Verdict",
    "check_choice",
    "check_code",
    "check_countdown",
    "check_instructions",
    "check_json",
    "check_math",
    "check_qa",
    "reveals",
]
