import json
import os
import re

import pytest

from tiny import PROMPTS


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_init_refuses_to_overwrite(cli, project):
    before = project.config.read_text()
    code, _, err = cli("init", project.folder)
    assert (code, project.config.read_text()) == (2, before)
    assert "is there already" in err


def test_check_counts_calls_and_spends_nothing(cli, project, provider):
    project.edit(judge=provider.paid_judge(), seeds=[1, 2], arms={"e1": {"reward": {"deviation": 0.5}}})
    code, out, _ = cli("check", project.config)
    assert code == 0
    for_tau = 4 * len(project.splits(False).examples["train"])
    assert f"Judge calls: {4 * 4 * 16 + (1 + 4 * 2) * 4 * 8 + (1 + 4) * 3 * 8 + for_tau}. Estimated cost: $" in out
    assert "Assumed: every completion passes" in out
    assert not provider.requests
    assert not project.results.exists()


def test_data_prints_rows_and_names_the_dropped(cli, project):
    project.write_prompts([*PROMPTS, "cat " * 99])
    code, out, err = cli("data", project.config)
    assert code == 0
    assert sorted(row["prompt"] for row in lines(out)) == sorted(PROMPTS)
    assert list(lines(out)[0]) == ["id", "split", "prompt"]
    assert "prompts.jsonl:61: dropped" in err


def test_score_agrees_with_training(cli, project):
    rollouts = project.run("train").records()[0]["rollouts"]
    prompts = {row["id"]: row["prompt"] for row in lines(cli("data", project.config)[1])}
    mixed = sorted(rollouts, key=lambda row: row["sample"])
    rows = [
        {"prompt": prompts[row["prompt_id"]], "completion": row["completion"], "truncated": row["gate"] == "truncated"}
        for row in mixed
    ]
    scored = lines(cli("score", project.config, write(project.folder / "rows.jsonl", rows))[1])
    for name in ("reward", "quality", "deviation", "coverage", "advantage", "gate"):
        assert [row[name] for row in scored] == pytest.approx([row[name] for row in mixed], abs=1e-4)


def test_calibrate_works_for_any_judge(cli, project, provider):
    rows = [
        {"prompt": "cat", "completion": f"{text} " + "home " * (n % 4), "rating": n}
        for n, text in enumerate(PROMPTS[:12])
    ]
    file = write(project.folder / "rated.jsonl", rows)
    assert -1 < json.loads(cli("calibrate", project.config, file)[1])["length_spearman"] < 1

    project.edit(eval={"judge": provider.judge()})
    assert json.loads(cli("calibrate", project.config, file, "--eval")[1])["spearman"] < 0.9
    project.edit(judge=provider.paid_judge())
    scores = [row["raw_quality"] for row in lines(cli("score", project.config, file)[1])]
    write(file, [{**row, "rating": score} for row, score in zip(rows, scores, strict=True)])
    assert json.loads(cli("calibrate", project.config, file)[1])["spearman"] == pytest.approx(1)
    assert len(provider.requests) == 12
    assert "MOCK_JUDGE_KEY" not in os.environ


def test_calibrate_names_a_bad_rating(cli, project):
    (project.folder / "rated.csv").write_text('prompt,completion,rating\na,b,1\na,c,"3,5"\n')
    code, _, err = cli("calibrate", project.config, project.folder / "rated.csv")
    assert code == 2
    assert "rated.csv:3: rating must be a number such as 3.5, not '3,5'" in err


def test_smoke_projects_the_time_and_leaves_nothing(cli, project, provider):
    project.edit(eval={"judge": provider.judge()})
    assert "trainable parameters" in cli("smoke", project.config, "--dry")[1]
    code, out, _ = cli("smoke", project.config)
    assert code == 0
    assert re.search(
        r"Projected time: [\d.]+ minutes for 4 steps and 18 evaluated prompts.*\nPeak memory: [\d.]+ GB", out
    )
    assert not provider.requests
    assert not project.results.exists()


def test_a_paid_smoke_is_in_the_studys_ledger(cli, project, provider):
    assert cli("smoke", project.edit(judge=provider.paid_judge()).config, "--paid")[0] == 0
    assert json.loads(cli("cost", project.config, "--json")[1])["total_usd"] == pytest.approx(provider.dollars)
    assert provider.dollars > 0
