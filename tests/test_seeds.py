"""Seeds that are added until a contrast is settled, equivalence, tuning, and comparisons at equal cost."""

import json
import re
from collections import Counter

import duckdb
import numpy as np
import pytest

from grpoflow.errors import UserError
from grpoflow.pipeline import looks
from grpoflow.report.contrasts import add_contrasts
from grpoflow.report.page import write_report
from grpoflow.report.sql import query
from grpoflow.stats.decisions import Rule, corrected, row_of
from grpoflow.stats.sequential import look_level
from grpoflow.store.rounds import look_path, planned_runs
from grpoflow.study.load import load_study
from synthetic import Arm, Study

LOOKS = tuple(range(3, 13))
#: Each arm's effect of a seed, with a mean of 0 and a standard deviation of 1.
SEED_EFFECTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "skewed": lambda rng, shape: rng.exponential(size=shape) - 1,
    "collapsed": lambda rng, shape: 0.44 * rng.standard_normal(shape) - 3 * ((rng.random(shape) < 0.1) - 0.1),
}


def simulate(studies, effects="normal", gain=0.0, contrasts=1, noise=0.3, equivalence=None, level=None):
    """For each study, each contrast's row at its last look. The arms have one baseline, and 30 test prompts.

    `gain` and `noise`, that of prompts and of samples, are in standard deviations of a paired difference over seeds.
    """
    rng, rule = np.random.default_rng(1), Rule("main", "quality", 0.5, equivalence)
    level = level or look_level(LOOKS, contrasts)
    for _ in range(studies):
        arms = SEED_EFFECTS[effects](rng, (1 + contrasts, 12, 1))
        arms = (
            arms + noise * (rng.standard_normal((len(arms), 1, 30)) + rng.standard_normal((len(arms), 12, 30)))
        ) / 2**0.5
        rows = []
        for differences in arms[1:] - arms[0] + gain:
            for seeds in LOOKS:
                table = {"main": (row := row_of(differences[:seeds], level))}
                row["p_holm"] = corrected(row, level)
                row["verdict"] = rule.verdict(table)
                if rule.is_settled(table):
                    break
            rows.append(row)
        yield rows


def error_rate(studies):
    return np.mean([any(row["verdict"] in ("wins", "worse") for row in rows) for rows in studies])


def test_the_level_is_the_one_that_is_known_for_eight_looks():
    assert 0.0115 < look_level(tuple(range(3, 11)), 1) < 0.0125
    assert look_level((5,), 2) == 0.025


