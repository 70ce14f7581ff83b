"""One episode's environment and tools, inside that episode's process. All that they return is checked here."""

import asyncio
import functools
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from grpoflow.config.environments import ENVIRONMENT, PYTHON_TOOL, is_channel_name, package_of
from grpoflow.environments.ecosystem import ADAPTERS
from grpoflow.environments.messages import Outcome, Problem, Setup, Start
from grpoflow.environments.tools import BadCall, Tool, as_text
from grpoflow.errors import UserError, suggest
from grpoflow.models.tool_calls import ToolCall
from grpoflow.system.usercode import call_with_keywords, load_named
from grpoflow.system.workspace import seed_global_generators

MAX_OBSERVATION_CHARACTERS, MAX_ATTRIBUTE_CHARACTERS, MAX_REWARD = 1_000_000, 10_000, 1e12
_NOT_TOOLS = ("reset", "get_reward", "close")


class Blueprint:
    """A task's environment and tools, loaded once before the episodes' processes are forked."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.tools = [self._tool(target) for target in setup.tools]
        self.make: Callable[..., Any] | None = None
        if setup.env and package_of(setup.env):
            prefix, _, name = setup.env.partition(":")
            adapter, module = ADAPTERS[prefix]
            import_module(module)
            self.make = functools.partial(adapter, name)
        elif setup.env:
            self.make = load_named(setup.env, setup.code)
            if inspect.isclass(self.make):
                self.methods_of(self.make)

    def methods_of(self, kind: type) -> list[str] | None:
        """The tools of a class that was written for TRL, or None for a class with our `step`."""
        if not callable(getattr(kind, "reset", None)):
            raise UserError(f"{kind.__name__} has no method reset")
        step, has_reward = getattr(kind, "step", None), hasattr(kind, "get_reward")
        if step and not has_reward and inspect.signature(step).return_annotation not in (str, "str"):
            return None
        if not (has_reward or self.setup.has_other_rewards):
            wanted = "a method step that returns (observation, reward, done), or get_reward, or task.reward"
            raise UserError(f"{kind.__name__} gives no reward; it needs {wanted}")
        names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
        return [name for name in names if not name.startswith("_") and name not in _NOT_TOOLS]

    def _tool(self, target: str) -> Tool:
        if target != PYTHON_TOOL:
            return Tool(target.rpartition(":")[2], load_named(target, self.setup.code))
        from grpoflow.environments.python_tool import python_tool
        from grpoflow.verifiers.sandbox import Sandbox

        return Tool(PYTHON_TOOL, python_tool(Sandbox(**self.setup.sandbox)))


class Instance:
    """Its public methods are the calls that a job can make."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._loop = blueprint, asyncio.Runner()
        self._tools = {tool.name: tool for tool in blueprint.tools}
        self._env: Any = None
        self._follows_trl = False

    def reset(self, problem: Problem) -> Start:
        """The global generators are seeded first, so that code which draws from them is the same for a whole group.

        Their seed is not the problem's own, or they would repeat the numbers of a generator that `reset` seeds with it.
        """
        seed_global_generators(problem.seed)
        opening = self._open(problem) if self._blueprint.make else None
        return Start(opening, [tool.schema for tool in self._tools.values()], bool(opening and not self._follows_trl))

    def step(self, action: str) -> Outcome:
        """Hand the environment a turn."""
        returned = self._awaited(self._env.step(action))
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise UserError(f"step returned {returned!r:.80}, not (observation, reward, done)")
        observation, reward, done = returned
        if not isinstance(done, bool | np.bool_):
            raise UserError(f"step returned {done!r:.60} as done, which must be True or False")
        text = _text("" if observation is None and done else observation, "step")
        return Outcome((text,) if text or not done else (), _rewards(reward, "step"), bool(done))

    def tools(self, calls: Sequence[ToolCall]) -> Outcome:
        """Make a turn's calls. As in TRL, an exception in a tool is the tool's answer, and the policy reads it."""
        results, errors = [], 0
        for call in calls:
            try:
                result = as_text(self._call(call))
            except UserError:  # such as a sandbox that does not start, which is no fault of the policy's
                raise
            except Exception as error:
                kind = "" if isinstance(error, BadCall) else f"{type(error).__name__}: "
                result, errors = f"Error: {kind}{error!s:.1000}", errors + 1
            results.append(_text(result, call.name))
        return Outcome(tuple(results), tool_errors=errors)

    def finish(self) -> Outcome:
        """What a class that was written for TRL has to say when the episode is over."""
        if not self._follows_trl:
            return Outcome()
        scores = hasattr(self._env, "get_reward")
        rewards = _rewards(self._awaited(self._env.get_reward()), "get_reward") if scores else {}
        return Outcome(rewards=rewards, attributes=_attributes(self._env))

    def close(self) -> None:
        """Close the environment, if it can be closed and has not been."""
        env, self._env = self._env, None
        if hasattr(env, "close"):
            self._awaited(env.close())

    def _open(self, problem: Problem) -> str:
        assert self._blueprint.make
        self._env = self._blueprint.make(**self._blueprint.setup.env_args)
        methods = self._blueprint.methods_of(type(self._env))
        self._follows_trl = methods is not None
        for name in methods or ():
            if name in self._tools:
                raise UserError(f"its method {name} has the name of one of task.tools")
            self._tools[name] = Tool(name, getattr(self._env, name))
        prompt = problem.messages if self._follows_trl else problem.prompt
        keywords = problem.columns | {"seed": problem.seed, "prompt": prompt}
        opening = self._awaited(call_with_keywords(self._env.reset, keywords))
        if self._follows_trl:
            opening = (problem.prompt or "") + _text("" if opening is None else opening, "reset")
        text = _text(opening, "reset")
        if not text.strip():
            raise UserError("reset returned no first message")
        return text

    def _call(self, call: ToolCall) -> Any:
        if call.fault:
            raise BadCall(call.fault)
        if call.name not in self._tools:
            raise BadCall(f"there is no tool {call.name!r:.60}; {suggest(call.name, self._tools)}")
        tool = self._tools[call.name]
        return self._awaited(call_with_keywords(tool.function, tool.keywords(call.arguments)))

    def _awaited(self, returned: Any) -> Any:
        return self._loop.run(returned) if inspect.iscoroutine(returned) else returned


