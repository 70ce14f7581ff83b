"""Snakemake's usual output, until grpoflow's table of runs takes the terminal over.

Snakemake finds a logger plugin only as a top-level package of such a name, and imports it for every command, so this
imports nothing of grpoflow. Snakemake's own log file still gets every line.
"""

import logging
import math
import re
import sys
import time
from typing import ClassVar

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

# A cohort's job publishes each run as it ends, before the rule that declares those outputs starts.
_EARLY_OUTPUT = re.compile(r"Warning: the following output files of rule publish were not present")


class LogHandler(LogHandlerBase):
    """Selected by `logger: grpoflow` in a profile."""

    writes_to_stream, writes_to_file = True, False
    has_filter = has_formatter = needs_rulegraph = False

    #: The handler that Snakemake has made, if a profile has selected it.
    active: ClassVar["LogHandler | None"] = None

    def __post_init__(self) -> None:
        from snakemake.logging import ColorizingTextHandler

        LogHandler.active, settings = self, self.common_settings
        self._usual = ColorizingTextHandler(settings.nocolor, sys.stdout if settings.stdout else sys.stderr)
        self._quiet_from, self._has_failed = math.inf, False
        self._is_brief = not (settings.verbose or settings.printshellcmds or settings.quiet)
        self._is_dry, self._has_counted = settings.dryrun, False

    def step_back(self) -> bool:
        """From now on, show only what grpoflow will not say itself. Returns False if the user has asked for more."""
        if self._is_brief:
            self._quiet_from = time.time()
        return self._quiet_from < math.inf

    def emit(self, record: logging.LogRecord) -> None:
        """Records come through a queue, so each is judged by when it was made."""
        event = getattr(record, "event", None)
        if self._is_brief and event == LogEvent.WORKFLOW_STARTED:  # a banner of 17 lines
            return
        if self._is_brief and self._is_dry:  # the table of jobs says in 15 lines what their own say in hundreds
            if (
                event == LogEvent.JOB_INFO
                or not str(record.msg).strip()
                or (event == LogEvent.RUN_INFO and self._has_counted)
            ):
                return
            self._has_counted |= event == LogEvent.RUN_INFO
        if record.created >= self._quiet_from:
            # grpoflow ends with the cause of a failed job, which Snakemake's lines about it would only bury.
            of_job = event == LogEvent.JOB_ERROR or "RuleException" in str(record.msg)
            self._has_failed |= of_job
            if record.levelno < logging.WARNING or self._has_failed or _EARLY_OUTPUT.match(str(record.msg)):
                return
        self._usual.setFormatter(self.formatter)
        self._usual.emit(record)
