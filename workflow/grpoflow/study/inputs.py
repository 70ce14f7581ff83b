"""Checks and reads the files that a study names."""

import os
import re
import symtable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import decode_source, find_spec
from pathlib import Path

from pydantic import ValidationError

from grpoflow.config.environments import package_of
from grpoflow.config.gates import gate_weights
from grpoflow.config.judges import ApiJudgeConfig, JudgeConfig, JudgeWeights
from grpoflow.config.settings import Arm
from grpoflow.errors import UserError, suggest
from grpoflow.study.checkpoints import saved_policy
from grpoflow.study.document import Document, KeyPath, missing_file
from grpoflow.study.imports import Helper, local_imports, package_versions
from grpoflow.study.models import listing
from grpoflow.study.plan import user_code
from grpoflow.study.resolved import SHIPPED, scripts_of
from grpoflow.study.rubric import Rubric
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import file_digest, folder_digest, folder_files
from grpoflow.system.process import find_program

SHIPPED_RUBRIC = Path(__file__).parents[1] / "judge" / "story_rubric.j2"
SHIPPED_WEIGHTS = Path(__file__).parents[1] / "judge" / "weights-2.json"
#: The runs that earlier releases stored were trained under these.
EARLIER_WEIGHTS = SHIPPED_WEIGHTS.with_name("weights-1.json")
MAX_RUBRIC_BYTES = 100_000
MAX_DECLARED_FILES = 10_000

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")


