"""Runs an arm's `command`: any training script, once for each seed."""

import json
import logging
import os
import shlex
import time
from collections import deque
from contextlib import closing
from pathlib import Path

import psutil

from grpoflow.config.settings import PLACEHOLDER
from grpoflow.errors import UserError
from grpoflow.models.chats import chat_of
from grpoflow.models.fetch import locate
from grpoflow.rewards.functions import columns_of
from grpoflow.store.formats import read_record, write_record
from grpoflow.store.layout import ArmStore
from grpoflow.study.checkpoints import saved_policy
from grpoflow.system.files import remove, staged
from grpoflow.system.hashing import file_digest
from grpoflow.system.process import find_program, program_path
from grpoflow.system.reads import changed_error
from grpoflow.system.tether import Tethered

log = logging.getLogger(__name__)

_LINES_SHOWN = 12


def run_command(arm: ArmStore, seed: int) -> tuple[Path, float]:
    """The folder of what the script has saved, and the seconds of its last attempt. It never runs twice to its end."""
    run = arm.run(seed)
    if not (ended := run.folder / "command.json").exists():
        _refuse_changed_files(arm)
        began = time.monotonic()
        _run(arm, seed)
        _refuse_changed_files(arm)
        try:
            saved_policy(run.output, latest=True)
        except UserError as error:
            raise UserError(f"the command ended without saving into {{output}}: {error}") from None
        write_record(ended, {"seconds": time.monotonic() - began})
    return saved_policy(run.output, latest=True), read_record(ended)["seconds"]


def _run(arm: ArmStore, seed: int) -> None:
    run, study = arm.run(seed), arm.store.study
    data, status = run.folder / "train.jsonl", run.folder / ".status"
    run.output.mkdir(parents=True, exist_ok=True)
    _write_rows(arm, data)
    paths = {"train_data": data, "output": run.output, "model": locate(arm.store, arm.config.model).folder}
    values = {"seed": str(seed)} | {name: str(path.absolute()) for name, path in paths.items()}
    name, *arguments = (PLACEHOLDER.sub(lambda found: values[found[1]], part) for part in arm.config.command or ())
    if not (program := find_program(name)):
        raise UserError(f"command: {name} is not a program that can be run on this node")
    log_file = study.results / "logs" / "train" / f"{arm.name}.seed-{seed}.command.log"
    log_file.parent.mkdir(parents=True, exist_ok=True)
    log.info("running %s, with its output in %s", shlex.join([program, *arguments]), log_file)
    remove(status)
    with (
        log_file.open("ab") as output,
        closing(Tethered([program, *arguments], _environment(study.secrets), output, status.absolute())) as script,
    ):
        script.wait()
    if (code := status.read_text().strip() if status.exists() else "unknown") != "0":
        with log_file.open(encoding="utf-8", errors="replace") as lines:
            tail = "".join(line[:300].rstrip() + "\n" for line in deque(lines, _LINES_SHOWN))
        raise UserError(f"the command ended with exit code {code}; {log_file} ends with:\n{tail}".rstrip())


def _write_rows(arm: ArmStore, path: Path) -> None:
    """The training split, with each row's other columns and the chat that evaluation would show for it."""
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        for example in arm.data.examples("train"):
            row = {**columns_of(example), "prompt": example.prompt, "chat": chat_of(example, arm.config.task)}
            print(json.dumps(row, ensure_ascii=False), file=file)


def _environment(secrets: set[str]) -> dict[str, str]:
    """The job's, less the study's keys. Our jobs keep off the Hub, and a script does so only if the user asked it."""
    hidden = {*secrets, "HF_HUB_OFFLINE"}
    offline = {name: value for name, value in psutil.Process().environ().items() if name == "HF_HUB_OFFLINE"}
    return (
        {name: value for name, value in os.environ.items() if name not in hidden} | offline | {"PATH": program_path()}
    )


def _refuse_changed_files(arm: ArmStore) -> None:
    for name, digest in arm.store.study.command_files(arm.config).items():
        if not Path(name).is_file() or file_digest(Path(name)) != digest:
            raise changed_error(name)
