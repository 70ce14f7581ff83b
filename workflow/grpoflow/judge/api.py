"""A judge behind an API: cached, retried, counted and held to the budget."""

import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import Any
from weakref import WeakValueDictionary

from tenacity import RetryCallState, Retrying, retry_if_result

from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.judge.budget import Budget
from grpoflow.judge.cache import VerdictCache
from grpoflow.judge.estimate import call_usd, input_tokens
from grpoflow.judge.interface import Caller, JudgeStopped, median_of
from grpoflow.judge.ledger import Call, Ledger
from grpoflow.judge.provider import Provider, request_body
from grpoflow.judge.replies import FATAL, TRANSIENT, Reply
from grpoflow.judge.throttle import Throttle
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import Store
from grpoflow.study.rubric import Rubric
from grpoflow.system.hashing import digest
from grpoflow.system.locks import lease

_PROBE = ("A child finds a key.", "Mara found a key under the mat. It opened nothing, so she built a door for it.")
_MAX_BACKOFF = 60.0
_JITTER = random.SystemRandom()  # the global generator is the user's
_MAX_RETRY_AFTER = 900.0
_COVERAGE_MEMORY = 100  # earlier completions that count towards coverage
_COVERAGE_BASE = 10  # coverage is reckoned over at least this many, so one early failure ends no run


class _Connection:
    """What all of a job's callers of one judge have in common."""

    def __init__(self, store: Store, config: ApiJudgeConfig) -> None:
        self.provider, self.cache = Provider(config), VerdictCache(store.verdicts)
        self.budget, self.throttle = Budget(store.ledger, store.study), Throttle(config)
        self.turn, self.pool = threading.Lock(), ThreadPoolExecutor(config.concurrency)
        #: A lock for each request under way. A second run with the same one waits, and then finds it in the cache.
        self.asking: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()


