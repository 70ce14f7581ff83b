"""A study with its overlays applied and its small files read: all that a job needs to know."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from grpoflow.config.comparison import ComparisonConfig, Contrast
from grpoflow.config.gates import gate_weights
from grpoflow.config.judges import ApiJudgeConfig, EmbeddedJudgeConfig, JudgeConfig, JudgeWeights
from grpoflow.config.rewards import MIDDLE_SCORE
from grpoflow.config.settings import Arm
from grpoflow.errors import UserError, suggest
from grpoflow.study.plan import api_judges, job_secrets, scorers_of
from grpoflow.study.reach import reach
from grpoflow.study.setups import Setup
from grpoflow.study.sweeps import Swept
from grpoflow.system.hashing import digest

#: The name under which `Study.rubrics` and `Study.judge_weights` hold the file that the package ships.
SHIPPED = ""


class SavedPolicy(BaseModel):
    """What stands in keys for the folder that an `init_from` or `teacher` names."""

    #: A hash of its weights and adapter settings.
    id: str
    #: The hashes that commit 9ec5183 may have known it by.
    former_ids: list[str]


class Study(BaseModel):
    """A resolved study. Jobs read a frozen copy, so editing its files cannot change a job under way."""

    model_config = ConfigDict(frozen=True)

    #: The version of `store/study.json`.
    format: Literal[2] = 2
    source: Path
    results: Path
    #: Every seed that an arm may be compared by.
    seeds: list[int]
    #: With a range of seeds, how many of them there are at each look.
    looks: list[int] = []
    tuning_seeds: list[int] = []
    #: The folder that `store` names.
    common_store: Path | None = None
    arms: dict[str, Arm]
    #: For each arm, the dotted names of the settings that the study or a method gives. The others have defaults.
    written: dict[str, list[str]] = {}
    #: Whether the study gives `seeds`.
    sets_seeds: bool = True
    sweeps: dict[str, Swept]
    contrasts: list[Contrast]
    comparison: ComparisonConfig
    budget_usd: float | None
    rubrics: dict[str, str]
    judge_weights: dict[str, JudgeWeights]
    #: The source of the user's Python files, and by absolute path that of the local modules which they import.
    code: dict[str, str]
    #: For each Python file that the study names, a hash of each of those modules.
    helpers: dict[str, dict[str, str]] = {}
    #: For each entry of an arm's `files`, a hash of each file that it stands for.
    files: dict[str, dict[str, str]] = {}
    starts: dict[str, SavedPolicy] = {}
    #: The study file's path from the results folder, which tells studies apart and outlasts a move of both.
    place: str = ""
    #: A hash of each file or folder of data, and of each saved adapter.
    data_digests: dict[str, str]
    #: The installed version of each package that an environment comes from.
    packages: dict[str, str] = {}
    #: For each Python file that the study names, the version of each installed package that it or its helpers import.
    imported: dict[str, dict[str, str]] = {}
    #: For each model, its Hub name or a hash of its folder's listing. A change calls for a new pin.
    model_listings: dict[str, str]
    #: What `--config` changed.
    overrides: dict[str, Any]
    #: Whether this is the copy that a controller has made for its jobs.
    is_frozen: bool = False
    #: Whether `grpoflow debug` runs it, which keeps episodes in the one process.
    is_debugged: bool = False
    #: About settings that do not stop the study.
    warnings: list[str] = []

    @property
    def runs(self) -> list[tuple[str, int]]:
        """Every arm and seed that the study may need. `store.rounds.planned_runs` gives those that it does."""
        tuning = self.with_parents((arm, seed) for arm in self.sweeps for seed in self.tuning_seeds)
        return [
            (arm, seed)
            for arm in self.arms
            for seed in (*self.seeds, *self.tuning_seeds)
            if seed in self.seeds or (arm, seed) in tuning
        ]

    @property
    def has_rounds(self) -> bool:
        """Whether the results of some runs decide which others there are."""
        return bool(self.looks or self.tuning_seeds)

    @property
    def first_seeds(self) -> list[int]:
        """The seeds that every arm which is compared gets."""
        return self.seeds[: self.looks[0]] if self.looks else self.seeds

    def seeds_of(self, arm: str) -> list[int]:
        """The seeds of an arm's `runs`."""
        return [seed for name, seed in self.runs if name == arm] if self.tuning_seeds else self.seeds

    def with_parents(self, runs: Iterable[tuple[str, int]]) -> set[tuple[str, int]]:
        """These runs, and all that they start from."""
        found = set(runs)
        parents = {(parent, seed) for name, seed in found for parent in self.parents(name)}
        return found | self.with_parents(parents) if parents else found

    @property
    def api_judges(self) -> list[ApiJudgeConfig]:
        """Every API judge of training and evaluation."""
        return [judge for arm in self.arms.values() for judge in api_judges(arm)]

    @property
    def prices(self) -> dict[tuple[str, str], tuple[float, float, float]]:
        """Today's prices by source and model. They win over those that the ledger noted at the time."""
        return {(judge.source, judge.model): judge.prices for judge in self.api_judges if judge.prices}

    @property
    def secrets(self) -> set[str]:
        """Every environment variable that holds one of the study's keys."""
        return {
            name
            for arm in self.arms.values()
            for stage in ("train", "sample", "score")
            for name in job_secrets(arm, stage)
        }

    def arm(self, name: str) -> Arm:
        """The arm that a user named."""
        if name not in self.arms:
            raise UserError(f"{self.source}: arms: no arm {name!r}; {suggest(name, self.arms)}")
        return self.arms[name]

    def declared_files(self, files: Iterable[str]) -> dict[str, str]:
        """A hash of each file that an arm's `files` stands for, by its path from the working directory."""
        return {path: value for name in files for path, value in self.files[name].items()}

    def scripts(self, arm: Arm) -> list[str]:
        """Those of the files that an arm's command names which were there when the study was read."""
        return [name for name in scripts_of(arm.command or []) if name in self.files]

    def command_files(self, arm: Arm) -> dict[str, str]:
        """A hash of each file that an arm's command is known to read."""
        return self.declared_files([*arm.files, *self.scripts(arm)])

    def dependencies(self, file: str, files: Iterable[str]) -> dict[str, str]:
        """A hash of everything that a Python file is known to import, or to read in an arm that declares `files`."""
        declared = {f"files: {path}": value for path, value in self.declared_files(files).items()}
        return self.helpers.get(file, {}) | declared

    def code_id(self, target: str, files: Iterable[str]) -> str:
        """A hash of what `file.py:name` can reach in its file, of the modules that the file imports, and of `files`."""
        file, _, name = target.rpartition(":")
        sources = {digest(text): text for text in self.code.values()}
        helpers = {label: reach(sources[own]) for label, own in self.helpers.get(file, {}).items() if own in sources}
        # A module that imports the file in turn may use any of its names.
        lines = (line for text in helpers.values() for line in text.splitlines() if "import" in line)
        is_imported = any(Path(file).stem in re.findall(r"\w+", line) for line in lines)
        return digest(reach(self.code[file], None if is_imported else name), self.dependencies(file, files) | helpers)

    def rubric_of(self, judge: ApiJudgeConfig) -> str:
        """The text of a judge's rubric."""
        return self.rubrics[judge.rubric or SHIPPED]

    def weights_of(self, judge: EmbeddedJudgeConfig) -> JudgeWeights:
        """The content of a judge's weights file."""
        return self.judge_weights[judge.weights or SHIPPED]

    def judge_models(self, judge: JudgeConfig) -> list[str]:
        """The pretrained models that a judge runs."""
        return [] if isinstance(judge, ApiJudgeConfig) else list(self.weights_of(judge).models.values())

    def sets_scale(self, setup: Setup) -> bool:
        """Whether a setup's judge takes its scale from the completions of an untrained model."""
        judge = setup.judge
        return setup.uses_judge and isinstance(judge, EmbeddedJudgeConfig) and self.weights_of(judge).center is None

    def tau(self, setup: Setup) -> float | None:
        """`reward.tau`, or None if it matters and only the judge's scores of the untrained model can tell it."""
        reward = setup.reward
        is_open = setup.uses_judge and (reward.deviation or reward.coverage) and not self.sets_scale(setup)
        return reward.tau if is_open or reward.tau is not None else MIDDLE_SCORE

    def anchor_of(self, scorer: Setup) -> Setup:
        """The setup whose untrained model sets a scorer's scale in evaluation: one for all the arms compared."""
        anchor = Setup.measuring(self.arms[scorer.eval.anchor]) if scorer.eval.anchor in self.arms else scorer
        alike = (suite for suite in anchor.suites.values() if suite.task == scorer.task)
        return next(alike, scorer) if scorer.is_suite else anchor

    def anchors(self, arm: str) -> list[Setup]:
        """The `anchor_of` each of an arm's scorers that needs one."""
        return [self.anchor_of(each) for each in scorers_of(self.arms[arm])[1:] if self.sets_scale(each)]

    def scoring_models(self, setup: Setup) -> list[str]:
        """The pretrained models that score completions."""
        judges = self.judge_models(setup.judge) if setup.uses_judge else []
        gates = gate_weights().embedder if setup.has_fitted_gates else None
        others = [*judges, setup.frozen_model, *setup.task.reward_models, gates]
        return list(filter(None, [setup.embedder if setup.uses_embedder else None, *others]))

    def parents(self, arm: str) -> list[str]:
        """The arms whose results an arm starts from or is taught by."""
        return [name for name in self.arms[arm].starts.values() if name in self.arms]

    def own_steps(self, arm: str) -> int:
        """The steps that each of an arm's runs takes itself, after those that it forks from."""
        stem = self.arms[arm].fork_from
        return self.arms[arm].train.steps - (self.arms[stem].train.steps if stem else 0)

    def for_prompts(self, counts: Mapping[str, int]) -> "Study":
        """This study with `epochs` turned into `steps`, given some arms' numbers of training prompts."""
        arms = self.arms
        sized = {name: arms[name].changed({"train": arms[name].train.for_prompts(n)}) for name, n in counts.items()}
        return self.model_copy(update={"arms": arms | sized})

    def training_models(self, arm: str) -> list[str]:
        """The pretrained models that an arm trains with."""
        own = self.arms[arm]
        if own.is_external:
            return [own.model, *dict.fromkeys((own.checkpoints or {}).values())]
        return list(dict.fromkeys(filter(None, [own.model, own.teacher_model, *self.scoring_models(Setup.of(own))])))

    def models(self, arm: str) -> list[str]:
        """Every pretrained model that an arm uses, in training or evaluation."""
        scoring = (name for scorer in scorers_of(self.arms[arm]) for name in self.scoring_models(scorer))
        return list(dict.fromkeys([*self.training_models(arm), *scoring, *(each.model for each in self.anchors(arm))]))


def scripts_of(command: list[str]) -> list[str]:
    """The files of code and settings that a command may name. Any other file may be one that it writes."""
    named = [part.rpartition("=")[2] for part in command]
    modules = [name.replace(".", "/") + ".py" for flag, name in itertools.pairwise(command) if flag == "-m"]
    program = [name for name in command[:1] if "/" in name and not Path(name).is_absolute()]
    found = [*program, *(name for name in named if name.endswith((".py", ".sh", ".yaml", ".yml", ".toml"))), *modules]
    return list(dict.fromkeys(found))
