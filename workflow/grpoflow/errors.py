"""Errors that reach the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable

#: The exit codes for a run that has failed, which is Snakemake's too, and for a study or an input that is refused.
RUN_FAILED, REFUSED = 1, 2


class UserError(Exception):
    """Something that the user can put right. The message names the place and the cause."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """Name the valid choice nearest to `name`, or list the choices when none is near."""
    choices = sorted(valid)
    by_folded = {choice.casefold(): choice for choice in choices}
    if near := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[near[0]]!r}?"
    if not choices:
        return "there are none"
    return "choose from " + ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