class ApiJudge:
    """Rates completions concurrently. Whatever stops it, calls in flight are waited for and kept."""

    def __init__(self, store: Store, config: ApiJudgeConfig, caller: Caller, shared: Shared) -> None:
        self._config = config
        self._folder = store.verdicts
        # The runs of a job keep to one pace and one limit on calls in flight.
        common = shared.once(("judge", config.model_dump_json()), lambda: _Connection(store, config))
        self._provider, self._cache, self._budget = common.provider, common.cache, common.budget
        self._turn, self._throttle, self._pool, self._asking = common.turn, common.throttle, common.pool, common.asking
        self._rubric = Rubric(store.study.rubric_of(config))
        self._ledger = Ledger(store.ledger, caller, config.source, config.model, config.prices)
        self._recent: deque[bool] = deque(maxlen=_COVERAGE_MEMORY)
        self._halted = threading.Event()
        self._sent: dict[str, Future[Reply]] = {}
        #: What halted the calls. It may have come from one that was sent ahead, for a later step.
        self._failure: BaseException | None = None

    def probe(self) -> None:
        """Get one real verdict, once per study. After that, a free request shows that the way is open."""
        key, body = self._request(*_PROBE)
        with lease(self._folder / "probe"):
            self._cache.refresh()
            if self._cache.get(key) is None:
                reply = self._verdict(key, body, None)
                if reply.score is None:
                    raise self._stopped(f"a trial story got no verdict ({reply.status}: {reply.detail})")
                return
        reply = self._retrying(self._provider.knock, {"unreachable"})
        if reply.status == "unreachable":
            raise self._stopped(f"it cannot be reached ({reply.detail})")
        if reply.detail.startswith("HTTP 401") and "scope" not in reply.detail:
            # A restricted key may chat and yet not list models, so only a chat request can show that it is bad.
            self._retrying(lambda: self._attempt(key, body, None, cached=False), TRANSIENT)

    def anchor(self, items: Sequence[tuple[str, str]]) -> float:
        """The verdicts are cached, so a study pays for them once."""
        return median_of(self.rate(items, 0))

    def prefetch(self, item: tuple[str, str], step: int | None) -> None:
        """Send an item now, so that its verdict comes while the rest of the batch is sampled."""
        self._send(*self._request(*item), step)

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """Score each item, sending identical ones once. Raises below the coverage floor."""
        requests = [self._request(*item) for item in items]
        bodies, copies = dict(requests), Counter(key for key, _ in requests)
        self._cache.refresh()
        known = {key: found for key in bodies if key not in self._sent and (found := self._cache.get(key))}
        self._ledger.record(Call("ok", step, known[key][1], cached=True) for key, _ in requests if key in known)
        scores: dict[str, float | None] = {key: score for key, (score, _) in known.items()}

        counted, missing = len(self._recent) + len(items), self._recent.count(False)
        allowed = min((1 - self._config.min_coverage) * max(counted, _COVERAGE_BASE) + 1e-9, max(1, counted - 1))
        try:
            pending = {self._send(key, bodies[key], step): key for key in bodies if key not in known}
            for future in as_completed(pending):
                key, reply = pending[future], future.result()
                scores[key] = reply.score
                if reply.score is not None:
                    self._ledger.record([Call("ok", step, reply.usage, cached=True)] * (copies[key] - 1))
                elif self._failure:
                    raise self._failure
                elif (missing := missing + copies[key]) > allowed:
                    raise self._stopped(
                        f"{missing} of the last {counted} completions got no verdict, so coverage is below "
                        f"min_coverage ({self._config.min_coverage:g}). Last: {reply.status}: {reply.detail}"
                    )
        except BaseException:
            self.close()
            raise
        for key in pending.values():
            del self._sent[key]
        self._recent.extend(scores[key] is not None for key, _ in requests)
        return [scores[key] for key, _ in requests]

    def close(self) -> None:
        """Send nothing more of what was prefetched, and wait for the calls in flight."""
        self._halted.set()
        wait(list(self._sent.values()))
        self._sent, self._failure = {}, None
        self._halted.clear()

    def _send(self, key: str, body: dict[str, Any], step: int | None) -> Future[Reply]:
        if key not in self._sent:
            self._sent[key] = self._pool.submit(self._verdict, key, body, step)
        return self._sent[key]

    def _request(self, prompt: str, completion: str) -> tuple[str, dict[str, Any]]:
        body = request_body(self._config, self._rubric.messages(prompt, completion))
        return digest(self._config.source, body), body

    def _verdict(self, key: str, body: dict[str, Any], step: int | None) -> Reply:
        try:
            with self._asking.setdefault(key, threading.Lock()):
                return self._retrying(lambda: self._attempt(key, body, step), TRANSIENT | {"unusable"})
        except BaseException as error:
            self._failure = self._failure or error
            self._halted.set()  # before this thread can take up another request
            raise

    def _retrying(self, attempt: Callable[[], Reply], statuses: set[str]) -> Reply:
        replies: list[Reply] = []

        def send() -> Reply:
            replies.append(attempt())
            return replies[-1]

        def spent(_: RetryCallState) -> bool:
            counts = Counter(reply.status for reply in replies)
            failures = len(replies) - counts["unusable"] - counts["rate_limited"]  # rate limits have a deadline
            return counts["unusable"] > self._config.verdict_retries or failures > self._config.retries

        def pause(_: RetryCallState) -> float:
            backoff = min(self._config.backoff * 2 ** min(len(replies) - 1, 30), _MAX_BACKOFF) * _JITTER.uniform(0.5, 1)
            return 0.0 if replies[-1].status == "unusable" else max(backoff, replies[-1].retry_after)

        return Retrying(
            retry=retry_if_result(lambda reply: reply.status in statuses),
            stop=spent,
            wait=pause,
            sleep=self._sleep,
            retry_error_callback=lambda _: replies[-1],
        )(send)

    def _sleep(self, seconds: float) -> None:
        self._halted.wait(seconds)

    def _attempt(self, key: str, body: dict[str, Any], step: int | None, cached: bool = True) -> Reply:
        with self._turn:
            self._sleep(self._throttle.delay())
            if self._halted.is_set():
                return Reply("halted")
            self._cache.refresh(quick=True)
            if cached and (found := self._cache.get(key)):  # another job has just paid for it
                self._ledger.record([Call("ok", step, found[1], cached=True)])
                return Reply("ok", found[1], found[0])
            self._budget.check(call_usd(self._config, input_tokens(body["messages"]), self._config.max_tokens) or 0)
            attempt, started = self._ledger.begin(step), self._throttle.send()

        reply = self._provider.ask(body)
        latency = round(time.monotonic() - started, 4)
        if reply.score is not None:
            self._cache.put(key, reply.score, reply.usage)
        self._ledger.end(attempt, Call(reply.status, step, reply.usage, latency=latency, detail=reply.detail or None))
        if reply.status in FATAL:
            raise self._stopped(f"{FATAL[reply.status]} ({reply.detail})")
        if reply.status != "rate_limited":
            self._throttle.accepted()
        elif (waited := self._throttle.limited(started)) >= self._config.rate_limit_wait:
            raise self._stopped(f"every call has been rate-limited for {waited:.0f} s ({reply.detail})")
        if reply.retry_after > max(_MAX_RETRY_AFTER, self._config.rate_limit_wait):
            raise self._stopped(f"the provider asks for a wait of {reply.retry_after:.0f} s ({reply.detail})")
        return reply

    def _stopped(self, reason: str) -> JudgeStopped:
        return JudgeStopped(f"judge {self._config.model} at {self._config.base_url}: {reason}")
