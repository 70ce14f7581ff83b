"""The terminal while a study runs: a table of its runs, the jobs' warnings, and at the end the verdicts."""

import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import duckdb
from rich.console import Console
from rich.live import Live
from rich.text import Text

from grpoflow.core.records import mean_of
from grpoflow.errors import UserError
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.survey import RUN_STAGES
from grpoflow.pipeline.tables import text_table
from grpoflow.report.context import Report
from grpoflow.report.cost import dollars, load_ledger, spending
from grpoflow.report.sections import summary
from grpoflow.report.states import state_of
from grpoflow.report.wording import duration, figure, phrase
from grpoflow.store.layout import Store
from grpoflow.store.rounds import planned_runs
from grpoflow.system.files import remove

_RECENT_STEPS = 5
#: Seconds between two looks at the store. On a large study they are further apart, to take a twentieth of a core.
_POLL_SECONDS, _POLL_SHARE = 2.0, 0.05
#: Without a terminal, a run's line is repeated this often while it trains.
_LINE_SECONDS = 60.0
#: The figure of a training step that stands for a metric of evaluation.
_IN_TRAINING = {"accuracy": "correct"}


@dataclass(frozen=True)
class _Row:
    arm: str
    seed: int
    state: str
    done: int
    steps: int | None
    #: The name and value of the main metric over the last few steps, or of the reward where training lacks it.
    metric: tuple[str, float | None]
    usd: float | None
    step_seconds: float | None

    @property
    def cells(self) -> list[str]:
        name, value = self.metric
        shown = "" if value is None else f"{phrase(name)} {figure(value)}"
        steps = "?" if self.steps is None else self.steps
        return [self.arm, str(self.seed), self.state, f"{self.done}/{steps}", shown, dollars(self.usd)]


def warnings_folder(store: Store) -> Path:
    """Where jobs leave their warnings for the controller to show, from whichever node they run on."""
    return store.root / "warnings"


