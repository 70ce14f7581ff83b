"""Plays the rollouts of one run or of several, for training and evaluation alike.

Each rollout advances as soon as its environment has answered, and the turns that are ready are sampled as one batch.
"""

import functools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any, cast

from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Completion, Example, Group, RolloutGroup, Sampling, WeightsVersion
from grpoflow.engines.orders import Batcher, Order, once_each, one_by_one
from grpoflow.environments.host import Host, Session
from grpoflow.models.renderer import Renderer
from grpoflow.rollouts.episode import Move, OneTurn, Play, Referee, Rollout, Rules
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import derive_seed

log = logging.getLogger(__name__)

#: Episodes that are ready wait this long for another answer, since one larger batch is cheaper than two.
PATIENCE_SECONDS = 0.1


@dataclass(eq=False)
class Sampler:
    """How one run makes groups of `size` rollouts. Rules that sample nothing need no engine."""

    rules: Rules
    size: int
    sampling: Sampling = Sampling(0, 1.0, frozenset())  # noqa: RUF009 (it is frozen)
    engine: Engine | None = None
    batcher: Batcher = one_by_one
    #: The most rollouts that are under way at a time, since each episode has a process. None: all.
    at_once: int | None = None
    #: A name for the weights of version 0, with which other runs may begin too.
    start: str | None = None
    has_warned: bool = False

    @classmethod
    def of(
        cls, study: Study, setup: Setup, renderer: Renderer, size: int, filters: Any, at_once: int, stack: ExitStack
    ) -> "Sampler":
        """For a task, without its engine. `filters` has the `temperature`, `top_p` and `top_k` to sample with."""
        given = (filters.temperature, renderer.stop_ids, filters.top_p, filters.top_k)
        sampling = Sampling(setup.turn_tokens, *given, continues=setup.task.has_turns)
        if not setup.task.has_turns:
            return cls(OneTurn(renderer, setup.max_tokens), size, sampling)
        host = stack.enter_context(closing(Host(study, setup)))
        return cls(Referee(setup, renderer, host), size, sampling, at_once=at_once)


@dataclass(frozen=True, eq=False)
class Draw:
    """A group for each example. A rollout's seeds come from `occasion`, its prompt's id and its index alone."""

    sampler: Sampler
    examples: Sequence[Example]
    weights: WeightsVersion
    occasion: tuple[object, ...]
    #: Told of each completion as it ends.
    finished: Callable[[Example, Completion], None] = lambda *_: None


@dataclass(frozen=True)
class Drawn:
    """What came of a `Draw`. A failure is that of its own run alone."""

    outcome: list[RolloutGroup] | Exception
    #: Its share, by tokens, of the time that all the draws took together.
    seconds: float = 0.0

    def groups(self) -> list[RolloutGroup]:
        """The groups. The failure is raised here, where the run that it belongs to is at work."""
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def draw(draws: Sequence[Draw]) -> list[Drawn]:
    """Play every draw's rollouts to their ends."""
    began, games = time.perf_counter(), [_Game(each) for each in draws]
    try:
        while open_games := [game for game in games if game.waiting or game.live]:
            for game in open_games:
                game.begin_more()
            _take_answers(open_games)
            _take_turns(open_games)
    finally:
        for game in games:
            game.abandon()
    for game in games:
        game.rest()
    return with_shares([game.error or game.groups() for game in games], time.perf_counter() - began)


def with_shares(outcomes: Sequence[list[RolloutGroup] | Exception], seconds: float) -> list[Drawn]:
    """Divide some time among draws by the tokens that they gave."""
    groups = ([] if isinstance(each, Exception) else each for each in outcomes)
    tokens = [sum(row.policy_tokens for group in own for row in group.trajectories) for own in groups]
    return [Drawn(each, seconds * own / (sum(tokens) or 1)) for each, own in zip(outcomes, tokens, strict=True)]


@dataclass(eq=False)
class _Live:
    """A rollout under way, and what it waits for."""

    index: int
    play: Play
    wanted: Move | Session | None = None
    #: Whether the others have stopped waiting for its present call.
    is_late: bool = False


