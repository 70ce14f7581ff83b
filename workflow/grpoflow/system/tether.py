"""Child processes that cannot outlive their parent, however it dies."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

# The shell leads a new process group and waits on a pipe that only the parent holds. When the pipe closes,
# or the command ends, it kills the group, which takes the command's own children too.
_WATCH = 'status=$1; shift; ("$@" </dev/null; echo $? >"$status"; kill -KILL 0) & read -r _; kill -KILL 0'


class Tethered:
    """A command and all that it starts."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        output: IO[bytes] | None = None,
        status: Path | None = None,
    ) -> None:
        """If the command ends by itself, its exit code is written to `status`."""
        self._shell = subprocess.Popen(
            ["sh", "-c", _WATCH, "grpoflow-tether", status or os.devnull, *command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    @property
    def running(self) -> bool:
        """Whether the command is still going."""
        return self._shell.poll() is None

    def wait(self) -> None:
        """Return once the command has ended."""
        self._shell.wait()

    def close(self) -> None:
        """End the command and its children, and wait until they have given back their memory."""
        try:
            family = psutil.Process(self._shell.pid).children(recursive=True) if self.running else []
        except psutil.NoSuchProcess:
            family = []
        self._shell.communicate()
        psutil.wait_procs(family, timeout=30)
