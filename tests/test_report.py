"""The report's text, numbers and exports, from synthetic databases."""

import csv
import re
import shutil
import subprocess
from xml.etree import ElementTree

import duckdb
import numpy as np
import pytest

from grpoflow.errors import UserError
from grpoflow.report import flags
from grpoflow.report.context import Report
from grpoflow.report.exports import Exports
from grpoflow.report.page import write_report
from grpoflow.report.paths import PathHider
from grpoflow.report.sections import ranking, summary
from grpoflow.report.wording import figure, in_order, phrase
from grpoflow.stats.outliers import outlying_seed
from grpoflow.store.formats import read_record
from harness import require
from synthetic import Arm, Study, sweeps, troubled


def reported(folder, study, *edits):
    write_report(study.write(folder / "study.duckdb", *edits), folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


def exported(folder, name):
    with (folder / "report" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A report of a story study with troubles, written over an earlier one's exports."""
    folder = tmp_path_factory.mktemp("troubled")
    (folder / "report").mkdir()
    (folder / "report" / "stale.csv").touch()
    reported(folder, troubled(), "UPDATE rollouts SET quality = 100 * step - tokens")
    return folder


def test_sections_come_in_order_and_no_run_is_dropped(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    parts = [
        *("By seed", "Judging cost $", "stops, seed 2: stopped after 15 steps.", "checkpoint of step 10"),
        *("guardrail at step 15: gate pass fell to 0.31", "the account has no credit left", "seed 3: still running"),
        *("absent, seeds 1, 2, 3: missing", "the embedded judge", "3 paired seeds", "<h3>Contrasts"),
        *(
            "<h3>Quality against diversity",
            "<h3>Training",
            "<h2>Completions",
            "<h2>Reward health",
            "scorers against evaluation",
        ),
        *("<h2>Adapter health", "<h2>Cost", "4,884,480", "differs between the arms", "hardware.cores", "--configfile"),
    ]
    assert not [part for part in parts if part not in page]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)


def test_every_chart_is_exported_with_its_numbers(folder):
    charts = list(folder.glob("report/*.svg"))
    assert len(charts) == (folder / "report.html").read_text(encoding="utf-8").count("<svg")
    assert all(
        ElementTree.parse(chart).getroot().tag.endswith("svg") and exported(folder, chart.stem) for chart in charts
    )
    assert not (folder / "report" / "stale.csv").exists()
    titles = re.findall(r'<div role="img" aria-label="([^"]*)"', (folder / "report.html").read_text(encoding="utf-8"))
    assert len(set(titles)) == len(titles) == len(charts)
    assert list(exported(folder, "trade-off")[0])[:4] == ["arm", "step", "deviation", "quality"]


def test_a_curve_is_the_mean_and_range_over_seeds(folder):
    with duckdb.connect(folder / "study.duckdb", read_only=True) as db:
        rewards = db.sql("SELECT reward FROM steps WHERE arm = 'e0' AND step = 7").fetchnumpy()["reward"]
    [row] = [row for row in exported(folder, "training-reward") if (row["arm"], row["step"]) == ("e0", "7")]
    drawn = [float(row[name]) for name in ("value", "low", "high")]
    assert drawn == pytest.approx([np.mean(rewards), min(rewards), max(rewards)])


def test_correlations_are_taken_within_groups(folder):
    found = [float(row["value"]) for row in exported(folder, "correlations") if row["measure"] == "Quality and length"]
    assert found == pytest.approx([-1] * 3)


def test_a_checkable_sweep(tmp_path):
    page = reported(tmp_path, sweeps("promptops"), "DELETE FROM adapter_norms; DELETE FROM steps")
    assert "lacks a seed" in page
    assert all(text in page for text in ("Accuracy with no system prompt", "Accuracy on gsm8k", "frozen model"))
    assert not any(text in page for text in ("embedded judge", "diversity"))
    assert [row["arm"] for row in exported(tmp_path, "sweep-reft-adapter-layers") if row["best"] == "True"] == [
        "reft-8"
    ]
    assert "3 failed" in (tmp_path / "report" / "sweep-reft-adapter-layers.svg").read_text(encoding="utf-8")


NOTHING_PASSED = [f"UPDATE {table} SET value = NULL WHERE metric <> 'tokens'" for table in ("metrics", "test_metrics")]


@pytest.mark.parametrize(
    ("study", "edits", "sentences"),
    [
        (Study({"a": Arm()}, "custom", seeds=(1,), prompts=1), [], ["The study has one arm", "1 test prompt."]),
        (Study({"a": Arm(steps=0), "b": Arm(steps=0)}, "math"), [], ["No arm has been trained"]),
        (Study({"a": Arm(steps=0)}), NOTHING_PASSED, ["no diversity to show", "No run has a value of the main metric"]),
        (Study({"a": Arm()}), ["UPDATE test_metrics SET value = NULL WHERE step = 0"], ["unmeasured at step 0"]),
        (Study({"a": Arm(steps=0)}, "math"), ["UPDATE runs SET chosen_step = NULL"], ["not evaluated to its end"]),
        (
            Study({name: Arm(fates={1: ("missing", None)}, family="f", values={"x": 1}) for name in "ab"}, seeds=(1,)),
            [],
            ["No run has been evaluated", "none is best"],
        ),
    ],
)
def test_a_study_with_little_in_it(tmp_path, study, edits, sentences):
    page = reported(tmp_path, study, *edits)
    assert [sentence for sentence in sentences if sentence not in page] == []


def test_long_completions_keep_both_ends(tmp_path):
    edit = "UPDATE samples SET completion = 'First' || repeat('x', 100000) || 'Last'"
    page = reported(tmp_path, Study({"a": Arm(steps=0)}, "math", seeds=(1,)), edit)
    assert page.count("Firstxx") == page.count("xxLast") == page.count("98,509 characters left out") > 0
    assert len(page) < 300_000


def test_no_cell_is_a_formula_and_no_name_a_path(tmp_path):
    exports, formulas = Exports(), ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1"]
    exports.add("../A/b", [{"text": text, "number": -0.5} for text in formulas])
    exports.add("a b", [{"text": "a-b"}])
    exports.write(tmp_path / "report")
    assert exported(tmp_path, "a-b") == [{"text": f"'{text}", "number": "-0.5"} for text in formulas]
    assert exported(tmp_path, "a-b-2") == [{"text": "a-b"}]


def test_identical_weights_and_older_verifiers_are_named_beside_the_verdicts(tmp_path):
    arms = {name: Arm({"accuracy": gain}) for name, gain in (("base", 0), ("saved", 0.2), ("trained", 0.4))}
    pairs = [("saved", "base"), ("trained", "saved"), ("trained", "base")]
    weights = (
        "UPDATE runs SET weights = CASE arm WHEN 'base' THEN 'base model' WHEN 'saved' THEN 'w' ELSE seed::TEXT END"
    )
    older = "UPDATE runs SET trained_under = 'older verifier' WHERE arm = 'trained' AND seed < 3"
    page = reported(tmp_path, Study(arms, "math", steps=2, contrasts=pairs), weights, older)
    both_fixed, one_fixed, against_base = exported(tmp_path, "verdicts")
    assert (both_fixed["kind"], against_base["kind"]) == ("few_seeds", "wins")
    assert "the 3 seeds give only 1 pair of runs" in both_fixed["detail"]
    assert "Left out" not in both_fixed["detail"]
    assert "over 3 runs of trained, 1 run of saved and 30 test prompts" in one_fixed["detail"]
    assert "over 3 paired seeds" in against_base["detail"]
    assert "trained, seeds 1, 2: trained under an older verifier." in page
    assert "1 run under 3 seeds" in page


def test_few_ordinary_seeds_are_flagged_and_a_far_one_is():
    rng = np.random.default_rng(0)
    for seeds in (3, 5, 10):
        arms = (
            rng.standard_normal((200, seeds, 1))
            + rng.standard_normal((200, 1, 20))
            + rng.standard_normal((200, seeds, 20))
        )
        assert np.mean([outlying_seed(arm) is not None for arm in arms]) < 0.07
        arms[:, 1] -= 100
        assert {outlying_seed(arm) for arm in arms} == {1}


def test_paths_lose_their_folders_and_addresses_and_prompts_stay():
    settings = {
        "model": "/home/a b/m",
        "other": "/data/m",
        "reward": {"../x/r.py:f": 1},
        "system": "/no_think",
        "data": "data/d.csv",
    }
    paths = PathHider(settings, ["/scratch/me"])
    assert paths(settings) == settings | {"model": "m", "other": "m (2)", "reward": {"r.py:f": 1}}
    message = 'no /home/a b/m/config.json in /scratch/me, "/usr/lib/x.py" or 1/2 at https://example.org/v1/chat'
    assert paths(message) == 'no m/config.json in ., "x.py" or 1/2 at https://example.org/v1/chat'
    for private in ("--db=/a/b/c", "sqlite:////a/b/c", "cc -I/a/b/c", "x:/a/b/c", '"x\\n/a/b/c"', "(~/a/b/c)"):
        assert paths(private) == private.replace("~", "").replace("/a/b/", "")
    assert paths(plain := ["(a+b)/(c+d)/2", "s/a/b/", "</p></div>", "1 / 2 / 3", "short/accuracy"]) == plain
    assert PathHider(flags := ["--db=/a/x.db", "--db=/b/x.db"], [])(flags) == ["--db=x.db", "--db=x.db (2)"]


def test_the_latex_table_compiles_and_keeps_the_cautions(tmp_path):
    failed = Arm(fates=dict.fromkeys((1, 2, 3), ("failed", "no memory")))
    arms = {"e_0": Arm(), "50%&{$}[é月": Arm({"accuracy": -0.2}), "lost": failed}
    collapse = (
        "UPDATE steps SET tied_groups = 1, correctness = 0, reward = 0 WHERE arm = 'e_0' AND seed = 2 AND step > 1"
    )
    reported(tmp_path, Study(arms, "math", steps=8), "DELETE FROM adapter_norms", collapse)
    latex = (tmp_path / "report/results.tex").read_text(encoding="utf-8")
    assert [line.split(" & ")[:2] for line in latex.splitlines()[5:8]] == [
        [r"e\_0", "3 of 3†"],
        [r"50\%\&\{\$\}{[}é(U+6708)", "3 of 3"],
        ["lost", "0 of 3"],
    ]
    assert re.search(r"& e\\_0 & \$-\$0\.\d+ \(\$-\$.*\) & .* & worse \\\\$", latex, re.M)
    cautions = ("are not corrected", "lost, seeds 1, 2, 3: failed", "Without seed 2, the verdict does not hold")
    assert not [each for each in cautions if each not in latex]
    require(shutil.which("pdflatex"), "pdflatex is not on PATH; on Debian, `apt-get install texlive-latex-recommended`")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report/results}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("flaw", "said"), [(None, "wins"), ("margin", "fails the margin"), ("seeds", r"1:\snone.*3:\snone")]
)
def test_the_leading_arm_is_shown_with_what_bars_its_win(tmp_path, flaw, said):
    gains = {"deviation": 0.2, "quality": -2 if flaw == "margin" else 0}
    arms = {"e0": Arm(), "e1": Arm(gains, fates=dict.fromkeys((1, 3) * (flaw == "seeds"), ("failed", "no memory")))}
    with duckdb.connect(Study(arms, steps=2, prompts=10).write(tmp_path / "study.duckdb")) as db:
        name, *cells = summary.content(Report(db))["ranking"].rows[0]
    assert (name, "wins" in str(cells)) == ("e1", flaw is None)
    assert re.search(said, " ".join(map(str, cells)))


