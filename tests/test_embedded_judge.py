"""The shipped weights, with their real embedder and language model."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import spearmanr, ttest_rel

from grpoflow.config.judges import JudgeWeights
from grpoflow.judge.embedded import scores
from grpoflow.judge.features import Features
from grpoflow.models.fetch import fetch
from grpoflow.study.inputs import SHIPPED_WEIGHTS
from harness import ROOT

pytestmark = pytest.mark.slow
WEIGHTS = JudgeWeights.model_validate_json(SHIPPED_WEIGHTS.read_bytes())
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/fit_judge.py")))
STORIES = script.read_reference(ROOT / "scripts/judge_reference.jsonl")


@pytest.fixture(scope="module")
def features():
    return Features(fetch(WEIGHTS.embedder), fetch(WEIGHTS.language_model))


@pytest.fixture(scope="module")
def reference(features):
    return features.measure(STORIES)


def doubled(words):
    return words * 2


@pytest.mark.parametrize("spoil", [script.shuffled, script.looped, doubled])
def test_a_story_beats_its_spoiled_copy(features, reference, spoil):
    assert script.preference(WEIGHTS, features, STORIES[::5], scores(WEIGHTS, *reference)[::5], spoil) >= 0.9


def test_cutting_a_story_short_loses(features, reference):
    halves = [(prompt, " ".join(script.halved(story.split()))) for prompt, story in STORIES[::2]]
    whole, cut = scores(WEIGHTS, *reference)[::2], scores(WEIGHTS, *features.measure(halves))
    assert ttest_rel(whole, cut, alternative="greater").pvalue < 1e-6


def test_a_storys_surprisal_does_not_depend_on_the_stories_beside_it(features):
    prompt, story = STORIES[0]
    items = [(prompt, text) for text in (story, "It rained.", "", " ".join([story] * 8), "It rained.", story[:40])]
    alone = [features.measure([item])[1]["surprisal"][0] for item in items]
    assert features.measure(items)[1]["surprisal"] == pytest.approx(alone, abs=1e-4)


def test_the_policys_stories_spread_over_the_scale_and_shortness_does_not_pay(reference):
    low, middle, high = np.percentile(scores(WEIGHTS, *reference), [10, 50, 90])
    assert low < 3 < 4.5 < middle < 5.5 < 7 < high
    assert 0 <= spearmanr(scores(WEIGHTS, *reference), reference[1]["length"]).statistic < 0.4


def test_the_shipped_weights_have_the_scripts_terms():
    assert WEIGHTS.terms[len(script.FITTED) : -1] == script.PENALTIES


@pytest.mark.reference
def test_agreement_with_people_and_that_the_script_gives_the_shipped_weights(features, reference, shared):
    items, ratings = script.read_rated(shared / "hanna/rated_stories.jsonl")
    rated = features.measure(items)
    assert script.cross_validate([prompt for prompt, _ in items], rated, ratings, reference) >= 0.40
    refitted = script.fit(rated, ratings, reference)
    np.testing.assert_allclose(scores(refitted, *reference), scores(WEIGHTS, *reference), atol=0.02)
