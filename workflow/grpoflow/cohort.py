"""The runs that one job takes through a stage, on one base model. A run alone is a cohort of one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from grpoflow.planning.shared import Shared
from grpoflow.store.artifact import Artifact
from grpoflow.store.layout import Store
from grpoflow.study.plan import user_code
from grpoflow.system.reads import Watch, watching
from grpoflow.system.workspace import Workspace

#: Told of a run's failure. The other runs go on unless it raises.
OnFailure = Callable[["Member", Exception], None]


def _raise(_: "Member", error: Exception) -> None:
    raise error


class Member:
    """One run of a cohort."""

    def __init__(self, store: Store, name: str, seed: int, on_failure: OnFailure) -> None:
        self.arm, self.seed, self.label = store.arm(name), seed, f"{name} seed {seed}"
        self.workspace = Workspace(self.label)
        #: Holds the run's leases, workers and engine until it ends.
        self.stack = ExitStack()
        self.is_over = False
        self.error: Exception | None = None
        self._on_failure = on_failure
        self._watch: Watch | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """A block of this run's own work, with its own modules. An exception in it ends this run alone."""
        with self.workspace.entered():
            try:
                yield
            except Exception as error:
                if error is self.error:  # it has come out of an inner block already
                    raise
                self.error, self.is_over = error, True
                try:
                    self.stack.__exit__(type(error), error, error.__traceback__)
                finally:
                    self._on_failure(self, error)

    def watch(self) -> None:
        """From now until the run ends, collect what the user's code reads."""
        store, config = self.arm.store, self.arm.config
        if user_code(config):
            starts = [self.arm.start(name, self.seed) for name in config.starts.values()]
            models = (name for name in store.study.models(self.arm.name) if Path(name).is_dir())
            covered = [store.root, store.common, *starts, *map(Path, (*store.study.code, *models))]
            watch = Watch(store.study.declared_files(config.files), store.readings.digest, covered, store.study.secrets)
            self._watch = self.stack.enter_context(watching(watch))

    def vouch_for(self, artifact: Artifact, models: Iterable[str]) -> None:
        """Before a result is stored, see that its models and files are those of its key, and list its reads."""
        for model in models:
            self.arm.store.refuse_changed_model(model)
        if self._watch:
            self._watch.require_declared()
            reads = self._watch.reads(artifact.reads())
            self.arm.store.readings.keep(reads)
            artifact.note_reads(reads)

    def end(self) -> None:
        """The run has come through the stage."""
        self.is_over = True
        self.stack.close()


class Cohort:
    """Its runs and all that they share end with its block."""

    def __init__(self, store: Store, runs: Sequence[tuple[str, int]], on_failure: OnFailure = _raise) -> None:
        self.store = store
        self.members = [Member(store, name, seed, on_failure) for name, seed in runs]
        self.shared = Shared([store.study.arms[name] for name, _ in runs])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.shared:
            for member in self.unfinished():
                with member.workspace.entered():
                    member.stack.close()

    def unfinished(self) -> list[Member]:
        """The runs that have neither come through the stage nor failed."""
        return [member for member in self.members if not member.is_over]