class LiveView:
    """Watches the store from a thread. `runs` are those to show, or None for all that the study has planned."""

    def __init__(self, store: Store, runs: Sequence[tuple[str, int]] | None) -> None:
        self._study, self._runs, self._warnings = store.study, runs, warnings_folder(store)
        remove(self._warnings)
        self._warnings.mkdir(parents=True)
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._read: dict[Path, int] = {}
        self._said: set[str] = set()
        self._printed: dict[tuple[str, int], tuple[object, float]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if self._console.is_terminal:
            self._live.start()
        self._thread.start()

    def close(self) -> None:
        """Show the last state, and give the terminal back."""
        if not self._stopped.is_set():
            self._stopped.set()
            self._thread.join()
            self._show()
            self._live.stop()

    def _watch(self) -> None:
        pause = _POLL_SECONDS
        while not self._stopped.wait(pause):
            began = time.thread_time()
            self._show()
            pause = max(_POLL_SECONDS, (time.thread_time() - began) / _POLL_SHARE)

    def _show(self) -> None:
        self._show_warnings()
        with suppress(UserError, OSError, duckdb.Error):  # a job was replacing a file, so the next look will do
            self._show_failures()
            rows = self._rows(Store(self._study))
            if self._console.is_terminal:
                self._draw(rows)
            else:
                self._print_changes(rows)

    def _show_warnings(self) -> None:
        for path in sorted(self._warnings.glob("*.txt")):
            new = path.read_bytes()[self._read.get(path, 0) :].rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(new[0] + new[1])
            for line in new[0].decode(errors="replace").splitlines():
                if line not in self._said:
                    self._said.add(line)
                    self._console.print(line)

    def _show_failures(self) -> None:
        """Each cause is named as soon as it is known. The command ends with every failure in full."""
        for name, message in Store(self._study).failed().items() if not self._stopped.is_set() else ():
            if (cause := message.partition("\n")[0]) not in self._said:
                self._said.add(cause)
                self._console.print(f"{name} has failed: {cause}")

    def _draw(self, rows: list[_Row]) -> None:
        """A table that is too long for the screen shows the runs that are under way first."""
        room = max(3, self._console.height - 6)
        shown = rows if len(rows) <= room else sorted(rows, key=lambda row: row.state != "running")[:room]
        table = text_table(("arm", "seed", "state", "step", "in training", "spent"), (row.cells for row in shown))
        more = f"{len(rows) - len(shown)} more runs are not shown. " if len(shown) < len(rows) else ""
        table.caption, table.caption_justify = Text(more + _time_left(rows)), "left"
        self._live.update(table, refresh=True)

    def _print_changes(self, rows: list[_Row]) -> None:
        for row in rows:
            stage, (before, when) = (row.state, row.done > 0), self._printed.get((row.arm, row.seed), (None, 0.0))
            is_due = row.state == "running" and time.monotonic() - when > _LINE_SECONDS
            if (row.done or row.state not in ("waiting", "running")) and (stage != before or is_due):
                self._printed[row.arm, row.seed] = stage, time.monotonic()
                _, _, state, step, metric, usd = row.cells
                parts = filter(None, (state, f"step {step}", metric and f"{metric} in training", f"{usd} spent"))
                self._console.print(f"{row.arm} seed {row.seed}: {', '.join(parts)}. {_time_left(rows)}".strip())

    def _rows(self, store: Store) -> list[_Row]:
        spent = {}
        if self._study.api_judges:
            with duckdb.connect() as db:
                load_ledger(db, store)
                spent = {(part["arm"], part["seed"]): part["total_usd"] for part in spending(db)["by_run"]}
        main = str(self._study.comparison.metric)
        requests, rows = Requests(store), []
        killed = {run for job in requests.killed() if job[0] in RUN_STAGES for run in requests.read(*job)}
        for name, seed in planned_runs(store) if self._runs is None else self._runs:
            state, train = state_of(store, name, seed), self._study.arms[name].train
            recent = state.run.history(state.steps, max(1, state.steps - _RECENT_STEPS + 1)) if state.run else []
            status = "waiting" if state.status in ("missing", "interrupted") else state.status
            if state.run and state.run.outcome.exists() and store.arm(name).is_evaluated(seed):
                status += " and evaluated"
            elif (name, seed) in killed and state.status != "failed":
                status = "killed" if status == "waiting" else f"{status}, then killed"
            known = (each for each in (_IN_TRAINING.get(main, main), "reward", "loss") if recent and each in recent[-1])
            figure_name = next(known, main)
            metric = (figure_name, mean_of([step.get(figure_name) for step in recent]))
            steps = state.run.steps if state.run else None if train.epochs else train.steps
            pace = fmean(step["seconds"] for step in recent) if recent else None
            rows.append(_Row(name, seed, status, state.steps, steps, metric, spent.get((name, seed), 0.0), pace))
        return rows


def _time_left(rows: Sequence[_Row]) -> str:
    """A step's seconds are its run's share of the job's time, so they add up over the runs."""
    paces = [row.step_seconds for row in rows if row.step_seconds]
    unfinished = [row for row in rows if row.state in ("waiting", "running") and row.steps]
    seconds = sum(((row.steps or 0) - row.done) * (row.step_seconds or fmean(paces)) for row in unfinished if paces)
    return f"About {duration(seconds)} of training left, summed over the runs." if seconds else ""


def print_verdicts(store: Store) -> None:
    """Each verdict as the report words it, and where the report is."""
    with duckdb.connect(store.database, read_only=True) as db:
        content = summary.content(Report(db))
    for verdict in content["verdicts"]:
        headline = verdict["headline"] + " SUSPECT." * verdict["suspect"]
        print("", *filter(None, (headline, *map(verdict.get, ("why", "caution", "detail")))), sep="\n", file=sys.stderr)
    if not content["verdicts"]:
        for arm, value, *_ in content["ranking"].rows:
            name = arm if isinstance(arm, str) else f"{arm[0]} ({arm[1]})"
            print(f"{name}: {content['main']} {value} on the test prompts", file=sys.stderr)
    print(f"\nThe report is {store.report}", file=sys.stderr)
