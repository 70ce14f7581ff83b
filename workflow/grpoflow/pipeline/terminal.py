"""Hands the terminal from Snakemake to grpoflow's own view, where a profile selects grpoflow's logger plugin."""

import atexit
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpoflow import BUNDLE
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.survey import RUN_STAGES
from grpoflow.store.layout import Store
from grpoflow.system.process import WARNINGS_VARIABLE
from snakemake_logger_plugin_grpoflow import LogHandler

if TYPE_CHECKING:
    from grpoflow.pipeline.live import LiveView


class Terminal:
    """Without the plugin, or beside rules of the user's own, Snakemake and the jobs write as they always do."""

    def __init__(self, workflow: Any, store: Store) -> None:
        self._workflow, self._store = workflow, store
        self._view: LiveView | None = None

    def open(self, runs: Sequence[tuple[str, int]] | None) -> None:
        """Call it when jobs are about to start. `runs` are those to show, or None for all that the study plans."""
        ours, plugin = (BUNDLE / "rules").resolve(), LogHandler.active
        if not all(rule.norun or Path(str(rule.snakefile)).resolve().parent == ours for rule in self._workflow.rules):
            return
        if plugin and plugin.step_back():
            from grpoflow.pipeline.live import LiveView, warnings_folder

            self._view = LiveView(self._store, runs)
            atexit.register(self._view.close)  # after Ctrl-C, Snakemake calls no handler
            os.environ[WARNINGS_VARIABLE] = str(warnings_folder(self._store).absolute())

    def close(self) -> None:
        """End the view, if there is one."""
        if self._view:
            self._view.close()

    def show_results(self, with_report: bool) -> None:
        """End with the verdicts, or say where the results are if the targets left the report out."""
        if self._view and with_report:
            from grpoflow.pipeline.live import print_verdicts

            print_verdicts(self._store)
        elif self._view:
            print(f"Done. The results are in {self._store.study.results}", file=sys.stderr)

    def show_failures(self, logs: Sequence[str]) -> None:
        """Repeat the jobs' own messages."""
        for name, message in (failures := self._store.failed()).items():
            print(f"error: {name}: {message}", file=sys.stderr)
        requests = Requests(self._store)
        advice = f"the same command carries on. Snakemake's log is {', '.join(map(str, logs))}"
        for stage, job in (killed := requests.killed()):
            runs = [f"{arm} seed {seed}" for arm, seed in requests.read(stage, job)] if stage in RUN_STAGES else []
            whose = f" of {', '.join(runs)}" if runs else ""
            cause = "was killed, as when it runs out of memory or time"
            print(f"error: the {stage} job{whose} {cause}; {advice}", file=sys.stderr)
        if self._view and not (failures or killed):
            print(f"error: a job ended early with no message; {advice}", file=sys.stderr)
