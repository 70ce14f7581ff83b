"""The formulas of docs/story-rewards.md, against its worked group."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpoflow.algorithms.advantages import advantages
from grpoflow.config.settings import Arm
from grpoflow.core.records import Completion, Example, Group, GroupScore
from grpoflow.rewards import diversity
from grpoflow.stats.intervals import paired_interval
from grpoflow.study.setups import Setup
from grpoflow.tasks.base import Tools
from grpoflow.tasks.story import StoryTask

WORKED = np.array([[1, 0, 0], [1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]])
E1 = {"quality": 1.0, "deviation": 0.5, "coverage": 0.0}
FAILED = "failed"


def arm_with(reward, **train):
    task = {"data": "unused", "min_words": 1, "min_sentences": 0}
    reward = {"coverage_lambda": 1, **reward}
    return Arm.model_validate({"model": "m", "task": task, "reward": reward, "train": train, "eval": {"set_size": 4}})


def gdpo(groups, reward, **train):
    return advantages([GroupScore(channels, {}, [], {}) for channels in groups], arm_with(reward, **train))


def scored(qualities, embeddings=WORKED, arm=None):
    """Score a group whose stories have these qualities: a number, FAILED, or None for no verdict."""

    class Given:
        def rate(self, items, step):
            return [qualities[int(story.split()[1])] for _, story in items]

    stories = [Completion(f"Storybook {row} begins", quality == FAILED) for row, quality in enumerate(qualities)]
    task = StoryTask(
        Setup.of(arm or arm_with({})),
        Tools(Given(), lambda texts: embeddings[[int(text.split()[1]) for text in texts]], tau=5.0),
    )
    return task.score([Group(Example("id", "prompt"), stories)], 1)[0]


def close(values, expected):
    np.testing.assert_allclose(values, expected, atol=5e-5)


def test_worked_group():
    score = scored([8, 6, 7, 4, FAILED])
    close(score.values["deviation"], [0.4667, 0.4667, 0.6, 1.0, np.nan])
    close(score.values["coverage"], [0.3719, 0.3719, 0.5653, 0.6931, np.nan])
    close(score.channels["quality"], [8, 6, 7, 4, 2.2922])
    close(score.channels["deviation"], [0.4667, 0.4667, 0.6, 0.6333, 0.3790])
    close(gdpo([score.channels], E1), [0.7357, 0.0270, 0.8991, -0.0345, -1.6272])
    close(score.metrics["vendi"], 2.4751)
    assert score.metrics["gate_pass"] == pytest.approx(0.8)
    assert score.metrics["quality"] == 6.25


def test_tau_caps_only_a_poor_story_that_is_above_the_mean():
    close(scored([1, 6, 7, 5]).channels["deviation"], [0.4667, 0.4667, 0.6, 1.0])


@pytest.mark.parametrize("passing", [[7], [0], [9.9, 9.9, 9.9]])
def test_a_failure_is_strictly_lowest_when_the_rest_are_tied(passing):
    found = gdpo([scored([*passing, FAILED]).channels], E1)
    assert found[-1] < min(found[:-1]) - 0.5


def test_diversity_is_silent_with_one_passing_story():
    score = scored([7, FAILED, FAILED])
    assert score.channels["deviation"].tolist() == score.channels["coverage"].tolist() == [0, 0, 0]
    assert score.metrics["deviation"] is None


@pytest.mark.parametrize("qualities", [[FAILED] * 4, [9.9] * 7])
def test_a_tied_batch_has_advantages_of_exactly_zero(qualities):
    channels = scored(qualities, np.tile([0.6, 0.8, 0], (7, 1))).channels
    assert not gdpo([channels, channels], dict.fromkeys(E1, 1.0)).any()


def test_a_row_without_a_verdict_changes_no_other_row():
    with_gap = gdpo([scored([8, 6, 7, 4, FAILED, None]).channels], E1)
    close(with_gap, [0.7357, 0.0270, 0.8991, -0.0345, -1.6272, np.nan])


def test_min_std_keeps_a_tiny_difference_tiny():
    groups = [{"quality": np.array([0.70, 0.71])}, {"quality": np.array([0.0, 1.0])}]
    plain, floored = (gdpo(groups, {"min_std": {"quality": least}}) for least in (0.0, 0.5))
    assert plain[1] / plain[3] > 0.95
    assert floored[1] / floored[3] < 0.02


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("dr_grpo", [-1, 1, -2, 2]), ("grpo", [-0.7071, 0.7071] * 2), ("lite_ppo", [-0.5222, 0.5222, -1.0444, 1.0444])],
)
def test_summing_first(estimator, expected):
    groups = [{"quality": np.array([0.0, 2.0])}, {"quality": np.array([0.0, 4.0])}]
    np.testing.assert_allclose(gdpo(groups, {}, advantage=estimator), expected, atol=1e-4)


def test_darling_multiplies_quality_by_the_rarity_of_the_idea():
    arm = arm_with({"quality": 0, "darling": 1, "same_idea": 0.9}, advantage="dr_grpo")
    score = scored([8, 6, 7, 4], arm=arm)
    close(score.channels["darling"], [8 * 2 / 3, 4, 7, 4])
    close(advantages([score], arm), score.channels["darling"] - 61 / 12)
    close(scored([8, 6], arm=arm).channels["darling"], [0.8, 0.6])


def test_the_shuffled_control_deals_out_the_same_values():
    vectors = np.random.default_rng(0).normal(size=(8, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    plain, control = (scored([7] * 7 + [FAILED], vectors, arm_with(E1 | {"shuffle": on})) for on in (False, True))
    assert control.channels["deviation"].tolist() != plain.channels["deviation"].tolist()
    close(sorted(control.channels["deviation"][:7]), sorted(plain.channels["deviation"][:7]))
    close(control.values["deviation"], plain.values["deviation"])
    assert control.channels["deviation"].argmin() == 7


def test_set_measures_use_a_fixed_number_of_stories():
    more = np.vstack([WORKED, [[0, 1, 0]]])
    close(scored([8, 6, 7, 4, 5], more).metrics["vendi"], 2.4751)
    assert scored([8, 6, 7, FAILED]).metrics["vendi"] is None
    assert diversity.distinct([["a", "b", "c"], ["a", "b", "d"]], 2) == 0.75


@given(st.integers(0, 2**32), st.integers(2, 8), st.floats(0.01, 2))
def test_coverage_is_the_drop_in_log_determinant(seed, size, ridge):
    vectors = np.random.default_rng(seed).normal(size=(size, 5))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def logdet(rows):
        return np.linalg.slogdet(rows @ rows.T + ridge * np.eye(len(rows)))[1]

    close(diversity.coverage(vectors, ridge), [logdet(vectors) - logdet(np.delete(vectors, i, 0)) for i in range(size)])


@given(st.lists(st.one_of(st.floats(0, 10), st.just(FAILED)), min_size=2, max_size=4))
def test_no_failed_story_beats_a_passing_one(qualities):
    found = gdpo([scored(qualities).channels], E1)
    failed = np.array([quality == FAILED for quality in qualities])
    assert found[failed].max(initial=-np.inf) < found[~failed].min(initial=np.inf)


def test_worked_interval():
    interval = paired_interval(np.array([[0.1, 0.3, 0.2, 0], [0.2, 0.5, 0.1, 0.2], [0, 0.2, 0.1, 0.1]]))
    close([interval.estimate, interval.se, interval.low, interval.high], [0.1667, 0.0714, -0.0939, 0.4272])
    assert interval.df == pytest.approx(4.993, abs=1e-3)


def test_interval_with_few_seeds_or_prompts():
    one_seed = paired_interval(np.array([[1.0, np.nan, 3.0]]))
    assert (one_seed.estimate, one_seed.se, one_seed.df, one_seed.prompts) == (2, 1, 1, 2)
    assert paired_interval(np.array([[1.0]])).low is None
    assert paired_interval(np.array([[np.nan]])) is None
    assert paired_interval(np.zeros((3, 4))).high == 0
