"""Fit the story gates, and print their error rates.

    python scripts/fit_gates.py HANNA

`story_labels.jsonl` holds completions of trained and untrained policies, each model-labelled as one of:

    story         it narrates, keeps a figure or the situation of its premise, and adds something
    commentary    it speaks about a story, is a title or a blurb, or answers as in a chat
    restated      it says the premise again
    off_premise   it narrates, and a reader could not tell that it was written for this premise

Its rows of the split `test` are in no fit. Of HANNA, only the stories that people wrote are used.
"""

import argparse
import functools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from grpoflow.config.evaluation import EMBEDDER
from grpoflow.config.gates import GATE_WEIGHTS, Gate, GateWeights
from grpoflow.core.records import PASS, Completion, Floats
from grpoflow.data.tables import read_rows
from grpoflow.models.embedder import load_embedder
from grpoflow.models.fetch import fetch
from grpoflow.rewards.fitted_gates import features, margin
from grpoflow.rewards.gates import gate

LABELS = Path(__file__).with_name("story_labels.jsonl")
CREDIT = "Fitted on model-labelled completions, and on the stories by people in HANNA (Chhun et al., MIT licence)."
STORY, FOLDS = "story", 8
FEATURES = {
    "commentary": ["points", "opens_with_craft", "craft", "narrated_length"],
    "off_premise": ["relevance", "shared", "length"],
    "restated": ["relevance", "kept", "added"],
}
#: Only commentary can be told without the premise, so only its gate weighs the embedding, magnified this much.
EMBEDDING_SCALE = 2.0
#: A story by a person counts as this many labelled ones, since a gate that fails those would punish good writing.
PEOPLE_WEIGHT = 20.0


@dataclass(frozen=True)
class Case:
    prompt: str
    text: str
    label: str
    #: `trained`, `untrained`, `people`, or `swapped` for a story that is put under another premise.
    origin: str

    @functools.cached_property
    def named(self) -> dict[str, float]:
        return features(self.prompt, self.text, embed(self.prompt), embed(self.text))


@functools.cache
def embed(text: str) -> Floats:
    return np.array(load_embedder(embedder_folder()).embed([text])[0])


@functools.cache
def embedder_folder() -> Path:
    return fetch(EMBEDDER).folder


def read_labelled(split: str) -> list[Case]:
    rows = read_rows(LABELS, ["prompt", "completion", "label", "policy", "split"])
    columns = ("prompt", "completion", "label", "policy")
    return [Case(*map(row.text, columns)) for row in rows if row.text("split") == split]


def read_people(path: Path) -> list[Case]:
    rows = read_rows(path, ["prompt", "completion", "system"])
    return [
        Case(row.text("prompt"), row.text("completion"), STORY, "people")
        for row in rows
        if row.text("system") == "Human"
    ]


def swapped(cases: list[Case]) -> list[Case]:
    """Each story under the premise of another."""
    rng, prompts = random.Random(0), sorted({case.prompt for case in cases})
    return [
        Case(rng.choice([prompt for prompt in prompts if prompt != case.prompt]), case.text, "off_premise", "swapped")
        for case in cases
        if case.label == STORY
    ]


def fit_gate(reason: str, cases: list[Case]) -> Gate:
    """Logistic regression of the cases with this label against the stories."""
    own, names = [case for case in cases if case.label in (reason, STORY)], FEATURES[reason]
    design = np.array([[case.named[name] for name in names] for case in own])
    scales = design.std(axis=0)
    design /= scales
    if reason == "commentary":
        design = np.hstack([design, EMBEDDING_SCALE * np.array([embed(case.text) for case in own])])
    weights = [PEOPLE_WEIGHT if case.origin == "people" else 2.0 if case.label == "restated" else 1.0 for case in own]
    model = LogisticRegression(max_iter=2000, tol=1e-8).fit(design, [case.label == reason for case in own], weights)
    [solved] = model.coef_
    return Gate(
        bias=round(float(model.intercept_[0]), 5),
        features=dict(zip(names, (solved[: len(names)] / scales).round(5).tolist(), strict=True)),
        embedding=(EMBEDDING_SCALE * solved[len(names) :]).round(5).tolist(),
    )


def fit(labelled: list[Case], people: list[Case]) -> dict[str, Gate]:
    cases = [*labelled, *people, *swapped(labelled), *swapped(people)]
    return {reason: fit_gate(reason, cases) for reason in FEATURES}


def passes(gates: dict[str, Gate], case: Case) -> bool:
    """Whether a case passes every gate, those that are not fitted too."""
    fitted = all(margin(each, embed(case.text), case.named) <= 0 for each in gates.values())
    return fitted and gate(Completion(case.text, False), case.prompt, 8, 1) == PASS


def rates(verdicts: list[tuple[Case, bool]]) -> dict[str, str]:
    """How many of each kind of case pass."""
    kinds: dict[str, list[bool]] = {}
    for case, passed in verdicts:
        kinds.setdefault(case.label if "trained" in case.origin else case.origin, []).append(passed)
    return {kind: f"{sum(own)} of {len(own)}" for kind, own in sorted(kinds.items())}


def cross_validate(labelled: list[Case], people: list[Case]) -> list[tuple[Case, bool]]:
    """Each case's verdict under gates whose fit never saw its prompt."""
    fold = {prompt: place % FOLDS for place, prompt in enumerate(sorted({case.prompt for case in labelled + people}))}
    verdicts = []
    for held in range(FOLDS):
        gates = fit(*([case for case in cases if fold[case.prompt] != held] for cases in (labelled, people)))
        tested = [case for case in (*labelled, *people, *swapped(people)) if fold[case.prompt] == held]
        verdicts += [(case, passes(gates, case)) for case in tested]
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hanna", type=Path)
    labelled, people = read_labelled("fit"), read_people(parser.parse_args().hanna)
    gates = fit(labelled, people)
    weights = GateWeights(format=1, credit=CREDIT, embedder=EMBEDDER, gates=gates)
    GATE_WEIGHTS.write_text(weights.model_dump_json() + "\n", encoding="utf-8")
    figures = {
        "pass, cross-validated by prompt": rates(cross_validate(labelled, people)),
        "pass, of the split test": rates([(case, passes(gates, case)) for case in read_labelled("test")]),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