@dataclass(eq=False)
class _Game:
    """How far one draw has come."""

    draw: Draw
    live: list[_Live] = field(default_factory=list)
    done: dict[int, Rollout] = field(default_factory=dict)
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.waiting = deque(range(len(self.draw.examples) * self.draw.sampler.size))

    def begin_more(self) -> None:
        """New rollouts begin together, once there is room for a good batch of them."""
        sampler, most = self.draw.sampler, self.draw.sampler.at_once or len(self.waiting) + len(self.live)
        for _ in range(most - len(self.live) if 2 * len(self.live) <= most else 0):
            if self.waiting:
                index = self.waiting.popleft()
                example = self.draw.examples[index // sampler.size]
                seed_of = functools.partial(derive_seed, *self.draw.occasion, example.id, index % sampler.size)
                self.live.append(_Live(index, sampler.rules.play(example, seed_of)))
                self.resume(self.live[-1], lambda: None)

    def resume(self, rollout: _Live, answer: Callable[[], Any]) -> None:
        """Hand a rollout what it has waited for."""
        if self.error:
            return
        try:
            try:
                rollout.wanted, rollout.is_late = rollout.play.send(answer()), False
            except StopIteration as end:
                self.live.remove(rollout)
                self.done[rollout.index] = end.value
                self.draw.finished(self.draw.examples[rollout.index // self.draw.sampler.size], end.value[0])
        except Exception as error:
            self.abandon(error)

    def abandon(self, error: Exception | None = None) -> None:
        """End the rollouts that are under way, and so their environments."""
        for rollout in self.live:
            rollout.play.close()
        self.live, self.waiting, self.error = [], deque(), self.error or error

    def rest(self) -> None:
        """Let the engine free what it has held between turns."""
        sampler = self.draw.sampler
        try:
            if sampler.engine and sampler.sampling.continues and not self.error:
                sampler.engine.rest()
        except Exception as error:
            self.error = error

    def groups(self) -> list[RolloutGroup]:
        sampler, groups = self.draw.sampler, []
        for place, example in enumerate(self.draw.examples):
            said, tokens = zip(*(self.done[place * sampler.size + row] for row in range(sampler.size)), strict=True)
            groups.append(RolloutGroup(Group(example, list(said)), list(tokens)))
            if len({each.asked(example).prompt for each in said}) > 1 and not sampler.has_warned:
                sampler.has_warned = True
                cause = "reset gave different first messages for one seed, so a group compares different problems"
                log.warning("warning: task.env: %s; draw all randomness from the seed", cause)
        return groups


def _take_answers(games: Sequence[_Game]) -> None:
    """Hand each episode its environment's answer, until only slow ones are left and another can go on."""
    while asking := [(g, each, each.wanted) for g in games for each in g.live if isinstance(each.wanted, Session)]:
        connections = [session.connection for *_, session in asking]
        if ready := [entry for entry in asking if entry[2].is_ready()]:
            for game, rollout, session in ready:
                game.resume(rollout, session.answer)
        elif not all(rollout.is_late for _, rollout, _ in asking):
            if not wait(connections, PATIENCE_SECONDS):
                for _, rollout, _ in asking:
                    rollout.is_late = True
        elif len(asking) < sum(len(game.live) for game in games):
            return
        else:
            wait(connections, 1.0)


def _take_turns(games: Sequence[_Game]) -> None:
    """Sample a turn of each rollout that is ready. First turns go apart, since they have no cache to start from."""
    batches: dict[tuple[Batcher, bool], dict[tuple[_Game, int], list[_Live]]] = defaultdict(lambda: defaultdict(list))
    for game in games:
        for rollout in game.live:
            if isinstance(move := rollout.wanted, Move):
                batches[game.draw.sampler.batcher, move.turn == 0][game, move.max_tokens].append(rollout)
    for (batcher, _), batch in batches.items():
        parts = [(game, limit, rollouts) for (game, limit), rollouts in batch.items() if not game.error]
        for number, sample in once_each(batcher, [_order(*part) for part in parts]) if parts else ():
            game, _, rollouts = parts[number]
            if isinstance(sample, Exception):
                game.abandon(sample)
            else:  # its environment works while the other rows are decoded
                game.resume(rollouts[sample.index], lambda: sample)  # noqa: B023 (it is called at once)


def _order(game: _Game, max_tokens: int, rollouts: Sequence[_Live]) -> Order:
    sampler, weights = game.draw.sampler, game.draw.weights
    assert sampler.engine
    requests = [cast("Move", each.wanted).request for each in rollouts]
    sampling = replace(sampler.sampling, max_tokens=max_tokens)
    return Order(sampler.engine, requests, weights, sampling, None if weights.version else sampler.start)
