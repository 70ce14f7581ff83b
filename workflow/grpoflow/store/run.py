"""One run's folder in the store: its step records, checkpoints and outcome.

Files here are written once and replaced only by renaming, so runs can share them as hard links.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpoflow.store.artifact import Artifact
from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.store.seals import Check, Stored
from grpoflow.store.spec import SPEC, Spec
from grpoflow.system.files import remove, share, staged
from grpoflow.system.hashing import digest, file_digests, folder_digest

log = logging.getLogger(__name__)


class Run(Artifact):
    """The runs of one `family` differ only in length or in how they save, so one can go on from another's steps."""

    @classmethod
    def at(cls, folder: Path, spec: Spec) -> "Run":
        """The run in this folder."""
        return cls(spec, folder / "run.json")

    @property
    def family(self) -> Path:
        """The folder above, whose lease a job must hold to train the run."""
        return self.folder.parent

    @property
    def steps(self) -> int:
        """The run's length."""
        return int(self.spec.settings["train.steps"])

    @property
    def outcome(self) -> Path:
        """The record of how the run ended."""
        return self.path

    @property
    def stored(self) -> Stored:
        return Stored(self.path, copied=True)

    @property
    def beginning(self) -> Stored:
        """The record of the hardware and the verifier that the run began with."""
        return Stored(self.folder / "beginning.json", copied=True)

    @property
    def tokenizer(self) -> Stored:
        """The tokenizer that is published with the result."""
        return Stored(self.folder / "tokenizer", is_sound=(self.folder / "tokenizer/tokenizer_config.json").exists)

    @property
    def output(self) -> Path:
        """The folder that an arm's `command` saves into. It outlasts a kill, so that the script can go on."""
        return self.folder / "output"

    @property
    def attempt_mark(self) -> Path:
        """Touched when a job takes the run up."""
        return self.family / f".{self.folder.name}.attempt"

    @property
    def _stored_steps(self) -> Stored:
        return Stored(self.folder / "steps")

    @property
    def notes(self) -> dict[str, Any]:
        """The notes of the stored spec, which describe the run as it began."""
        return (Spec.read(self.folder) or self.spec).notes

    def note(self, **notes: Any) -> None:
        """Write the spec, if it is not there, and add to its notes."""
        stored = Spec.read(self.folder)
        if not stored or any(stored.notes.get(name) != value for name, value in notes.items()):
            (stored or self.spec).noting(**notes).write(self.folder)

    @property
    def has_begun(self) -> bool:
        """Whether there is any work that a job would go on from."""
        return self.outcome.exists() or any(self.saved_steps())

    def can_lend_to(self, other: "Run") -> bool:
        """Whether a run of the same family would take these very steps. Not so if the user's code read the length."""
        return self.steps == other.steps or not self.notes.get("reads_length")

    def origin(self) -> dict[str, Any]:
        """The run's engine, hardware and verifier. It is empty if no record of them can be read."""
        for path in (self.outcome, self.beginning.path):
            with suppress(Damaged):
                return {"verifier": 1, **read_record(path)}
        return {}

    def checkpoint(self, step: int) -> Path:
        """The folder that holds `weights/` and, in the last two, the trainer's `state/`."""
        return self.folder / "checkpoints" / f"{step:06d}"

    def weights(self, step: int) -> Path:
        """The adapter's files after `step` steps."""
        return self.checkpoint(step) / "weights"

    def stored_weights(self, step: int) -> Stored:
        """Their seal lies outside the checkpoint, so that a deleted checkpoint's samples can still be found."""
        return Stored(
            self.weights(step), sealed_as=self.checkpoint(step), is_sound=lambda: self._matches(step, "weights")
        )

    def trainer_state(self, step: int) -> Path:
        """The optimiser's and the trainer's files after `step` steps."""
        return self.checkpoint(step) / "state"

    def weights_digest(self, step: int) -> str:
        """A hash of a checkpoint's weights, as they were saved."""
        sealed = self.stored_weights(step).digest()
        return sealed or str(read_record(self.checkpoint(step) / "checkpoint.json")["weights"])

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        return sorted(int(path.name) for path in self.folder.glob("checkpoints/[0-9]*"))

    def save(self, step: int, write: Callable[[Path, Path], None], kept_every: int) -> None:
        """Add a checkpoint, which `write(weights, state)` fills, then thin the older ones."""
        with staged(self.checkpoint(step)) as draft:
            weights, state = draft / "weights", draft / "state"
            for part in (weights, state):
                part.mkdir(parents=True)
            write(weights, state)
            digests = file_digests(weights)
            write_record(draft / "checkpoint.json", {"weights": digest(digests), "state": folder_digest(state)})
            remove(self.stored_weights(step).seal)
        self.stored_weights(step).record(digests)
        for old in self.saved_steps()[:-2]:
            if old % kept_every:
                self._discard(old)
            else:
                remove(self.trainer_state(old))

    def step_file(self, step: int) -> Path:
        """The record of one optimiser step and its rollouts."""
        return self.folder / "steps" / f"{step:06d}.json"

    def write_step(
        self,
        step: int,
        metrics: dict[str, Any],
        rollouts: list[dict[str, Any]],
        norms: dict[str, list[float | None]],
        solved: Collection[str],
    ) -> None:
        """Store a step's rows of `steps`, `rollouts` and `adapter_norms`, and the prompts that it retired."""
        retired = {"retired": sorted(solved)} if solved else {}
        write_record(self.step_file(step), {"figures": metrics, "rollouts": rollouts, "norms": norms, **retired})

    def history(self, last: int, first: int = 1) -> list[dict[str, Any]]:
        """The metrics of steps `first` to `last`, which the stored format calls `figures`."""
        return [read_record(self.step_file(step))["figures"] for step in range(first, last + 1)]

    def retired(self, last: int) -> frozenset[str]:
        """The ids of the prompts that steps 1 to `last` retired."""
        return frozenset().union(*(read_record(self.step_file(step)).get("retired", ()) for step in range(1, last + 1)))

    def steps_done(self) -> int:
        """How many steps have a record."""
        return sum(1 for _ in self.folder.glob("steps/[0-9]*.json"))

    def finish(self, outcome: dict[str, Any]) -> None:
        """Seal the step records, and write the outcome, which is what marks the run as ended."""
        self._stored_steps.record()
        self.stored.write_record(outcome, indent=2)

    def damage(self, check: Check) -> list[Path]:
        """What is lost of an ended run's records, tokenizer and final weights."""
        if found := self.stored.damage(check):
            return found
        outcome = read_record(self.outcome)
        parts = [self.beginning, self.tokenizer, self.stored_weights(outcome["final_step"])]
        if self.steps_done() < outcome["steps"]:
            found = [path for path in map(self.step_file, range(1, outcome["steps"] + 1)) if not path.exists()]
        elif outcome["steps"]:
            parts.append(self._stored_steps)
        return found + [path for part in parts for path in part.damage(check)]

    def state_damage(self, check: Check) -> list[Path]:
        """The trainer's state at the last step, if it is lost."""
        state = self.trainer_state(self.steps)
        return [] if state.is_dir() and (check < Check.PLANNING or self._matches(self.steps, "state")) else [state]

    def restore(self, *published: Path) -> None:
        """Mend what can be copied back: the records from their seals, and the result from `published` folders."""
        self.beginning.restore()
        if self.stored.restore():
            self.tokenizer.restore(*published)
            self.stored_weights(read_record(self.outcome)["final_step"]).restore(*published)

    def reopen(self) -> None:
        """Turn a damaged run back into one that has not ended, for `resume` to pick up."""
        with suppress(Damaged):
            final = read_record(self.outcome)["final_step"]
            if final and self.stored_weights(final).damage(Check.CHANGED):
                # A run that was stopped has later checkpoints, and resuming from those would not bring this one back.
                for step in (step for step in self.saved_steps() if step >= final):
                    self._discard(step)
        remove(self.stored.seal)
        remove(self.outcome)

    def resume(self, lenders: Iterable["Run"], first_gap: Callable[["Run"], int | None], with_state: bool) -> int:
        """Go back to the newest sound checkpoint, another run's if that is further on, and return its step.

        `lenders` have the same weights at every step. `first_gap` gives a run's first step whose checkpoint is needed
        and lost, since training must pass that step again. If `with_state`, even the last step must have its state.
        """
        for draft in list(self.family.rglob(".*.draft")):
            remove(draft)
        runs = [self, *(run for run in lenders if run.folder != self.folder)]
        starts = [
            (run._newest_usable(self.steps, first_gap(run), with_state), run.folder == self.folder, run) for run in runs
        ]
        start, own, donor = max(starts, key=lambda found: found[:2])
        if start < self.steps and not self.stored_weights(self.steps).damage(Check.CHANGED):
            kept = self.set_aside(self.weights(self.steps))
            log.warning("the weights that step %d had before are kept in %s", self.steps, kept)
        if start and not own:
            log.info("taking the first %d steps from the run of %d", start, donor.steps)
            spec = Spec.read(self.folder) or self.spec
            with staged(self.folder) as draft:
                ignored = shutil.ignore_patterns(self.outcome.name, self.stored.seal.name, SPEC, ".*.draft")
                shutil.copytree(donor.folder, draft, copy_function=share, ignore=ignored)
                spec.noting(reads_length=donor.notes.get("reads_length", False)).write(draft)
        sealed = (int(path.stem[1:]) for path in self.folder.glob("checkpoints/.[0-9]*.seal"))
        for step in {*self.saved_steps(), *sealed}:
            if step > start:
                self._discard(step)
        for path in list(self.folder.glob("steps/[0-9]*")):
            if int(path.stem) > start:
                remove(path)
        remove(self._stored_steps.seal)
        remove(self.stored.seal)
        return start

    def set_aside(self, result: Path) -> Path:
        """Keep a sound result that is about to be trained again, since a GPU need not reproduce it. Returns where."""
        kept = self.family.parents[1] / "replaced" / f"{self.spec.key}-{result.name}"
        with staged(kept) as draft:
            share(result, draft)
        return kept

    def _discard(self, step: int) -> None:
        remove(self.stored_weights(step).seal)
        remove(self.checkpoint(step))

    def _newest_usable(self, goal: int, gap: int | None, with_state: bool) -> int:
        last = min(goal, goal if gap is None else gap - 1, max(self.saved_steps(), default=0))
        last = self._sound_steps(last)
        for step in reversed(self.saved_steps()):
            is_end = step == goal and not with_state
            if 0 < step <= last and (is_end or self.trainer_state(step).is_dir()):
                if not self.stored_weights(step).damage(Check.BYTES) and (is_end or self._matches(step, "state")):
                    return step
                log.warning("%s is damaged; going back to the one before", self.checkpoint(step))
        return 0

    def _sound_steps(self, last: int) -> int:
        """How many of the first `last` step records are sound, counting up to the first that is not."""
        damaged = set(self._stored_steps.damage(Check.CHANGED)) if self._stored_steps.entries() else set()
        for step in range(1, last + 1):
            with suppress(Damaged):
                if self.step_file(step) not in damaged and read_record(self.step_file(step)):
                    continue
            log.warning("%s is damaged; going back to a checkpoint before it", self.step_file(step))
            return step - 1
        return last

    def _matches(self, step: int, part: str) -> bool:
        """Whether a checkpoint's `weights` or `state` has the hash in its record."""
        with suppress(Damaged):
            saved = read_record(self.checkpoint(step) / "checkpoint.json")
            return bool(saved.get(part) == folder_digest(self.checkpoint(step) / part))
        return False
