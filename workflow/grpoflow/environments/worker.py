"""The process that loads a task's environment and tools, and forks once for each episode.

A process for each episode keeps global state apart, such as the generator that TextArena seeds, lets a slow episode
run beside the others, and can be killed. This one ends, and takes its children along, when the job's socket closes.
"""

import functools
import io
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from grpoflow.environments.instance import Blueprint, Instance
from grpoflow.environments.messages import Reply, Setup
from grpoflow.errors import UserError
from grpoflow.system.opened import Opening, record_openings
from grpoflow.system.timeout import TimedOut, time_limit
from grpoflow.system.usercode import describe_failure, user_traceback

#: How long the episodes get to close their environments when the job ends.
CLOSING_SECONDS = 10
#: Importing a package may take longer than any one call.
LOADING_SECONDS = 300.0


class _Dismissed(BaseException):
    """The job has no more use for this episode."""


def main() -> None:
    """The first argument is the descriptor of the job's socket."""
    control, opened = socket.socket(fileno=int(sys.argv[1])), record_openings()
    control.set_inheritable(False)
    try:
        with Connection(os.dup(control.fileno())) as job:
            setup, loaded = job.recv(), list[Blueprint]()
            limit = max(setup.timeout, LOADING_SECONDS)
            job.send(_attempt("loading", lambda: loaded.append(Blueprint(setup)), setup, limit, opened))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then clears up finished children
        while loaded and (descriptors := socket.recv_fds(control, 1, 1)[1]):
            os.set_inheritable(descriptors[0], False)
            if not os.fork():
                control.close()
                _play(loaded[0], Connection(descriptors[0]), opened)
            os.close(descriptors[0])
    except (EOFError, ConnectionError):  # the job was killed
        pass
    _end_group()


def _play(blueprint: Blueprint, job: Connection, opened: list[Opening]) -> NoReturn:
    """Answer one episode's calls. However that ends, the environment is closed."""

    def dismiss(*_: object) -> None:
        raise _Dismissed

    instance, setup = Instance(blueprint), blueprint.setup
    try:
        with suppress(_Dismissed, EOFError, ConnectionError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, dismiss)
            try:
                _answer(instance, job, setup, opened)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _attempt("close", instance.close, setup, setup.timeout, opened)
        sys.stdout.flush()
    finally:
        os._exit(0)


def _answer(instance: Instance, job: Connection, setup: Setup, opened: list[Opening]) -> None:
    while True:
        name, arguments = job.recv()
        reply = _attempt(name, functools.partial(getattr(instance, name), *arguments), setup, setup.timeout, opened)
        if reply.failure or name == "close":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it would interrupt the closing
            job.send(reply)
            return
        job.send(reply)


def _attempt(name: str, work: Callable[[], Any], setup: Setup, seconds: float, opened: list[Opening]) -> Reply:
    """Do one call within its time limit, and put any failure into words."""
    result, failure, printed = None, None, io.StringIO()
    call = {"tools": "a tool call", "finish": "get_reward"}.get(name, name)
    try:
        with redirect_stdout(printed), time_limit(seconds):
            result = work()
    except TimedOut as error:
        failure = f"{call} took more than resources.env_timeout ({seconds:g} s)\n{user_traceback(error, False)}"
    except UserError as error:
        failure = str(error)
    except (Exception, SystemExit) as error:
        failure = f"{call} raised {describe_failure(error, setup.env or '')}\n{user_traceback(error)}"
    events = list(dict.fromkeys(opened))
    opened.clear()
    return Reply(result, failure, events, printed.getvalue())


def _end_group() -> None:
    """Ask the episodes to close, wait a while for them, and kill whatever is left."""

    def kill(*_: object) -> None:
        os.killpg(0, signal.SIGKILL)

    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, kill)
    signal.alarm(CLOSING_SECONDS)
    os.killpg(0, signal.SIGTERM)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    kill()


if __name__ == "__main__":
    main()
