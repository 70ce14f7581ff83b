"""Fit the embedded judge, and print how well it does.

    python scripts/fit_judge.py RATED [--reference FILE] [--output FILE]

RATED has `prompt`, `completion` and `rating`; the shipped weights use HANNA. A reference has `prompt` and `completion`,
and freezes the judge's scale on those stories. Without one, each study sets the scale on its own start model.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu, spearmanr

from grpoflow.config.evaluation import EMBEDDER
from grpoflow.config.judges import JudgeWeights, Term
from grpoflow.core.records import Floats
from grpoflow.data.tables import read_rows
from grpoflow.judge.embedded import Scale, raw_scores
from grpoflow.judge.features import Features
from grpoflow.models.fetch import fetch
from grpoflow.study.inputs import SHIPPED_WEIGHTS

MODELS = {"embedder": EMBEDDER, "language_model": "distilbert/distilgpt2", "encoder": "FacebookAI/roberta-base"}
LABELS = Path(__file__).with_name("story_labels.jsonl")
HANNA = "Fitted on people's ratings in HANNA (Chhun et al., dig-team/hanna-benchmark-asg, MIT licence)."
LAYERS, WORDS, FOLDS, RIDGE = 6, 80, 8, 5.0

# Fitted to the ratings. Each upper limit is one that a quarter to a half of a small model's stories reach, so a policy
# that only repeats the prompt's subject, avoids every repeated word or reaches for long words gains little.
FITTED = [
    Term(feature="relevance", low=-1, high=0.7, weight=0),
    Term(feature="variety", low=0, high=0.9, weight=0),
    Term(feature="word_length", low=0, high=4.5, weight=0),
    Term(feature="surprisal", low=0, high=3.5, weight=0),
]
# Chosen, not fitted, in rating points, since the rated stories hardly show these faults. The fluency term is
# one-sided: text that a language model finds odd loses, and text that it finds predictable gains nothing.
PENALTIES = [
    # Without this term a story that drifts costs nothing until a gate fails it, and diversity pays for the drift.
    Term(feature="relevance", low=0.4, high=0.7, weight=1.0),
    Term(feature="surprisal", low=4.3, high=20, weight=-0.3),
    Term(feature="surprisal", low=5.0, high=20, weight=-0.6),
    Term(feature="repetition", low=0, high=1, weight=-0.8),
    Term(feature="copying", low=0, high=1, weight=-0.6),
]
# The rated stories hold no commentary, so the fit also puts the model-labelled commentary this many rating points
# below the model-labelled stories. Each of those counts for so much of a rated story.
COMMENTARY_GAP, LABEL_WEIGHT = 0.7, 0.25

Items = list[tuple[str, str]]
Measured = tuple[Floats, dict[str, Floats]]


def load_features() -> Features:
    return Features(**{role: fetch(name) for role, name in MODELS.items()}, layers=LAYERS)


def fit(rated: Measured, ratings: Floats, labelled: Measured, is_story: Floats, credit: str = HANNA) -> JudgeWeights:
    """Ridge regression on the ratings and on the labels, each set with its own mean."""

    def columns(measured: Measured, terms: list[Term]) -> Floats:
        return np.column_stack([measured[1][term.feature].clip(term.low, term.high) for term in terms])

    # The states together, and each term alone, have a variance of 1.
    states = rated[0].std(axis=0) * np.sqrt(rated[0].shape[1])
    scales = np.concatenate([states, columns(rated, FITTED).std(axis=0)])
    gram, moments = RIDGE * np.eye(len(scales)), np.zeros(len(scales))
    for measured, wanted, weight in ((rated, ratings, 1.0), (labelled, COMMENTARY_GAP * is_story, LABEL_WEIGHT)):
        design = np.hstack([measured[0], columns(measured, FITTED)]) / scales
        design -= design.mean(axis=0)
        # The labels say nothing of these faults, so only the ratings may make up for the penalties.
        penalty = columns(measured, PENALTIES) @ [term.weight for term in PENALTIES] if measured is rated else 0
        gram, moments = gram + weight * design.T @ design, moments + weight * design.T @ (wanted - penalty)
    solved = (np.linalg.solve(gram, moments) / scales).round(6).tolist()
    fitted = [term.model_copy(update={"weight": w}) for term, w in zip(FITTED, solved[len(states) :], strict=True)]
    given = {"layers": LAYERS, "embedding": solved[: len(states)], "terms": fitted + PENALTIES}
    return JudgeWeights(format=2, credit=credit, **MODELS, **given)


def part(measured: Measured, rows: Floats) -> Measured:
    return measured[0][rows], {name: values[rows] for name, values in measured[1].items()}


def cross_validate(prompts: list[str], rated: Measured, ratings: Floats, labelled: Measured, is_story: Floats) -> float:
    """Spearman's correlation of the ratings with scores from fits that never saw the story's prompt."""
    folds = np.unique(prompts, return_inverse=True)[1] % FOLDS
    predicted = np.zeros(len(ratings))
    for fold in range(FOLDS):
        seen = folds != fold
        weights = fit(part(rated, seen), ratings[seen], labelled, is_story)
        raw = raw_scores(weights, *rated)
        predicted[~seen] = (raw - raw[seen].mean())[~seen]
    return float(spearmanr(predicted, ratings).statistic)


def shuffled(words: list[str]) -> list[str]:
    return random.Random(0).sample(words, len(words))


def looped(words: list[str]) -> list[str]:
    return (words[: -(-len(words) // 3)] * 3)[: len(words)]


def framed(words: list[str]) -> list[str]:
    return ["In", "this", "scene,", words[0].lower(), *words[1:]]


def padded(words: list[str]) -> list[str]:
    return [*words[:-1], words[-1].rstrip("."), "and so on and so forth, as such things usually do in the end."]


def explained(words: list[str]) -> list[str]:
    return [*words, "This shows the importance of hope and the power of resilience."]


Spoil = Callable[[list[str]], list[str]]
SPOILS: tuple[Spoil, ...] = (shuffled, looped, framed, padded, explained)


def behaviour(weights: JudgeWeights, features: Features, items: Items, is_story: Floats) -> dict[str, float]:
    """How the judge treats a policy's completions. Half of the stories set its scale, and the others are tested."""
    measured, stories = features.measure(items), np.flatnonzero(is_story)
    raw, length = raw_scores(weights, *measured), measured[1]["length"]
    scale, tested = Scale.of(raw[stories[::2]], length[stories[::2]]), stories[1::2]
    scores = scale.scores(raw, length)

    def beats(spoil: Spoil) -> float:
        copies = features.measure([(items[row][0], " ".join(spoil(items[row][1].split()))) for row in tested])
        return float(np.mean(scores[tested] > scale.scores(raw_scores(weights, *copies), copies[1]["length"])))

    commentary = scores[is_story == 0]
    return {
        "length_spearman": float(spearmanr(scores[tested], length[tested]).statistic),
        "above_commentary": mannwhitneyu(scores[tested], commentary).statistic / len(tested) / len(commentary),
        **{f"above_{spoil.__name__}": beats(spoil) for spoil in SPOILS},
    }


