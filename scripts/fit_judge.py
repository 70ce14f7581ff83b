"""Fit the embedded judge, and print how well it does.

    python scripts/fit_judge.py RATED [--reference FILE] [--output FILE]

RATED has `prompt`, `completion` and `rating`; the shipped weights use HANNA. The reference has `prompt` and
`completion`: stories of the policy to be trained, on which the judge's scale is set.
"""

import argparse
import json
import math
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from grpoflow.config.judges import JudgeWeights, Term
from grpoflow.core.records import Floats
from grpoflow.data.tables import read_rows
from grpoflow.judge.embedded import raw_scores, scores
from grpoflow.judge.features import Features
from grpoflow.models.fetch import fetch
from grpoflow.study.inputs import SHIPPED_WEIGHTS

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
HANNA = "Fitted on people's ratings in HANNA (Chhun et al., dig-team/hanna-benchmark-asg, MIT licence)."
WORDS, FOLDS, RIDGE = 80, 8, 10.0

# Fitted to the ratings. Each upper limit is near the reference stories' median, so a policy that only
# repeats the prompt's subject, avoids every repeated word or reaches for long words gains little.
FITTED = [
    Term(feature="relevance", low=-1, high=0.55, weight=0),
    Term(feature="variety", low=0, high=0.9, weight=0),
    Term(feature="word_length", low=0, high=4.5, weight=0),
    Term(feature="surprisal", low=0, high=3.5, weight=0),
]
# Chosen, not fitted, in rating points, since the rated stories hardly show these faults. The fluency term is
# one-sided: text that a language model finds odd loses, and text that it finds predictable gains nothing.
PENALTIES = [
    Term(feature="surprisal", low=4.3, high=20, weight=-0.3),
    Term(feature="surprisal", low=5.0, high=20, weight=-0.6),
    Term(feature="repetition", low=0, high=1, weight=-0.8),
    Term(feature="copying", low=0, high=1, weight=-0.6),
]
# Up to LONG_ENOUGH words, twice the length is worth at least this many of the reference's deviations.
LONG_ENOUGH, DOUBLING = 60, 1.5

Items = list[tuple[str, str]]
Measured = tuple[Floats, dict[str, Floats]]


def fit(rated: Measured, ratings: Floats, reference: Measured, credit: str = HANNA) -> JudgeWeights:
    """Ridge regression on the ratings, then the length term and the scale on the reference."""
    embeddings, named = rated
    terms = np.column_stack([named[term.feature].clip(term.low, term.high) for term in FITTED])
    scales = np.concatenate([np.ones(embeddings.shape[1]), terms.std(axis=0)])
    design = np.hstack([embeddings, terms]) / scales
    design -= design.mean(axis=0)
    target = ratings - sum(term.weight * named[term.feature].clip(term.low, term.high) for term in PENALTIES)
    solved = (np.linalg.solve(design.T @ design + RIDGE * np.eye(len(scales)), design.T @ target) / scales).round(6)
    fitted = [
        term.model_copy(update={"weight": w}) for term, w in zip(FITTED, solved[-len(FITTED) :].tolist(), strict=True)
    ]
    weights = JudgeWeights(
        format=1,
        credit=credit,
        embedder=EMBEDDER,
        language_model=LANGUAGE_MODEL,
        embedding=solved[: -len(FITTED)].tolist(),
        terms=fitted + PENALTIES,
        center=0,
        spread=1,
    )

    raw = raw_scores(weights, *reference)
    slope = np.polyfit(reference[1]["length"], raw, 1)[0]
    per_log_word = round(max(0.0, float(DOUBLING * raw.std(ddof=1) / math.log(2) - slope)), 6)
    length = Term(feature="length", low=0, high=round(math.log(LONG_ENOUGH), 6), weight=per_log_word)
    weights = weights.model_copy(update={"terms": [*weights.terms, length]})

    # The reference's quartiles land on about 3.5 and 6.5, which leaves room for a policy to improve.
    low, center, high = np.percentile(raw_scores(weights, *reference), [25, 50, 75]).tolist()
    spread = (high - low) / (2 * math.log(6.5 / 3.5))
    return weights.model_copy(update={"center": round(center, 6), "spread": round(spread, 6)})


def cross_validate(prompts: list[str], rated: Measured, ratings: Floats, reference: Measured) -> float:
    """Spearman's correlation of the ratings with scores from fits that never saw the story's prompt."""
    folds = np.unique(prompts, return_inverse=True)[1] % FOLDS
    predicted = np.zeros(len(ratings))
    for fold in range(FOLDS):
        seen = folds != fold
        training = (rated[0][seen], {name: values[seen] for name, values in rated[1].items()})
        predicted[~seen] = scores(fit(training, ratings[seen], reference), *rated)[~seen]
    return float(spearmanr(predicted, ratings).statistic)


def shuffled(words: list[str]) -> list[str]:
    return random.Random(0).sample(words, len(words))


def looped(words: list[str]) -> list[str]:
    return (words[: -(-len(words) // 3)] * 3)[: len(words)]


def halved(words: list[str]) -> list[str]:
    return words[: len(words) // 2]


def preference(
    weights: JudgeWeights, features: Features, items: Items, whole: Floats, spoil: Callable[[list[str]], list[str]]
) -> float:
    """How often a story's score, in `whole`, is above its spoiled copy's."""
    copies = [(prompt, " ".join(spoil(story.split()))) for prompt, story in items]
    return float(np.mean(whole > scores(weights, *features.measure(copies))))


def read_rated(path: Path) -> tuple[Items, Floats]:
    """The opening of each rated story, and its rating."""
    rows = list(read_rows(path, ["prompt", "completion", "rating"]))
    items = [(row.text("prompt"), " ".join(row.text("completion").split()[:WORDS])) for row in rows]
    return items, np.array([row.number("rating") for row in rows])


def read_reference(path: Path) -> Items:
    return [(row.text("prompt"), row.text("completion")) for row in read_rows(path, ["prompt", "completion"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rated", type=Path)
    parser.add_argument("--reference", type=Path, default=Path(__file__).with_name("judge_reference.jsonl"))
    parser.add_argument("--output", type=Path, default=SHIPPED_WEIGHTS)
    parser.add_argument("--credit", default=HANNA, help="whose ratings these are")
    args = parser.parse_args()

    features = Features(fetch(EMBEDDER), fetch(LANGUAGE_MODEL))
    (items, ratings), stories = read_rated(args.rated), read_reference(args.reference)
    rated, reference = features.measure(items), features.measure(stories)
    weights = fit(rated, ratings, reference, args.credit)
    args.output.write_text(weights.model_dump_json(indent=1) + "\n", encoding="utf-8")

    scale = scores(weights, *reference)
    sets = (("rated", items[::7], scores(weights, *rated)[::7]), ("reference", stories, scale))
    figures = {
        "cross_validated_spearman": cross_validate([prompt for prompt, _ in items], rated, ratings, reference),
        "reference_percentiles_5_50_95": np.percentile(scale, [5, 50, 95]).round(1).tolist(),
        "reference_length_spearman": float(spearmanr(scale, reference[1]["length"]).statistic),
        **{
            f"{name}_above_{spoil.__name__}": preference(weights, features, chosen, whole, spoil)
            for name, chosen, whole in sets
            for spoil in (shuffled, looped, halved)
        },
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
