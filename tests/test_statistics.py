"""Intervals and corrections on numbers, then verdicts and selections on synthetic databases."""

import json

import duckdb
import numpy as np
import pytest
from scipy import stats

from grpoflow.report.context import Report
from grpoflow.report.sections import summary
from grpoflow.report.sql import query
from grpoflow.stats.intervals import holm, paired_interval, seeds_needed, variance_split
from grpoflow.stats.metrics import limits_of, sign_of
from synthetic import Arm, Study, stories, sweeps, troubled

#: Standard deviations of the seeds' effects, the prompts' effects and the rest.
MIXES = {
    "even": (1, 1, 1),
    "seeds alone": (1, 0, 0),
    "mostly seeds": (1, 0.3, 1),
    "mostly prompts": (0.1, 1, 0.3),
    "residual alone": (0, 0, 1),
    "seeds like prompts' mean": (0.2, 1, 1),
}


def simulate(rng, seeds, prompts, mix):
    return sum(rng.normal(0, sd, shape) for sd, shape in zip(mix, [(seeds, 1), prompts, (seeds, prompts)], strict=True))


def coverage(seeds, mix, trials, prompts=100):
    rng = np.random.default_rng(0)
    intervals = [paired_interval(simulate(rng, seeds, prompts, mix)) for _ in range(trials)]
    return np.mean([interval.low <= 0 <= interval.high for interval in intervals])


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("mix", MIXES)
def test_intervals_cover_the_truth(seeds, mix):
    """The limit is 95% less three standard errors of the simulation."""
    assert coverage(seeds, MIXES[mix], trials=1500) >= 0.933


def false_findings(trials, seeds=3, prompts=100, seed_sd=0.3):
    """The share of studies in which equal arms differ, with four rewards of 0 or 1 for each prompt."""
    rng, found = np.random.default_rng(0), 0
    for _ in range(trials):
        logits = rng.normal(-0.8, 1, prompts) + rng.normal(0, seed_sd, (2, seeds, 1))
        ours, theirs = rng.binomial(4, 1 / (1 + np.exp(-logits))) / 4
        found += paired_interval(ours - theirs).p < 0.05
    return found / trials


def test_equal_arms_with_three_seeds_and_rewards_of_0_or_1_seldom_differ():
    assert false_findings(2000) < 0.045


def test_one_seed_gives_the_t_test_over_prompts():
    differences = np.random.default_rng(0).normal(0.3, 1, (1, 20))
    interval, expected = paired_interval(differences), stats.ttest_1samp(differences[0], 0)
    assert [interval.p, interval.low, interval.high] == pytest.approx(
        [expected.pvalue, *expected.confidence_interval()]
    )


def test_a_difference_without_spread():
    assert [paired_interval(np.full((3, 4), value)).p for value in (0.0, 1.0)] == [1, 0]


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.7]) == [1, 1]
    assert holm([]) == []


def test_the_seeds_that_are_asked_for_give_about_the_power_promised():
    rng, mix = np.random.default_rng(0), (1, 0.5, 1)
    pilot = simulate(rng, 4, 100, mix)
    pilot += stats.zscore(pilot.mean(axis=1), ddof=1)[:, None] - pilot.mean(axis=1, keepdims=True) + 0.8
    needed = seeds_needed(pilot)
    assert 0.7 < np.mean([paired_interval(simulate(rng, needed, 100, mix) + 0.8).p < 0.05 for _ in range(500)]) < 0.9
    assert seeds_needed(pilot, alpha=0.01) > needed > seeds_needed(pilot, null=-0.5)


def test_seeds_cannot_settle_what_the_prompts_leave_open():
    differences = simulate(np.random.default_rng(0), 3, 20, (0.01, 1, 0.01))
    assert seeds_needed(differences - differences.mean() + 0.1) is None
    assert seeds_needed(differences[:1]) is None


@pytest.fixture
def judge(tmp_path):
    """Build a study. Gives each contrast's row of the main metric, with the sentences that the report has for it."""

    def build(study, *edits):
        (tmp_path / "study.duckdb").unlink(missing_ok=True)
        with duckdb.connect(study.write(tmp_path / "study.duckdb", *edits)) as db:
            rows = query(db, "FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast")
            verdicts = summary.content(Report(db))["verdicts"]
        return [row | {"text": f"{v['headline']} {v['detail']}"} for row, v in zip(rows, verdicts, strict=True)]

    return build


def pair(gains=None, **options):
    return Study(
        {"a": Arm(), "b": Arm({"deviation": 0.2} if gains is None else gains)}, steps=2, checkpoints=1, **options
    )