@pytest.mark.parametrize(("effects", "contrasts"), [("normal", 2), ("skewed", 1), ("collapsed", 1)])
def test_false_findings_stay_under_5_percent_over_all_looks_and_contrasts(effects, contrasts):
    """With equal arms, a false finding is also an interval that misses the truth."""
    studies = list(simulate(600 // contrasts, effects, contrasts=contrasts))
    assert error_rate(studies) <= 0.05
    assert error_rate(studies) == np.mean([any(not row["low"] <= 0 <= row["high"] for row in rows) for rows in studies])


def test_looking_naively_fails_that_check():
    assert error_rate(simulate(200, level=0.05, noise=0)) > 0.1


@pytest.mark.parametrize("effects", SEED_EFFECTS)
def test_the_interval_at_the_stop_covers_a_real_gain(effects):
    rows = [row for [row] in simulate(300, effects, gain=1.5)]
    assert np.mean([row["low"] <= 1.5 <= row["high"] for row in rows]) >= 0.95


def test_a_plain_gain_stops_by_seven_seeds_and_equal_arms_stop_as_equivalent():
    rows = [row for [row] in simulate(200, gain=3)]
    assert np.mean([row["verdict"] == "wins" and row["seeds"] <= 7 for row in rows]) >= 0.98
    assert Counter(row["verdict"] for [row] in simulate(100, equivalence=2.5))["equivalent"] >= 95
    assert Counter(row["verdict"] for [row] in simulate(200, gain=2.5, equivalence=2.5))["equivalent"] <= 0.05 * 200


def main_rows(path):
    with duckdb.connect(path, read_only=True) as db:
        return {row["arm"]: row for row in query(db, "FROM contrasts WHERE verdict IS NOT NULL")}


def page(path):
    write_report(path, path.with_suffix(".html"))
    return " ".join(path.with_suffix(".html").read_text().split())


def test_each_contrast_keeps_the_seeds_that_settled_it(tmp_path):
    arms = {
        "e0": Arm(),
        "plain": Arm({"deviation": 0.2}, fates={2: ("failed", "out of memory")}),
        "costly": Arm({"deviation": 0.2, "quality": -2}),
        "alike": Arm(),
        "near": Arm({"deviation": 0.03}),
    }
    study = Study(
        arms, seeds=tuple(range(1, 7)), steps=2, comparison={"equivalence": 0.03}, more={"looks": [3, 4, 5, 6]}
    )
    rows = main_rows(study.write(tmp_path / "study.duckdb"))
    found = {arm: (row["verdict"], row["settled"], row["planned_seeds"] - row["seeds"]) for arm, row in rows.items()}
    assert found["plain"] == ("wins", True, 1)
    assert found["costly"] == ("fails_margin", True, 0)
    assert rows["costly"]["seeds"] < 6
    assert {row["level"] for row in rows.values()} == {look_level((3, 4, 5, 6), 4)}
    assert "Both allow for 4 looks at 4 contrasts" in page(tmp_path / "study.duckdb")


def test_equivalence_and_what_an_open_contrast_would_need(tmp_path):
    arms = {"e0": Arm(), "alike": Arm(), "same": Arm(noise="e0")}
    for margin, expected in ((None, ["open", "same"]), (0.1, ["equivalent"] * 2)):
        path = Study(arms, steps=2, comparison={"equivalence": margin}).write(tmp_path / f"{margin}.duckdb")
        assert [row["verdict"] for row in main_rows(path).values()] == expected
    assert "alike and e0 are equivalent in deviation" in page(path)

    shift = """UPDATE test_prompt_metrics SET value = value + {} WHERE arm = 'alike' AND metric = 'deviation'"""
    by_seed = Study(arms, steps=2).write(tmp_path / "seeds.duckdb", shift.format("0.1 * (seed - 1)"))
    row = main_rows(by_seed)["alike"]
    with duckdb.connect(by_seed, read_only=True) as db:
        [(seconds, usd)] = db.execute(
            """SELECT (SELECT sum(seconds) FROM steps WHERE arm != 'same') + sum(eval_seconds),
            (SELECT sum(cost_usd) FROM judge_calls WHERE arm != 'same') FROM runs WHERE arm != 'same'"""
        ).fetchall()
    more = (row["seeds_needed"] - 3) / 3
    assert (row["seconds_needed"], row["usd_needed"]) == pytest.approx((more * seconds, more * usd))
    assert re.search(r"seeds in all would settle .*? That would take about .*? more, and \$0\.0", page(by_seed))

    by_prompt = shift.format("0.06 + 0.3 * (right(prompt_id, 1)::INTEGER % 2 * 2 - 1)")
    row = main_rows(Study(arms, steps=2).write(tmp_path / "prompts.duckdb", by_prompt))["alike"]
    assert row["seeds_needed"] is None
    assert row["prompts_needed"] >= (2.8 * 0.3 / row["estimate"]) ** 2


def test_less_kl_is_better(tmp_path):
    arms = {
        "e0": Arm(),
        "drifts": Arm({"deviation": 0.2, "quality": 2}),
        "stays": Arm({"deviation": 0.2, "quality": -2}),
    }
    rename = "UPDATE test_prompt_metrics SET metric = 'sums/kl' WHERE metric = 'quality'"
    for role, expected in (("quality_metric", ["fails_margin", "wins"]), ("metric", ["worse", "wins"])):
        path = Study(arms, steps=2, comparison={role: "sums/kl"}).write(tmp_path / f"{role}.duckdb", rename)
        assert [row["verdict"] for row in main_rows(path).values()] == expected


def test_an_arm_that_samples_twice_as_much_is_compared_halfway(tmp_path):
    """Both arms gain 0.01 a step, on every prompt."""
    path = Study({"e0": Arm(), "greedy": Arm()}, checkpoints=4).write(
        tmp_path / "study.duckdb",
        "UPDATE prompt_metrics SET value = 0.01 * step",
        "UPDATE rollouts SET tokens = if(arm = 'e0', 10, 20)",
        "UPDATE steps SET seconds = if(arm = 'e0', 2, 5)",
    )
    with duckdb.connect(path) as db:
        found = {row["cost"]: (row["budget"], row["estimate"]) for row in query(db, "FROM equal_cost")}
        add_contrasts(db)
        assert len(query(db, "FROM equal_cost")) == 3
    expected = {"steps": (20, 0), "tokens": (20 * 8 * 10, -0.1), "seconds": (40, -0.12)}
    assert found == {cost: pytest.approx(pair) for cost, pair in expected.items()}
    assert "at 1,600 tokens" in page(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": {"min": 5, "max": 4}}, r"seeds.max: must be at least min \(5\)"),
        ({"seeds": {"min": 2, "max": 4}}, "seeds.min: should be greater than or equal to 3"),
        ({"seeds": {"most": 4}}, "seeds.most: unknown key"),
        ({"tuning": {"seeds": [7]}}, "tuning.seeds: does nothing without a sweep"),
        ({"tuning": {"seeds": [42]}, "sweep": {"adapter.rank": [1, 2]}}, "42 is also among `seeds`"),
        ({"seeds": {"max": 4}, "sweep": {"adapter.rank": [1, 2]}}, "must be chosen first"),
    ],
)
def test_bad_settings_are_refused(project, changes, message):
    with pytest.raises(UserError, match=message):
        load_study(project.edit(**changes).config)


def test_a_sweep_is_raced_on_validation_and_only_unsettled_arms_get_more_seeds(project, monkeypatch, tmp_path):
    """The looks of a real study, on made-up scores. On test the worst point is the best, which must not count."""
    arms = {"tuned": {"sweep": {"adapter.rank": [1, 2, 3]}}, "alike": {"adapter": {"rank": 5}}}
    project.edit(seeds={"min": 3, "max": 7, "step": 2, "start": 11}, tuning={"seeds": [1, 2, 3]}, arms=arms)
    store, gains = project.store, {1: (-0.3, 0.9), 2: (0.2, 0.3), 3: (0.21, 0.3)}
    made_up = {"e0": Arm(), "alike": Arm()}
    for rank, (on_validation, on_test) in gains.items():
        made_up[f"tuned-rank-{rank}"] = Arm({"deviation": on_validation}, {"deviation": on_test}, family="tuned")
    more = {"seeds": store.study.seeds, "looks": store.study.looks, "tuning_seeds": [1, 2, 3]}
    study = Study(
        made_up, seeds=(1, 2, 3, *range(11, 18)), steps=2, contrasts=[("tuned", "e0"), ("alike", "e0")], more=more
    )
    study.write(tmp_path / "all.duckdb")

    def add_results(db, _, runs, with_training):
        db.execute(f"ATTACH '{tmp_path / 'all.duckdb'}' AS whole (READ_ONLY); COPY FROM DATABASE whole TO memory")
        db.execute("DETACH whole")
        db.execute("DELETE FROM runs WHERE NOT list_contains(?, arm || ' ' || seed)", [[f"{a} {s}" for a, s in runs]])
        add_contrasts(db)

    monkeypatch.setattr(looks, "add_results", add_results)
    for number in range(1, 10):
        looks.look(store, number)
        if not (decision := json.loads(look_path(store, number).read_text()))["added"]:
            break
    seeds = {arm: sorted(seed for name, seed in planned_runs(store) if name == arm) for arm in made_up}
    [best] = [row["arm"] for row in decision["sweeps"] if row["best"]]
    assert seeds.pop("tuned-rank-1") == [1]
    assert seeds.pop("e0") == seeds.pop("alike") == list(range(11, 18))
    assert seeds.pop(best) in ([1, 2, 3, 11, 12, 13], [1, 2, 3, 11, 12, 13, 14, 15])
    assert list(seeds.values()) == [[1, 2, 3]]
    assert [row["verdict"] for row in decision["contrasts"]] == ["wins", "open"]


@pytest.mark.processes
def test_one_command_adds_seeds_past_a_failed_one_and_the_next_has_nothing_to_do(moon):
    """`same` is settled at the first look."""
    (moon.folder / "flaky.py").write_text(
        "import os\n"
        "def moon(completions, trainer_state, **_):\n"
        "    from grpoflow.system.workspace import Workspace\n"
        "    assert Workspace.current.name != 'flaky seed 2' or os.environ.get('MENDED'), 'a bad seed'\n"
        "    return [c.split()[:2].count('moon') for c in completions]"
    )
    arms = {"same": {}, "flaky": {"task": {"reward": "flaky.py:moon"}, "train": {"learning_rate": 0.05}}}
    moon.edit(seeds={"min": 3, "max": 4}, arms=arms, train={"steps": 2}, resources={"runs_per_job": 16})
    assert "error: train.flaky.2" in moon.snakemake(ok=False)
    outcome = "SELECT arm, verdict, seeds, planned_seeds FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast"
    assert moon.sql(outcome) == [("same", "same", 3, 3), ("flaky", "open", 3, 4)]
    assert moon.sql("SELECT arm, count(*) FROM runs GROUP BY arm ORDER BY arm") == [
        ("e0", 4),
        ("flaky", 4),
        ("same", 3),
    ]
    assert "flaky, seed 2: failed" in moon.store.report.read_text()

    moon.env["MENDED"] = "1"
    assert set(re.findall(r"(\w+ seed \d): step", moon.snakemake())) == {"flaky seed 2"}
    assert moon.sql(outcome) == [("same", "same", 3, 3), ("flaky", "open", 4, 4)]
    assert "Nothing to be done" in moon.snakemake()