def test_the_interval_of_a_share_stays_a_share(tmp_path):
    rare = "UPDATE test_prompt_metrics SET value = (seed = 1 AND prompt_id < 'test_p002')::INT"
    with duckdb.connect(Study({"e0": Arm()}, "math", steps=2).write(tmp_path / "study.duckdb", rare)) as db:
        [row] = ranking.ranked(Report(db))
    assert row["low"] == 0 < row["value"] < row["high"]


def test_wording():
    assert [figure(value, "+") for value in (0, 0.00004, 0.25, 1234.6)] == ["0", "+4e\u221205", "+0.250", "+1,235"]
    assert [phrase(name) for name in ("kl", "gate_pass", "MyReward")] == ["KL", "gate pass", "MyReward"]
    names = ["tokens", "accuracy", "pass@2", "pass@16", "accuracy/math", "mine"]
    assert in_order(reversed(names), first="tokens") == names


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        read_record(tmp_path / "run.json")


@pytest.mark.parametrize(("level", "flagged"), [(2.0, []), (1.0, [1]), (0.0, [1])])
def test_groups_tied_at_the_highest_reward_are_no_collapse(level, flagged):
    db = duckdb.connect()
    db.execute("CREATE TABLE runs AS SELECT 'a' AS arm, 1 AS seed, 8 AS chosen_step")
    db.execute("CREATE TABLE rollouts AS SELECT arm, seed, unnest([0.0, 2.0]) AS reward FROM runs")
    db.execute(
        """CREATE TABLE steps AS SELECT arm, seed, step, (step > 2)::DOUBLE AS tied_groups,
        if(step > 2, ?, 1.0) AS reward FROM runs, range(1, 9) AS counted(step)""",
        [level],
    )
    assert [row["seed"] for row in flags._without_signal(db)] == flagged
