"""A run's functions of the user's own: their options, their state, and the figures that they log."""

import copy
import inspect
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grpoflow.config.settings import Arm
from grpoflow.core.records import Example
from grpoflow.errors import UserError
from grpoflow.rewards.functions import columns_of
from grpoflow.rewards.user import LoggedMetrics
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import derive_seed
from grpoflow.system.usercode import call_named, check_options, load_named

#: Keywords that cost something, each with what computes it. A function gets those that it names.
OnDemand = Mapping[str, Callable[[], Any]]

_FILE, _FORMAT = "method.pickle", 1
_PLAIN = {
    "builtins": {"set", "frozenset", "list", "dict", "int", "float", "complex", "range", "bytearray"},
    "collections": {"deque", "defaultdict", "Counter", "OrderedDict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}


class _PlainUnpickler(pickle.Unpickler):
    """Builds plain values and arrays and nothing else, so that a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise pickle.UnpicklingError(f"it holds an object from {module}.{name}")
        return super().find_class(module, name)


@dataclass
class Memory:
    """What a method carries from step to step, and so is saved with each checkpoint."""

    #: The dict that the user's functions share.
    state: dict[Any, Any] = field(default_factory=dict)
    #: For a curriculum, the rewards of each group so far, by the id of its prompt.
    history: dict[str, list[list[float]]] = field(default_factory=dict)
    #: For `train.add_trajectories`, the rollouts that have been scored since it was last called.
    scored: list[dict[str, Any]] = field(default_factory=list)


class OwnFunctions:
    """Calls the functions of `TrainConfig.functions`, each by the name of its setting."""

    def __init__(self, arm: Arm, seed: int, code: Mapping[str, str]) -> None:
        self.arm, self.seed, self.memory, self.logged = arm, seed, Memory(), LoggedMetrics(Setup.of(arm))
        self._functions, self._code, self._saved = arm.train.functions, code, b""

    def target(self, key: str) -> str:
        """The function as the study names it."""
        return self._functions[key].kind

    def names(self, key: str) -> set[str]:
        """The parameters that a function names. There are none if the arm has no such function."""
        if key not in self._functions:
            return set()
        return set(inspect.signature(load_named(self.target(key), self._code)).parameters)

    def call(self, key: str, step: int, given: Mapping[str, Any], on_demand: OnDemand, occasion: int = 0) -> Any:
        """`occasion` tells a step's calls apart, so that each has other random numbers."""
        target, options, named = self.target(key), self._functions[key].options, self.names(key)
        keywords = {**given, "step": step, "state": self.memory.state, "log_metric": self.logged.log}
        on_demand = {**on_demand, "rng": lambda: np.random.default_rng(derive_seed(key, self.seed, step, occasion))}
        check_options(target, load_named(target, self._code), options, {*keywords, *on_demand})
        keywords |= {name: compute() for name, compute in on_demand.items() if name in named}
        return call_named(target, self._code, keywords | copy.deepcopy(options))

    def about(self, examples: Sequence[Example]) -> OnDemand:
        """The keywords that describe some prompts, each as a list in their order."""

        def columns() -> dict[str, list[Any]]:
            if not (Setup.of(self.arm).keeps_columns or self.arm.task.KEEPS_COLUMNS):
                raise UserError("a function of the method names `columns`; set train.keep_columns: true")
            cells = list(map(columns_of, examples))
            return {name: [own.get(name) for own in cells] for name in sorted(set().union(*cells))}

        return {"prompts": lambda: [example.prompt for example in examples], "columns": columns}

    def end_step(self) -> None:
        """Keep the memory as it is now. A job may have to save this step after the next one has begun to change it."""
        if not any(vars(self.memory).values()):
            self._saved = b""
            return
        try:
            self._saved = pickle.dumps({"format": _FORMAT, **vars(self.memory)})
            _PlainUnpickler(io.BytesIO(self._saved)).load()
        except (pickle.PickleError, AttributeError, TypeError) as error:
            advice = "keep numbers, text, lists, dicts, sets and NumPy arrays in it"
            raise UserError(f"`state` cannot be saved with a checkpoint ({error}); {advice}") from None

    def save(self, folder: Path) -> None:
        """Add the memory at the last `end_step` to a checkpoint's state."""
        if self._saved:
            (folder / _FILE).write_bytes(self._saved)

    def load(self, folder: Path) -> None:
        """Read what `save` wrote. The reward functions hold `state` already, so it is filled and not replaced."""
        if (path := folder / _FILE).exists():
            self._saved = path.read_bytes()
            record = _PlainUnpickler(io.BytesIO(self._saved)).load()
            if record["format"] != _FORMAT:
                raise UserError(f"{path}: has format {record['format']}, from a later release")
            self.memory.state.update(record["state"])
            self.memory.history, self.memory.scored = record["history"], record["scored"]
