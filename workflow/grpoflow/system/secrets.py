"""Keeps keys out of the environment that child processes inherit."""

import functools
import os
import re

_KEY_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|CREDENTIAL|API_?KEY|(^|_)(KEY|TOKEN|AUTH|PASS|PAT)(_ID|_?\d+)?$", re.IGNORECASE
)


@functools.cache
def take_secret(variable: str) -> str | None:
    """Move a variable out of this process's environment. Later calls return the same value."""
    return os.environ.pop(variable, "").strip() or None


def looks_like_key(variable: str) -> bool:
    """Whether a variable's name is of the kind that keys have, such as `HF_TOKEN` or `AWS_SECRET_ACCESS_KEY`."""
    return bool(_KEY_NAME.search(variable))
