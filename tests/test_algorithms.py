"""Estimators, averaging, batch selection and the user's own functions, as plain calls."""

import itertools
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpoflow.algorithms.advantages import advantages
from grpoflow.algorithms.averaging import token_weights
from grpoflow.algorithms.estimators import pass_at_k
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.selection import Algorithm
from grpoflow.algorithms.trial import try_own_functions
from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Batch, Example, Group, GroupScore, RolloutGroup, Trajectory
from grpoflow.errors import UserError
from grpoflow.train.schedule import PromptSchedule

TWO_GROUPS = [[1, 0, 0, 0], [1, 1, 1, 0]]
CENTRING = ("gdpo", "grpo", "dr_grpo", "rloo", "reinforce_pp", "lite_ppo", "maxrl")


def arm_with(reward=None, **train):
    task = {"kind": "custom", "data": "unused", "reward": "r.py:right"}
    train = {"group_size": 4, **train}
    return Arm.model_validate({"model": "m", "task": task, "reward": reward or {}, "train": train})


def score_of(rewards, **channels):
    arrays = {name: np.array(values, dtype=float) for name, values in {"right": rewards, **channels}.items()}
    return GroupScore(arrays, {}, [PASS] * len(rewards), {})


def estimated(advantage, rewards):
    return advantages(list(map(score_of, rewards)), arm_with(advantage=advantage)).reshape(len(rewards), -1)


def selected(arm, scores, batch=None, examples=None, code=""):
    rows = [Trajectory((0,) * (1 + n), (False, *[True] * n), (0.0,) * n, 0) for n in (1, 2, 3, 4)]
    examples = examples or [Example(str(index), "") for index in range(len(scores))]
    groups = [RolloutGroup(Group(example, []), rows) for example in examples]
    return Algorithm(OwnFunctions(arm, 42, {"mine.py": code})).select(batch or Batch(1), groups, scores)


@pytest.mark.parametrize(
    ("advantage", "values"),
    [
        ("grpo", (1.4997, -0.4999, 0.4999, -1.4997)),
        ("dr_grpo", (0.75, -0.25, 0.25, -0.75)),
        ("rloo", (1, -0.3333, 0.3333, -1)),
        ("reinforce_pp", (1.6198, -0.5399, 0.5399, -1.6198)),
        ("lite_ppo", (1.4029, -0.4676, 0.4676, -1.4029)),
        ("maxrl", (3, -1, 0.3333, -1)),
        ({"kind": "pass_at_k", "k": 2}, (1, -0.3333, 0, 0)),
        ("raft", (1, 0, 1, 0)),
    ],
    ids=str,
)
def test_each_estimator_gives_the_worked_values(advantage, values):
    """`values` are those of a right and a wrong answer in the first group, and then in the second."""
    expected = [[values[0], *[values[1]] * 3], [*[values[2]] * 3, values[3]]]
    np.testing.assert_allclose(estimated(advantage, TWO_GROUPS), expected, atol=5e-5)


@pytest.mark.parametrize("size", [2, 5, 7])
def test_pass_at_k_is_the_mean_standardised_best_reward_of_the_subsets_that_hold_an_answer(size):
    for k, right in itertools.product(range(1, size), range(size + 1)):
        rewards = (np.arange(size) < right).astype(float)
        subsets = list(itertools.combinations(range(size), k))
        best = np.array([rewards[list(subset)].max() for subset in subsets])
        standardised = (best - best.mean()) / (best.std() or 1)
        expected = [standardised[[row in subset for subset in subsets]].mean() for row in range(size)]
        np.testing.assert_allclose(pass_at_k(rewards[None], k)[0], expected, atol=1e-9)


@given(st.sampled_from(CENTRING), st.floats(0, 1), st.integers(0, 2**32))
def test_a_tied_group_among_others_has_advantages_of_exactly_zero(advantage, tie, seed):
    others = np.random.default_rng(seed).random((2, 7))
    assert not estimated(advantage, [*others, [tie] * 7])[-1].any()


@pytest.mark.parametrize("advantage", [*CENTRING, "raft", {"kind": "pass_at_k", "k": 2}], ids=str)
def test_a_row_without_a_verdict_changes_no_other_rows_advantage(advantage):
    found = estimated(advantage, [[*group, np.nan] for group in TWO_GROUPS])
    np.testing.assert_allclose(found[:, :-1], estimated(advantage, TWO_GROUPS))
    assert np.isnan(found[:, -1]).all()


@pytest.mark.parametrize(("advantage", "needed"), [("maxrl", "between 0 and 1"), ("raft", "of 0 or 1")])
def test_an_estimator_refuses_rewards_outside_its_range(advantage, needed):
    with pytest.raises(UserError, match=f"{advantage} needs rewards {needed}, and a completion got 1.5"):
        estimated(advantage, [[1.5, 0, 0, 1]])


@pytest.mark.parametrize(
    ("averaging", "weights"),
    [
        ("tokens", [1 / 10, 1 / 10, 1 / 10, 0]),
        ("completions", [1 / 4, 1 / 12, 1 / 24, 0]),
        ("prompts", [1 / 8, 1 / 8, 1 / 12, 0]),
        ("max_tokens", [1 / 32, 1 / 32, 1 / 32, 0]),
    ],
)
def test_averaging(averaging, weights):
    """Two prompts, with completions of 1 and 3 tokens, and of 6 and a masked one, under a limit of 8."""
    np.testing.assert_allclose(token_weights(averaging, [1, 3, 6, 0], [0, 0, 1, 1], 4, 8), weights)


