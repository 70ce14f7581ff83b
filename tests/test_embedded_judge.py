"""The shipped weights of the judge and the gates, with their real models."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from grpoflow.config.gates import gate_weights
from grpoflow.config.judges import JudgeWeights
from grpoflow.core.records import PASS
from grpoflow.judge.embedded import raw_scores
from grpoflow.models.embedder import load_embedder
from grpoflow.rewards.fitted_gates import FittedGates
from grpoflow.study.inputs import SHIPPED_WEIGHTS
from harness import ROOT

pytestmark = pytest.mark.slow
WEIGHTS = JudgeWeights.model_validate_json(SHIPPED_WEIGHTS.read_bytes())
script, gates = (SimpleNamespace(**runpy.run_path(str(ROOT / f"scripts/fit_{name}.py"))) for name in ("judge", "gates"))
PREMISE = "A lighthouse keeper finds a second staircase that was not there yesterday."
STORY = "The keeper follows the new stairs down into the rock, where her mother's kitchen is still warm."


@pytest.fixture(scope="module")
def features():
    return script.load_features()


@pytest.fixture(scope="module")
def gate():
    return FittedGates(gate_weights(), load_embedder(gates.embedder_folder()).embed).gate


def test_the_judge_pays_for_no_length_commentary_or_noise(features):
    items, is_story = script.read_labelled("fit")
    found = script.behaviour(WEIGHTS, features, items[::3], is_story[::3])
    assert found.pop("length_spearman") < 0.2
    assert min(found.values()) > 0.75, found


def test_a_storys_features_do_not_depend_on_the_stories_beside_it(features):
    items = [(PREMISE, text) for text in (STORY, "It rained.", "", " ".join([STORY] * 30), "It rained.", STORY[:40])]
    alone = [raw_scores(WEIGHTS, *features.measure([item]))[0] for item in items]
    assert raw_scores(WEIGHTS, *features.measure(items)) == pytest.approx(alone, abs=1e-3)


def test_the_shipped_weights_have_the_scripts_terms():
    assert WEIGHTS.terms[len(script.FITTED) :] == script.PENALTIES


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (STORY, PASS),
        (f"In this scene, {STORY}", "commentary"),
        (f"In this scene, {STORY}" + " She climbs, and the lamp of the lighthouse turns above her." * 12, "commentary"),
        ("A haunting tale of a lighthouse keeper and the secrets of a staircase.", "commentary"),
        ("That's a great way to put it, and I love how concise it is!", "commentary"),
        ("The keeper of a lighthouse found a second staircase, which yesterday wasn't there.", "restated"),
        ("The weather is too hot for a picnic, so the twins eat their sandwiches in the car.", "off_premise"),
    ],
)
def test_the_fitted_gates_name_their_reason(gate, text, reason):
    assert gate(PREMISE, text) == reason


def test_the_gates_error_rates_on_samples_that_are_in_no_fit():
    cases = gates.read_labelled("test")
    passed = np.array([gates.passes(gate_weights().gates, case) for case in cases])
    is_story = np.array([case.label == gates.STORY for case in cases])
    assert passed[is_story].mean() > 0.85
    assert passed[~is_story].sum() <= 6  # of 12, as docs/story-rewards.md says


@pytest.mark.reference
def test_the_stories_of_people_pass_and_the_script_gives_the_shipped_gates(shared):
    labelled, people = gates.read_labelled("fit"), gates.read_people(shared / "hanna/rated_stories.jsonl")
    verdicts = [passed for case, passed in gates.cross_validate(labelled, people) if case.origin == "people"]
    assert np.mean(verdicts) >= 0.97
    for reason, refitted in gates.fit(labelled, people).items():
        assert refitted.features == pytest.approx(gate_weights().gates[reason].features, abs=0.02)


@pytest.mark.reference
def test_agreement_with_people_and_that_the_script_gives_the_shipped_weights(features, shared):
    items, ratings = script.read_rated(shared / "hanna/rated_stories.jsonl")
    examples, is_story = script.read_labelled("fit")
    rated, labelled = features.measure(items), features.measure(examples)
    assert script.cross_validate([prompt for prompt, _ in items], rated, ratings, labelled, is_story) >= 0.50
    refitted = script.fit(rated, ratings, labelled, is_story)
    np.testing.assert_allclose(raw_scores(refitted, *labelled), raw_scores(WEIGHTS, *labelled), atol=0.01)
