"""What every job and command does first."""

import ctypes
import logging
import os
import platform
import shutil
import sys
import uuid
from pathlib import Path

#: Set while the controller has the terminal. It names the folder in which jobs leave their warnings.
WARNINGS_VARIABLE = "GRPOFLOW_WARNINGS"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_QUIET_LIBRARIES = {
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


def set_up_process(log_file: Path | None = None) -> None:
    """Send our messages to stderr and a log file, and quieten the libraries, before any is imported."""
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    # PEFT imports bitsandbytes, which on some CPUs warns that it lacks a kernel that we never call.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    _spare_page_faults()
    terminal: logging.Handler = logging.StreamHandler()
    terminal.setLevel(logging.INFO)
    if log_file and (folder := os.environ.get(WARNINGS_VARIABLE)):  # errors reach the controller as failures
        terminal = logging.FileHandler(Path(folder, f"{uuid.uuid4().hex}.txt"), encoding="utf-8", delay=True)
        terminal.addFilter(lambda record: record.levelno == logging.WARNING)
    logger = logging.getLogger("grpoflow")
    logger.handlers, logger.propagate = [terminal], False
    logger.setLevel(logging.DEBUG)
    if log_file:
        logger.addHandler(file_handler(log_file))


def file_handler(path: Path, mode: str = "a") -> logging.Handler:
    """What writes a log file."""
    handler = logging.FileHandler(path, mode, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return handler


def log_file() -> Path | None:
    """The file that `set_up_process` was given."""
    handlers = logging.getLogger("grpoflow").handlers
    files = (Path(each.baseFilename) for each in handlers[1:] if isinstance(each, logging.FileHandler))
    return next(files, None)


def _spare_page_faults() -> None:
    """Left alone, glibc returns each step's activations to the system, and the next step faults them in again."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages for its large tensors
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def describe(error: Exception) -> str:
    """One line about an error that is no fault of the code."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def program_path() -> str:
    """`PATH` for a user's command. It begins with this Python's folder, so `python` has grpoflow's packages."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def find_program(name: str) -> str | None:
    """The file that a command's first word stands for."""
    found = shutil.which(name, path=program_path())
    return found and str(Path(found).absolute())