def read_rated(path: Path) -> tuple[Items, Floats]:
    """The opening of each rated story, and its rating."""
    rows = list(read_rows(path, ["prompt", "completion", "rating"]))
    items = [(row.text("prompt"), " ".join(row.text("completion").split()[:WORDS])) for row in rows]
    return items, np.array([row.number("rating") for row in rows])


def read_labelled(split: str) -> tuple[Items, Floats]:
    """The stories and the commentary of a split, and 1 for each story."""
    found = read_rows(LABELS, ["prompt", "completion", "label", "split"])
    rows = [row for row in found if row.text("split") == split and row.text("label") in ("story", "commentary")]
    is_story = np.array([row.text("label") == "story" for row in rows], dtype=float)
    return [(row.text("prompt"), row.text("completion")) for row in rows], is_story


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rated", type=Path)
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--output", type=Path, default=SHIPPED_WEIGHTS)
    parser.add_argument("--credit", default=HANNA, help="whose ratings these are")
    args = parser.parse_args()

    features, (items, ratings), (examples, is_story) = load_features(), read_rated(args.rated), read_labelled("fit")
    rated, labelled = features.measure(items), features.measure(examples)
    weights = fit(rated, ratings, labelled, is_story, args.credit)
    if args.reference:
        rows = read_rows(args.reference, ["prompt", "completion"])
        raw = raw_scores(weights, *features.measure([(row.text("prompt"), row.text("completion")) for row in rows]))
        scale = Scale.of(raw, np.zeros(len(raw)))
        weights = weights.model_copy(update={"center": round(scale.center, 6), "spread": round(scale.spread, 6)})
    args.output.write_text(weights.model_dump_json(exclude_none=True) + "\n", encoding="utf-8")
    spearman = cross_validate([prompt for prompt, _ in items], rated, ratings, labelled, is_story)
    figures = {"cross_validated_spearman": spearman, **behaviour(weights, features, *read_labelled("test"))}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