def test_an_arm_wins_loses_or_fails_the_margin(judge):
    rows = judge(stories(), "UPDATE test_prompt_metrics SET value = value + (seed - 2) / 50 WHERE arm = 'shuffled'")
    assert [row["verdict"] for row in rows] == ["wins", "fails_margin", "open", "worse"]
    assert [row["p_holm"] for row in rows] == pytest.approx(holm([row["p"] for row in rows]))
    assert rows[0]["text"].startswith("e1 beats e0 on deviation.")
    assert "3 paired seeds and 30 test prompts" in rows[0]["text"]
    assert "a loss beyond the margin of 0.5." in rows[1]["text"]


@pytest.mark.parametrize(
    ("metric", "better", "verdict"),
    [
        ("tokens", {}, "worse"),
        ("tokens", {"tokens": "higher"}, "wins"),
        ("words", {}, "worse"),
        ("vendi", {}, "wins"),
        ("vendi", {"vendi": "lower"}, "worse"),
    ],
)
def test_more_of_a_metric_wins_only_if_more_is_better(judge, metric, better, verdict):
    [row] = judge(pair({metric: 20}, comparison={"metric": metric, "better": better}))
    assert (row["verdict"], "lower is better" in row["text"]) == (verdict, verdict == "worse")


def test_a_sweep_takes_the_point_with_the_least_of_what_is_better_lower(judge):
    arms = {f"s{gain}": Arm({"tokens": gain}, family="s", values={"x": gain}) for gain in (30, -30, 0)}
    [row] = judge(Study({"base": Arm()} | arms, "math", comparison={"metric": "tokens"}))
    assert (row["arm"], row["verdict"]) == ("s-30", "wins")


@pytest.mark.parametrize(
    ("guard", "change", "margin", "verdict"),
    [
        ("gate_pass", -0.2, 0.05, "fails_margin"),
        ("quality", -0.1, 0.5, "wins"),
        ("tokens", 10, 3.2, "fails_margin"),
        ("tokens", -10, 3.2, "wins"),
    ],
)
def test_the_default_margin_fits_the_metrics_scale(judge, guard, change, margin, verdict):
    [row] = judge(pair({"deviation": 0.2, guard: change}, comparison={"quality_metric": guard, "margin": None}))
    assert (row["margin"], row["verdict"]) == (pytest.approx(margin, rel=0.05), verdict)


def test_a_users_metric_is_not_taken_for_a_built_in_one_of_a_like_name():
    assert [sign_of(name, {}) for name in ("tokens", "train_unjudged", "train_tokens", "kl@2")] == [-1, -1, 1, 1]
    assert [limits_of(name)[1] for name in ("gsm/pass@4", "train_quality", "train_format")] == [1, 10, np.inf]


@pytest.mark.parametrize("left", ["false", "prompt_id = 'test_p000'"])
def test_a_collapse_counts_against_its_arm(judge, left):
    """The seed keeps no value, or one by luck. The other nine would win on their own."""
    collapse = "UPDATE test_prompt_metrics SET value = NULL WHERE arm = '%s' AND seed = 1 AND step > 0 AND NOT (%s)"
    study = pair({"deviation": 0.2, "quality": 1}, seeds=tuple(range(1, 11)))
    gates = "UPDATE test_metrics SET value = 0.01 WHERE arm = '%s' AND seed = 1 AND step > 0 AND metric = 'gate_pass'"
    [row] = judge(study, collapse % ("b", left), *([gates % "b"] if left != "false" else []))
    assert (row["verdict"], row["seeds"], row["verdict_without"]) == ("fails_margin", 10, "wins")
    assert json.loads(row["by_seed"])["1"] < 0
    assert "collapses under more seeds" in row["text"]
    assert "Left out" not in row["text"]
    [row] = judge(study, collapse % ("a", left), gates % "a")
    assert (row["verdict"], row["seeds"]) == ("wins", 10)


def test_an_arm_that_collapses_under_every_seed_is_worse(judge):
    [row] = judge(pair(), "UPDATE test_prompt_metrics SET value = NULL WHERE arm = 'b' AND step > 0")
    assert row["verdict"] == "worse"


def test_identical_arms_differ_by_exactly_nothing(judge):
    [row] = judge(Study({"a": Arm({"deviation": 0.1}), "b": Arm({"deviation": 0.1}, noise="a")}))
    assert [row[name] for name in ("estimate", "low", "high", "verdict")] == [0, 0, 0, "same"]


def test_two_seeds_give_an_interval_and_no_winner(judge):
    [row] = judge(pair(seeds=(1, 2)))
    assert row["low"] > 0
    assert (row["verdict"], row["p_holm"], row["seeds_needed"]) == ("few_seeds", None, 3)
    assert "describes these checkpoints, not the method" in row["text"]