def _text(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{source} returned {value!r:.60} where the policy must be shown text")
    if len(value) > MAX_OBSERVATION_CHARACTERS:
        raise UserError(f"{source} returned {len(value):,} characters, and the limit is {MAX_OBSERVATION_CHARACTERS:,}")
    return value.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates


def _rewards(given: Any, source: str) -> dict[str, float]:
    rewards = {}
    for name, value in given.items() if isinstance(given, Mapping) else [(ENVIRONMENT, given)]:
        channel, number = name.lower() if isinstance(name, str) else name, math.nan
        if not is_channel_name(channel) or channel in rewards:
            raise UserError(f"{source} named a reward {name!r:.70}; use distinct names of letters, digits and _")
        with suppress(TypeError, ValueError, OverflowError):
            number = math.nan if isinstance(value, str | bytes) else float(value)
        if not abs(number) <= MAX_REWARD:
            raise UserError(f"{source} returned the reward {value!r:.60}, not a number of size at most {MAX_REWARD:g}")
        rewards[channel] = number
    return rewards


def _attributes(env: object) -> dict[str, Any]:
    """The public attributes and properties that are small and that JSON can hold."""
    found = {}
    for name in (name for name in dir(env) if not name.startswith("_")):
        with suppress(Exception):  # a reward function that needs this one fails, and names it
            text = json.dumps(getattr(env, name), allow_nan=False, default=lambda value: value.tolist())
            if len(text) <= MAX_ATTRIBUTE_CHARACTERS:
                found[name] = json.loads(text)
    return found
