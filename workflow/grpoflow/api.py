"""Studies and their statistics from Python, for scripts and notebooks."""

import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, Literal, Self

import duckdb
import pandas as pd

from grpoflow import BUNDLE
from grpoflow.errors import REFUSED, UserError, suggest
from grpoflow.report.scores import compare
from grpoflow.report.sql import quoted
from grpoflow.study.load import load_study
from grpoflow.system.files import staged
from grpoflow.system.hashing import digest

__all__ = ["RunFailed", "Study", "UserError", "compare"]


class RunFailed(Exception):
    """Some of a study's jobs have failed. The others' results are there, and running it again carries on."""


class Study:
    """A study, given by its YAML file or as a dict of the same settings. A faulty one raises `UserError`.

    Its paths are read from the present working directory, wherever the program goes later.
    """

    def __init__(self, study: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self._directory = Path.cwd()
        self._text = _as_text(study) if isinstance(study, Mapping) else None
        if isinstance(study, Mapping):  # jobs need a file, and there is one for each results folder
            study = Path(".snakemake", "grpoflow", f"study-{digest(str(study.get('results', 'results')))[:8]}.yaml")
        self.path = Path(study)
        self._write()
        #: The folder that receives everything.
        self.results = load_study(self.path).results.absolute()

    def _write(self) -> None:
        if self._text:
            with staged(self._directory / self.path) as draft:
                draft.write_text(self._text, encoding="utf-8")

    def run(self, cores: int | None = None, profile: str | None = None, arguments: Sequence[str] = ()) -> Self:
        """Run what is due, as `snakemake` does. `profile` is for a cluster, and `arguments` go to Snakemake too."""
        self._write()
        with chdir(self._directory):
            own = Path("profiles/default")
            command = [
                *(sys.executable, "-m", "snakemake", *arguments, "--snakefile", str(BUNDLE / "Snakefile")),
                *("--workflow-profile", str(own if own.is_dir() else BUNDLE / own), "--configfile", str(self.path)),
                *(("--profile", profile) if profile else ()),
                *(() if profile and not cores else ("--cores", str(cores or "all"))),
            ]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        # A notebook shows only what Python writes, so the lines are passed on.
        with process:
            try:
                errors = [
                    line for line in process.stdout or () if sys.stderr.write(line) and line.startswith("error: ")
                ]
            except BaseException:
                process.send_signal(signal.SIGINT)
                raise
        if process.returncode:
            message = "".join(line.removeprefix("error: ") for line in errors).rstrip() or "Snakemake has failed"
            raise (UserError if process.returncode == REFUSED else RunFailed)(message)
        return self

    def sql(self, query: str, *parameters: object) -> pd.DataFrame:
        """The result of a query of the study's tables."""
        if not (database := self.results / "study.duckdb").exists():
            raise UserError(f"{self.results} has no study.duckdb yet; run the study first")
        with duckdb.connect(database, read_only=True) as db:
            if outdated := db.execute("FROM study").df().get("outdated", [None])[0]:
                warnings.warn(f"{database} is out of date: {outdated}", stacklevel=2)
            return db.execute(query, parameters).df()

    def table(self, name: str) -> pd.DataFrame:
        """One of the study's tables, such as `steps` or `behaviours`."""
        return self.sql(f"FROM {quoted(name)}")

    def verdicts(self) -> pd.DataFrame:
        """The table `contrasts`. Each contrast has a row for each metric, and its verdict in that of the main one."""
        return self.sql("FROM contrasts ORDER BY verdict IS NULL, contrast, metric")

    def samples(self, split: Literal["test", "validation", "train"] = "test") -> pd.DataFrame:
        """The completions of a split, with their prompts and scores."""
        tables = {"test": "test_samples", "validation": "samples", "train": "rollouts"}
        if split not in tables:
            raise UserError(f"there is no split {split!r}; {suggest(split, tables)}")
        return self.sql(
            f"""FROM {tables[split]}
            LEFT JOIN (SELECT prompt_id, min(prompt) AS prompt FROM prompts GROUP BY prompt_id) USING (prompt_id)
            ORDER BY arm, seed, step, prompt_id, sample"""
        )


def _as_text(settings: Mapping[str, Any]) -> str:
    """JSON is YAML too."""
    try:
        return json.dumps(settings, indent=1, default=os.fspath, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"a study's settings must be plain values: {error}") from None