def test_a_dropped_group_counts_in_no_batch_statistic_and_a_length_penalty_does_not_untie_it():
    arm = arm_with({"overlong": 1}, advantage="reinforce_pp", drop_tied=True)
    scores = [score_of(rewards, overlong=[0] * 4) for rewards in TWO_GROUPS]
    batch = selected(arm, [score_of([0] * 4, overlong=[0, 0, -0.5, -1]), *scores])
    assert [group.dropped for group in batch.groups] == [True, False, False]
    np.testing.assert_allclose([group.advantages[0] for group in batch.groups], [0, 1.6198, 0.5399], atol=5e-5)


@pytest.mark.parametrize(("tied_rounds", "asked", "kept"), [(0, [3], 3), (2, [3, 2, 2], 3), (9, [3, 2, 2, 2], 1)])
def test_a_refill_samples_the_missing_prompts_up_to_its_limit(tied_rounds, asked, kept):
    """The first prompt is never tied. The others are, for so many rounds."""
    arm = arm_with(prompts_per_step=3, drop_tied=True, max_refills=3)
    schedule = PromptSchedule([Example(str(index), "") for index in range(20)], 42, arm.train)
    batch, rounds = Batch(1), []
    while not schedule.is_full(batch):
        prompts = schedule.prompts(batch, frozenset())
        tied = [batch.rounds < tied_rounds and bool(batch.rounds or index) for index in range(len(prompts))]
        batch = selected(arm, [score_of([flag, 1, 1, 1]) for flag in tied], batch, prompts)
        rounds.append(prompts)
    assert (list(map(len, rounds)), len(batch.kept)) == (asked, kept)
    assert len({example.id for prompts in rounds for example in prompts}) == sum(asked)


def test_a_solved_prompt_is_retired_and_returns_only_when_no_other_is_left():
    arm = arm_with(prompts_per_step=3, retire_at=0.75)
    assert selected(arm, list(map(score_of, TWO_GROUPS))).solved == {"1"}
    schedule = PromptSchedule([Example(name, "") for name in "abcdef"], 42, arm.train)
    for step in range(1, 7):
        assert {example.id for example in schedule.prompts(Batch(step), frozenset("abc"))} == set("def")
        assert {example.id for example in schedule.prompts(Batch(step), frozenset("abcd"))} > set("ef")


def test_a_placebo_learns_from_a_fair_seeded_coin_whatever_the_reward():
    arm = arm_with(placebo=True, advantage="raft")
    first, second = (
        np.array([group.advantages for group in selected(arm, [score_of(rewards)] * 100).groups])
        for rewards in TWO_GROUPS
    )
    assert (first == second).all()
    assert first.mean(axis=0) == pytest.approx([0.5] * 4, abs=0.15)


def test_the_users_advantage_gets_its_keywords_and_stands_as_it_was_returned():
    code = (
        "def f(rewards, channels, lengths, step, **kw):\n    return rewards + 10 * lengths + step + channels['right']"
    )
    batch = selected(arm_with(advantage="mine.py:f"), list(map(score_of, TWO_GROUPS)), Batch(7), code=code)
    assert [group.advantages.tolist() for group in batch.groups] == [[19, 27, 37, 47], [19, 29, 39, 47]]


@pytest.mark.parametrize(
    ("setting", "body", "message"),
    [
        ("advantage", "rewards.mean(axis=1)", r"returned the shape \[2\], not the shape of rewards, \[2, 4\]"),
        ("advantage", "None", "returned None"),
        (
            "advantage",
            "(rewards - 0.5) / rewards.std(axis=1, keepdims=True) * 0",
            r"NaN for a group with the rewards \[0",
        ),
        ("advantage", "rewards.center()", r"raised AttributeError.*\(mine.py:2\)"),
        ("loss_type", "-(logprobs * advantages).mean()", r"returned the shape \[\], not the shape of logprobs"),
        ("loss_type", "-logprobs.detach() * advantages", "detached from logprobs"),
        ("loss_type", "-kw['entropy']", "detached from logprobs"),
        ("loss_type", "logprobs.log()", "returned NaN"),
        ("loss_type", "(logprobs - old_logprobs).abs().sqrt()", "a gradient that is NaN or infinite"),
        ("loss_type", "0.0", "not a tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_faulty_function_is_named_on_a_made_up_batch(setting, body, message):
    parameters = "rewards" if setting == "advantage" else "logprobs, old_logprobs, advantages, mask"
    with pytest.raises(UserError, match=f"train.{setting}, on a made-up batch: mine.py:f .*{message}"):
        try_own_functions(
            arm_with(**{setting: "mine.py:f"}), {"mine.py": f"def f({parameters}, **kw):\n    return {body}"}
        )


def test_a_gradient_of_zero_only_warns(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grpoflow"), "handlers", [caplog.handler])
    code = {"mine.py": "def a(rewards): return 0 * rewards\ndef l(logprobs): return 0 * logprobs"}
    try_own_functions(arm_with(advantage="mine.py:a", loss_type="mine.py:l"), code)
    assert "train.advantage: mine.py:a gives a gradient of zero" in caplog.text
    assert "train.loss_type: mine.py:l gives a gradient of zero" in caplog.text