class Inputs:
    """What a study's arms refer to outside the study file, each read once."""

    def __init__(self, document: Document, results: Path | None = None) -> None:
        self._document, self._results = document, results
        self.rubrics: dict[str, str] = {}
        self.judge_weights: dict[str, JudgeWeights] = {}
        self.code: dict[str, str] = {}
        self.helpers: dict[str, dict[str, str]] = {}
        self.files: dict[str, dict[str, str]] = {}
        self.data_digests: dict[str, str] = {}
        self.packages: dict[str, str] = {}
        self.imported: dict[str, dict[str, str]] = {}
        self.model_listings: dict[str, str] = {}

    def add(self, name: str, arm: Arm) -> None:
        """Take in everything that one arm names."""
        measuring = Setup.measuring(arm)
        self._task(name, ("task",), Setup.of(arm))
        self._task(name, ("eval", "task"), measuring)
        for split, suite in measuring.suites.items():
            self._task(name, ("eval", "suites", split.partition("/")[2], "task"), suite)
        self._model(name, ("teacher", "model"), arm.teacher_model)
        for key, target in user_code(arm):
            self._code(name, tuple(key.split(".")), target)
        for path in (*arm.files, *filter(os.path.isfile, scripts_of(arm.command or []))):
            if path not in self.files:
                self.files[path] = self._declared(name, path)
        if arm.command:
            self._command(name, arm.command)
        for seed, folder in (arm.checkpoints or {}).items():
            try:
                saved_policy(Path(folder))
            except UserError as error:
                raise self._document.arm_error(name, ("checkpoints", seed), str(error)) from None
            self.model_listings.setdefault(folder, listing(Path(folder)))
        extras = {
            ("logging", "wandb"): ("wandb", arm.logging.wandb),
            ("logging", "tensorboard"): ("tensorboard", arm.logging.tensorboard),
            ("train", "load_in_4bit"): ("bitsandbytes", arm.train.load_in_4bit),
            ("train", "optimizer"): ("bitsandbytes", arm.train.optimizer == "adamw_8bit"),
        }
        for place, (extra, wanted) in extras.items():
            if wanted and not find_spec(extra):
                reason = f"needs the {extra} extra: in grpoflow's folder, run pip install '.[{extra}]'"
                raise self._document.arm_error(name, place, reason)

    def _task(self, arm: str, place: KeyPath, setup: Setup) -> None:
        for key in ("data", "test_data"):
            for path in getattr(setup.task, key):
                if isinstance(path, str) and path not in self.data_digests:
                    self.data_digests[path] = self._data(arm, (*place, key), path)
        if package := package_of(setup.task.environment or ""):
            self._package(arm, package)
        for model in setup.task.reward_models:
            self._model(arm, (*place, "reward"), model)
        self._model(arm, ("model",), setup.model)
        self._model(arm, (*place, "frozen", "model"), setup.frozen_model)
        if setup.uses_embedder:
            self._model(arm, ("embedder",), setup.embedder)
            self._model(arm, ("eval", "embedder"), setup.eval.embedder)
        if setup.has_fitted_gates:
            self._model(arm, (*place, "fitted_gates"), gate_weights().embedder)
        if setup.uses_judge:
            self._judge(arm, ("judge",), setup.judge)
            self._judge(arm, ("eval", "judge"), setup.eval.judge or setup.judge)

    def _command(self, arm: str, command: list[str]) -> None:
        if not find_program(command[0]):
            raise self._document.arm_error(arm, ("command",), f"{command[0]} is not a program that can be run here")
        if len(command) > 1 and command[1].endswith((".py", ".sh")):
            self._file(arm, ("command",), command[1])
        for script in filter(os.path.isfile, scripts_of(command)):
            self.imported.setdefault(
                script, package_versions([Path(path) for path in self.files[script] if path.endswith(".py")])
            )

    def _package(self, arm: str, package: str) -> None:
        try:
            self.packages[package] = version(package)
        except PackageNotFoundError:
            reason = f"needs the {package} extra: in grpoflow's folder, run pip install '.[{package}]'"
            raise self._document.arm_error(arm, ("task", "env"), reason) from None

    def _data(self, arm: str, key: KeyPath, name: str) -> str:
        path = Path(name)
        if path.is_dir():
            if not any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
                raise self._document.arm_error(
                    arm, key, f"{name} is a folder that `datasets` did not save; list its files"
                )
            return folder_digest(path)
        if not path.suffix and not path.exists() and _HUB_NAME.fullmatch(name):
            raise self._document.arm_error(arm, key, f"{name}: no such file; a Hub data set is {{hub: {name}}}")
        return file_digest(self._file(arm, key, name))

    def _code(self, arm: str, key: KeyPath, target: str) -> None:
        """Read the file of `file.py:name`, and see that it has that name, without running it."""
        file, _, name = target.rpartition(":")
        try:
            source = self.code.setdefault(file, decode_source(self._file(arm, key, file).read_bytes()))
            names = symtable.symtable(source, file, "exec").get_identifiers()
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{file}:{getattr(error, 'lineno', None) or 1}: {getattr(error, 'msg', error)}") from None
        if name not in names and "import *" not in source:
            raise self._document.arm_error(arm, key, f"{file} has no {name!r}; {suggest(name, names)}")
        if file not in self.helpers:
            helpers = self._imports(Path(file))
            self.helpers[file] = {helper.label: helper.digest for helper in helpers}
            self.imported[file] = package_versions([Path(file), *(helper.path for helper in helpers)])

    def _imports(self, file: Path) -> list[Helper]:
        """Jobs import these modules from the source that is kept here, so that an edit cannot reach a running one."""
        helpers = local_imports(file)
        self.code |= {str(helper.path): helper.source for helper in helpers if helper.source is not None}
        return helpers

    def _declared(self, arm: str, name: str) -> dict[str, str]:
        """A hash of each file that an entry of `files` stands for, and of what the Python ones import."""
        path = Path(name)
        if self._results and self._results.resolve().is_relative_to(path.resolve()):
            raise self._document.arm_error(arm, ("files",), f"{name} holds the results, which change with every run")
        found = folder_files(path).values() if path.is_dir() else [self._file(arm, ("files",), name)]
        paths = [each for each in found if "__pycache__" not in each.parts]
        if len(paths) > MAX_DECLARED_FILES:
            raise self._document.arm_error(arm, ("files",), f"{name} holds more than {MAX_DECLARED_FILES:,} files")
        imported = {helper.path for each in paths if each.suffix == ".py" for helper in self._imports(each)}
        return {os.path.relpath(each): file_digest(each) for each in sorted({*paths, *imported})}

    def _file(self, arm: str, key: KeyPath, name: str) -> Path:
        path = Path(name)
        if not path.is_file():
            raise self._document.arm_error(arm, key, f"{name}: {missing_file(path)}")
        return path

    def _model(self, arm: str, key: KeyPath, name: str | None) -> None:
        if name is None or name in self.model_listings:
            return
        folder = Path(name)
        if (folder / "config.json").is_file() or (folder / "modules.json").is_file():
            self.model_listings[name] = listing(folder)
        elif folder.exists():
            raise self._document.arm_error(arm, key, f"{name} is not a model's folder: it has no config.json")
        elif _HUB_NAME.fullmatch(name):
            self.model_listings[name] = name
        else:
            others = [config.parent.name for config in folder.parent.glob("*/config.json")]
            hint = f"; {suggest(folder.name, others)}" if others else ""
            raise self._document.arm_error(arm, key, f"{name} is neither a folder nor a Hub name{hint}")

    def _judge(self, arm: str, key: KeyPath, judge: JudgeConfig) -> None:
        if isinstance(judge, ApiJudgeConfig):
            if (judge.rubric or SHIPPED) not in self.rubrics:
                path = self._file(arm, (*key, "rubric"), judge.rubric) if judge.rubric else SHIPPED_RUBRIC
                self.rubrics[judge.rubric or SHIPPED] = _read_rubric(path)
        elif (judge.weights or SHIPPED) not in self.judge_weights:
            key = (*key, "weights")
            path = self._file(arm, key, judge.weights) if judge.weights else SHIPPED_WEIGHTS
            try:
                weights = JudgeWeights.model_validate_json(path.read_bytes())
            except ValidationError as error:
                reason = f"{path} is not a weights file of format 1 or 2: {error.errors()[0]['msg']}"
                raise self._document.arm_error(arm, key, reason) from None
            self.judge_weights[judge.weights or SHIPPED] = weights
            for model in weights.models.values():
                self._model(arm, key, model)


def _read_rubric(path: Path) -> str:
    if path.stat().st_size > MAX_RUBRIC_BYTES:
        raise UserError(f"{path}: a rubric may hold at most {MAX_RUBRIC_BYTES:,} bytes")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text at byte {error.start}; save it as UTF-8") from None
    Rubric(text).check(path)
    return text
