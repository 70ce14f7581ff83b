"""The job's side of the processes in which episodes run."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from grpoflow.config.tasks import EnvTaskConfig, SandboxedTaskConfig
from grpoflow.core.records import Example
from grpoflow.environments import messages, worker
from grpoflow.environments.instance import Blueprint, Instance
from grpoflow.environments.messages import Problem, Reply
from grpoflow.errors import UserError
from grpoflow.models.chats import chat_of
from grpoflow.rewards.functions import columns_of
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import derive_seed
from grpoflow.system.opened import replay_openings
from grpoflow.system.workspace import Workspace

#: An episode's process enforces the time limit itself. Code that signals cannot interrupt gets this much longer.
_GRACE_SECONDS = 10.0


def problem_of(setup: Setup, example: Example) -> Problem:
    """What an example's episodes start from."""
    if not setup.task.environment:
        return Problem(derive_seed("problem", example.id), None, [], {})
    reference = json.loads(example.reference)
    chat = chat_of(example, None) if reference["has_prompt"] else [{"role": "user", "content": ""}]
    return Problem(reference["seed"], chat[-1]["content"] or None, chat, columns_of(example))


class Session:
    """The line to one process. A call is asked for now and answered later, so that many can be under way."""

    def __init__(self, connection: Connection, label: str, timeout: float, workspace: Workspace) -> None:
        self.connection, self._label, self._timeout, self._workspace = connection, label, timeout, workspace
        self._call, self._deadline = "loading", time.monotonic() + timeout + _GRACE_SECONDS

    def ask(self, call: str, *arguments: object) -> "Session":
        """Start one of the methods of `Instance`."""
        self._call, self._deadline = call, time.monotonic() + self._timeout + _GRACE_SECONDS
        with suppress(ConnectionError):  # `answer` reports it
            self.connection.send((call, arguments))
        return self

    def is_ready(self) -> bool:
        """Whether `answer` would return or raise at once."""
        return self.connection.poll() or time.monotonic() > self._deadline

    def answer(self) -> Any:
        """Wait for the result. Any failure is an error that names the environment, the problem and the cause."""
        try:
            if not self.connection.poll(max(0.0, self._deadline - time.monotonic())):
                limit = f"resources.env_timeout ({self._timeout:g} s)"
                raise UserError(f"{self._label}: {self._call} took more than {limit}, and could not be interrupted")
            reply: Reply = self.connection.recv()
        except (EOFError, ConnectionError):
            raise UserError(f"{self._label}: its process ended during {self._call}") from None
        replay_openings(reply.opened, self._workspace)
        with self._workspace.entered():
            print(reply.printed, end="")
        if reply.failure:
            raise UserError(f"{self._label}: {reply.failure}")
        return reply.result

    def close(self) -> None:
        """Hang up, on which the process closes its environment and ends."""
        self.connection.close()


class _LocalSession(Session):
    """An episode in the job's own process, where a debugger can stop in it. It has no time limit."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self.connection = instance, Pipe()[0]

    def ask(self, call: str, *arguments: object) -> Session:
        self._result = getattr(self._instance, call)(*arguments)
        return self

    def is_ready(self) -> bool:
        return True

    def answer(self) -> Any:
        return self._result


class Host:
    """Starts the process that loads an arm's environment and tools. It gets none of the study's keys."""

    def __init__(self, study: Study, setup: Setup) -> None:
        task = self._task = setup.task
        self._name, self._timeout = task.environment or ", ".join(task.tools), setup.resources.env_timeout
        self._workspace = Workspace.current  # episodes are played outside it, among those of other runs
        first = messages.Setup(
            task.environment,
            task.env_args if isinstance(task, EnvTaskConfig) else {},
            task.tools,
            study.code,
            task.sandbox.model_dump() if isinstance(task, SandboxedTaskConfig) else {},
            self._timeout,
            bool(task.reward or setup.added_channels),
        )
        self._local = Blueprint(first) if study.is_debugged else None
        if self._local:
            return
        self._control, theirs = socket.socketpair()
        variables = {name: value for name, value in os.environ.items() if name not in study.secrets}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())],
                env=variables | {"PYTHONHASHSEED": "0"},  # so that a set has one order in every attempt at a run
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            with Connection(os.dup(self._control.fileno())) as line:
                line.send(first)
                Session(line, self._name, max(self._timeout, worker.LOADING_SECONDS), self._workspace).answer()
        except BaseException:
            self.close()
            raise

    def open(self, example: Example, problem: Problem) -> Session:
        """A new process for one episode, which has been asked to `reset`."""
        if self._local:
            return _LocalSession(Instance(self._local)).ask("reset", problem)
        ours, theirs = Pipe()
        with theirs, suppress(ConnectionError):  # the session reports it
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        where = f"row {example.id} ({example.prompt[:60]!r})" if self._task.data else f"seed {problem.seed}"
        return Session(ours, f"{self._name}, on {where}", self._timeout, self._workspace).ask("reset", problem)

    def close(self) -> None:
        """End the process and any episodes, which get a few seconds to close their environments."""
        if self._local:
            return
        self._control.close()
        try:
            self._process.wait(worker.CLOSING_SECONDS + 1)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