def test_the_correction_can_leave_a_contrast_open(judge):
    shifts = "UPDATE test_prompt_metrics SET value = if(arm = 'b', 0.1 + seed / 10, 0)"
    row, _ = judge(pair(contrasts=[("b", "a"), ("a", "a")]), shifts)
    assert row["p"] < 0.05 < row["p_holm"]
    assert (row["verdict"], row["seeds_needed"]) == ("open", 4)
    assert "does not survive the correction" in row["text"]


@pytest.mark.parametrize("loss", [0, 1])
def test_a_margin_that_is_still_open_asks_for_seeds(judge, loss):
    """The estimate may lie on either side of the margin."""
    value = f"(arm = 'b')::INTEGER * ((seed - 2) / 2 - {loss})"
    [row] = judge(pair(), f"UPDATE test_prompt_metrics SET value = {value} WHERE metric = 'quality'")
    assert (row["verdict"], row["settled"]) == ("fails_margin", False)
    assert f"is not ruled out. If these figures hold, about {row['seeds_needed']} seeds" in row["text"]


@pytest.mark.parametrize(
    ("edit", "verdict", "sentence"),
    [
        ("SET prompt_id = arm || prompt_id", "no_shared_prompts", "they share no test prompts"),
        ("SET metric = 'other' WHERE metric = 'deviation'", "unmeasured", "no test prompt has deviation"),
        ("SET value = NULL WHERE arm = 'b'", "unmeasured", "no test prompt has deviation"),
        ("SET value = NULL WHERE prompt_id <> 'test_p000'", "one_prompt", "one test prompt gives no interval"),
        ("SET value = 'nan' WHERE seed = 1 AND prompt_id = 'test_p000'", "wins", "1 pair of a seed and a prompt"),
        ("SET value = NULL WHERE metric = 'quality'", "fails_margin", "Too few test prompts have quality"),
        ("SET metric = 'other' WHERE metric = 'quality' AND arm = 'a'", "wins", "so the margin was not checked"),
    ],
)
def test_gaps_are_put_in_words(judge, edit, verdict, sentence):
    [row] = judge(pair(), f"UPDATE test_prompt_metrics {edit}")
    assert row["verdict"] == verdict
    assert sentence in row["text"]


def test_a_stopped_run_counts_and_a_failed_one_is_named(judge):
    stops, fails, absent = judge(troubled())
    assert [(row["seeds"], row["verdict"]) for row in (fails, absent)] == [(1, "few_seeds"), (0, "no_runs")]
    assert (stops["seeds"], stops["p_holm"]) == (3, pytest.approx(3 * stops["p"]))
    assert "2 of 3 seeds" in fails["text"]


def test_a_sweep_is_chosen_on_validation_and_claimed_on_test(judge):
    study = sweeps()
    study.arms["lora-lr0.0001-rank16"].test_gains = {"accuracy": -0.1}
    lora, reft = judge(study)
    assert (lora["arm"], lora["verdict"]) == ("lora-lr0.0001-rank16", "worse")
    assert reft["arm"] == "reft-8"  # reft-9 scores higher, but one of its runs failed
    assert "reft-8 is the best of the sweep reft on validation" in reft["text"]


@pytest.mark.parametrize(("failed", "best"), [("seed = 1", "reft-9"), ("true", None)])
def test_a_sweep_without_a_complete_arm(judge, failed, best):
    _, reft = judge(sweeps(), f"UPDATE runs SET chosen_step = NULL WHERE arm LIKE 'reft%' AND {failed}")
    assert reft["arm"] == best
    assert best or "No arm of the sweep reft has accuracy" in reft["text"]


@pytest.mark.parametrize(
    ("spreads", "best"), [((1, 0.1, 0.1), "seeds"), ((0.01, 1, 0.1), "prompts"), ((0, 0, 1), "samples")]
)
def test_the_variance_split_finds_each_source_and_predicts_the_width(spreads, best):
    rng, (seeds, prompts, samples) = np.random.default_rng(0), (40, 60, 4)

    def drawn(seeds, prompts, samples):
        shapes = ((seeds, 1, 1), (1, prompts, 1), (seeds, prompts, samples))
        return sum(rng.normal(0, spread, shape) for spread, shape in zip(spreads, shapes, strict=True))

    def width(*sizes):
        found = (paired_interval(drawn(*sizes).mean(2)) for _ in range(60))
        return np.mean([each.high - each.low for each in found])

    splits = [variance_split(drawn(seeds, prompts, samples).mean(2), spreads[2] ** 2 / samples) for _ in range(60)]
    share, narrowed = np.mean([split[best] for split in splits], axis=0)
    doubled = [size * (1 + (name == best)) for name, size in zip(splits[0], (seeds, prompts, samples), strict=True)]
    assert share > 0.8
    assert narrowed == pytest.approx(width(*doubled) / width(seeds, prompts, samples), abs=0.06)
