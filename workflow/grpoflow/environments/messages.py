"""What a job and the processes of its episodes send each other."""

from dataclasses import dataclass, field
from typing import Any

from grpoflow.system.opened import Opening


@dataclass(frozen=True)
class Setup:
    """What all of a task's episodes have in common."""

    env: str | None
    env_args: dict[str, Any]
    tools: list[str]
    #: The source of the user's files, as the study read them.
    code: dict[str, str]
    #: The settings of the Python tool's sandbox.
    sandbox: dict[str, Any]
    timeout: float
    #: Whether the task has rewards beside the environment's.
    has_other_rewards: bool


@dataclass(frozen=True)
class Problem:
    """What an episode starts from."""

    seed: int
    #: The row's last user message, or None if there is none.
    prompt: str | None
    #: The row's whole chat.
    messages: list[dict[str, str]]
    columns: dict[str, Any]


@dataclass(frozen=True)
class Start:
    """The answer to `reset`. An episode without an environment has no opening of its own."""

    opening: str | None
    #: The JSON schema of each tool, in the form that chat templates take.
    schemas: list[dict[str, Any]]
    #: Whether a turn without a tool call goes to `step`. Otherwise it ends the episode.
    has_step: bool


@dataclass(frozen=True)
class Outcome:
    """The answer to a turn, or to the end of the episode."""

    observations: tuple[str, ...] = ()
    rewards: dict[str, float] = field(default_factory=dict)
    done: bool = False
    tool_errors: int = 0
    attributes: dict[str, Any] | None = None


@dataclass(frozen=True)
class Reply:
    """A call's result, or the message of its failure, and what the user's code opened and printed meanwhile."""

    result: Start | Outcome | None
    failure: str | None
    opened: list[Opening]
    printed: str = ""
