"""Tries each of the user's functions for `grpoflow check`, so that a mistake is found before a model loads."""

import itertools
from contextlib import closing

from grpoflow.algorithms.trial import try_own_functions
from grpoflow.core.records import Completion, Example
from grpoflow.environments.host import Host, problem_of
from grpoflow.errors import UserError
from grpoflow.pipeline.screening import entries_of
from grpoflow.rewards.functions import RewardFunction
from grpoflow.store.layout import Store
from grpoflow.study.plan import user_code
from grpoflow.study.reach import undefined
from grpoflow.study.setups import Setup
from grpoflow.system.usercode import load_named

_MADE_UP = ("It was not easy to say. The answer is 42.", "Once upon a time, 3 people had a good idea.\nThey kept it.")


def try_user_code(store: Store) -> None:
    """Raise `UserError` for the first fault. What needs rows is left out while the data has yet to be downloaded."""
    study = store.study
    named = dict.fromkeys(pair for arm in study.arms.values() for pair in user_code(arm))
    for key, target in named:
        file, _, name = target.rpartition(":")
        if use := undefined(study.code[file], name):
            raise UserError(f"{file}:{use.lineno}: NameError: {name} needs {use.id!r}, which the file does not define")
        if key in ("adapter.kind", "task.reward", "eval.metrics"):
            load_named(target, study.code)
    for arm in {(arm.train, tuple(arm.reward_weights.items())): arm for arm in study.arms.values()}.values():
        if arm.train.functions:
            try_own_functions(arm, study.code, _first_rows(store, Setup.of(arm), 2 * arm.train.prompts_per_step))
    setups = [setup for arm in study.arms.values() for setup in Setup.all_of(arm)]
    for setup in {(each.task.model_dump_json(), repr(each.eval.metrics)): each for each in setups}.values():
        if setup.task.has_turns:  # its rewards may read an episode's state, which cannot be made up
            _try_episode(store, setup)
        else:
            _try_rewards(store, setup, setup.task.reward_functions)
    for arm in {repr(arm.eval): arm for arm in study.arms.values() if arm.eval.metrics}.values():
        if not (measuring := Setup.measuring(arm)).task.has_turns:
            _try_rewards(store, measuring.for_metrics, list(arm.eval.metrics))


def _first_rows(store: Store, setup: Setup, count: int) -> list[Example]:
    if not all(record.exists() for record in store.downloads(setup.task)):
        return []
    return list(
        {entry.example.id: entry.example for entry in itertools.islice(entries_of(store, setup), count)}.values()
    )


def _try_rewards(store: Store, setup: Setup, targets: list[str]) -> None:
    """Each function scores one group of made-up completions for the first row."""
    for example in _first_rows(store, setup, 1) if targets else ():
        said = (Completion(text, False, tuple(range(len(text.split())))) for text in _MADE_UP)
        rows = [(example, each) for each in said]
        for target in targets:
            RewardFunction(target, store.study.code, setup, 1)(rows, 1, lambda *_: None)


def _try_episode(store: Store, setup: Setup) -> None:
    """Load the environment and the tools, and reset the first problem."""
    with closing(Host(store.study, setup)) as host:
        for example in _first_rows(store, setup, 1):
            with closing(host.open(example, problem_of(setup, example))) as session:
                session.answer()
                session.ask("close").answer()
