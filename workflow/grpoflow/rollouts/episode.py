"""One rollout from its start to its end, as a generator that yields whatever it must wait for."""

import functools
import json
import logging
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from grpoflow.core.episodes import DONE, OUT_OF_CONTEXT, OUT_OF_TURNS, Episode, Turn
from grpoflow.core.records import Completion, Example, Request, Sample, Trajectory
from grpoflow.environments.host import Host, Session, problem_of
from grpoflow.environments.messages import Outcome, Start
from grpoflow.errors import UserError
from grpoflow.models.dialogue import Dialogue
from grpoflow.models.renderer import Renderer
from grpoflow.rewards.functions import demonstration
from grpoflow.study.setups import Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Move:
    """The policy's next turn, to be sampled. Turns count from 0."""

    request: Request
    max_tokens: int
    turn: int


Rollout = tuple[Completion, Trajectory]
#: It is sent a `Sample` for each `Move`, and the answer for each `Session`.
Play = Generator[Move | Session, Any, Rollout]


class Rules(Protocol):
    """How a task's rollouts go."""

    def play(self, example: Example, seed_of: Callable[..., int]) -> Play:
        """One rollout. `seed_of` gives its seed, or with a number that of a turn."""


class OneTurn:
    """A completion is an episode of one turn, which no environment answers."""

    def __init__(self, renderer: Renderer, max_tokens: int) -> None:
        self._renderer, self._max_tokens = renderer, max_tokens
        self._prompt = functools.lru_cache(1)(lambda example: renderer.render([example])[0])

    def play(self, example: Example, seed_of: Callable[..., int]) -> Play:
        ids = self._prompt(example)
        sample: Sample = yield Move(Request(ids, seed_of()), self._max_tokens, 0)
        return self._renderer.completion(sample, example.begun), Trajectory.of_turn(ids, sample)


class Demonstrations:
    """For SFT, the row's own answer stands for the turn. It is cut at the token limit as a sample would be."""

    def __init__(self, renderer: Renderer, max_tokens: int) -> None:
        self._renderer, self._max_tokens = renderer, max_tokens
        self._has_warned = False

    def play(self, example: Example, seed_of: Callable[..., int]) -> Play:
        yield from ()
        [prompt], whole = (
            self._renderer.render([example]),
            self._renderer.reply_ids(demonstration(example), example.begun),
        )
        ids, truncated = whole[: self._max_tokens], len(whole) > self._max_tokens
        if truncated and not self._has_warned:
            self._has_warned = True
            cut = f"its answer of {len(whole)} tokens is cut at train.max_tokens; steps.truncated counts such rows"
            log.warning("row %s: %s", example.id, cut)
        mask = (False,) * len(prompt) + (True,) * len(ids)
        return Completion(demonstration(example), truncated, ids), Trajectory(prompt + ids, mask, None, 0, truncated)


class Referee:
    """Plays episodes against the environment and the tools in `host`, within the task's limits."""

    def __init__(self, setup: Setup, renderer: Renderer, host: Host) -> None:
        self._setup, self._renderer, self._host = setup, renderer, host
        self._limit = min(setup.task.max_episode_tokens, renderer.context or setup.task.max_episode_tokens)
        self._dialogue = functools.cache(lambda schemas: Dialogue(renderer, json.loads(schemas), setup.task.thinking))

    def play(self, example: Example, seed_of: Callable[..., int]) -> Play:
        with closing(self._host.open(example, problem_of(self._setup, example))) as session:
            return (yield from self._turns(example, session, seed_of))

    def _turns(self, example: Example, session: Session, seed_of: Callable[[int], int]) -> Play:
        start: Start = yield session
        dialogue, opening = self._dialogue(json.dumps(start.schemas)), start.opening or example.prompt
        ids, turns, past = dialogue.opening_ids(example.with_opening(opening)), list[Turn](), None
        if len(ids) >= self._limit:
            limit = f"task.max_episode_tokens and the model's context allow {self._limit}"
            raise UserError(f"the prompt {opening[:60]!r} has {len(ids)} tokens with any tools, and {limit}")
        mask, logprobs = (False,) * len(ids), tuple[float, ...]()
        while True:
            room = min(self._setup.turn_tokens, self._limit - len(ids))
            sample: Sample = yield Move(Request(ids, seed_of(len(turns)), past), room, len(turns))
            ids, mask = (*ids, *sample.token_ids), mask + (True,) * len(sample.token_ids)
            logprobs, past = (*logprobs, *sample.logprobs), sample.past
            said = self._renderer.completion(sample, "" if turns else example.begun)
            outcome = Outcome(done=True)
            if calls := dialogue.calls(said.answer):
                outcome = yield session.ask("tools", calls)
            elif start.has_step:
                outcome = yield session.ask("step", said.answer)
            answer = (outcome.observations, bool(calls), outcome.tool_errors, outcome.rewards)
            turns.append(Turn(said.text, said.answer, len(sample.token_ids), said.truncated, *answer))
            if outcome.done or len(turns) == self._setup.task.max_turns:
                lacked_room = said.truncated and room < self._setup.turn_tokens and not start.has_step
                end = OUT_OF_TURNS if not outcome.done else OUT_OF_CONTEXT if lacked_room else DONE
                break
            between = dialogue.observation_ids(outcome.observations, bool(calls), said.truncated)
            if len(ids) + len(between) >= self._limit:
                end = OUT_OF_CONTEXT
                break
            ids, mask = (*ids, *between), mask + (False,) * len(between)
        last: Outcome = yield session.ask("finish")
        yield session.ask("close")
        turns[-1] = replace(turns[-1], rewards=turns[-1].rewards | last.rewards)
        completion = self._completion(Episode(opening, tuple(turns), end, ids, mask, last.attributes))
        return completion, Trajectory(ids, mask, logprobs, sample.version, completion.truncated)

    def _completion(self, episode: Episode) -> Completion:
        """An environment scores whatever was played. Any other task checks the last turn, which must be whole."""
        own = tuple(token for token, written in zip(episode.token_ids, episode.loss_mask, strict=True) if written)
        if self._setup.task.environment:
            return Completion(episode.transcript, episode.end == OUT_OF_CONTEXT, own, episode)
        last = episode.turns[-1]
        return Completion(last.text, last.truncated or episode.end != DONE, own, episode)
