"""The real DAG against a provider on loopback."""

import json

import pytest

from harness import wait_for
from mock_provider import KEY, PASSING_FAULTS

E1 = {"e1": {"reward": {"deviation": 0.5}}}


def cost(project):
    return json.loads(project.call("grpoflow", "cost", project.config, "--json").stdout)


def holds_key(project):
    return [path for path in project.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.processes
def test_with_a_fifth_of_replies_faulty_the_ledger_equals_the_bill(project, provider):
    provider.fault = lambda number: None if number % 5 else PASSING_FAULTS[number // 5 % len(PASSING_FAULTS)]
    project.edit(judge=provider.paid_judge(timeout=3.0)).prepare()
    output = project.snakemake()
    assert set(provider.faults) == {None, *PASSING_FAULTS}
    assert project.sql("SELECT status FROM runs") == [("finished",)]
    sums = """SELECT count(*), sum(input_tokens), sum(cached_tokens), sum(output_tokens)
        FROM judge_calls WHERE NOT cached"""
    assert project.sql(sums) == [
        (len(provider.requests), *(provider.bill[name] for name in ("input", "cached", "output")))
    ]
    spent = cost(project)
    assert spent["total_usd"] == spent["projected_usd"] == pytest.approx(provider.dollars)
    assert spent["unknown_calls"] == provider.faults["drop"] + provider.faults["hang"]
    assert KEY not in output
    assert not holds_key(project)
    assert project.sql("SELECT bool_or(detail LIKE '%for key [key]') FROM judge_calls") == [(True,)]

    calls, steps = len(provider.requests), project.trained()
    project.edit(judge={"price_in": 200.0, "price_cached": 20.0, "price_out": 800.0})
    assert "rule train" not in project.snakemake()
    assert project.sql("SELECT sum(cost_usd) FROM judge_calls") == [(pytest.approx(2 * provider.dollars),)]
    assert (len(provider.requests), project.trained()) == (calls, steps)

    commands = project.snakemake("--dry-run", "--printshellcmds", "--config", "seeds=[7]").splitlines()
    with_key = {
        line.split("jobs ")[1].split()[0]
        for line in commands
        if "pipeline.jobs" in line and "-uMOCK_JUDGE_KEY" not in line
    }
    assert with_key == {"train", "score"}


@pytest.mark.processes
def test_a_provider_that_bills_and_never_answers_fails_before_the_policy_loads(project, provider):
    provider.fault = lambda number: "empty"
    provider.usage = {"prompt_tokens": 32, "completion_tokens": 9, "total_tokens": 135}
    project.edit(judge=provider.paid_judge()).prepare()
    output = project.snakemake(ok=False)
    assert "got no verdict" in output
    assert "training by the" not in output
    assert "Traceback" not in output
    assert not project.store.database.exists()
    spent = cost(project)
    assert (spent["calls"], spent["output_tokens"]) == (len(provider.requests), 103 * len(provider.requests))
    assert spent["projected_usd"] > spent["total_usd"] > 0


@pytest.mark.processes
def test_two_arms_stop_at_one_budget_and_finish_when_it_is_raised(project, twin, provider):
    provider.delay = 0.3
    finals = [project.results / arm / "final" for arm in ("e0", "e1")]
    project.edit(judge=provider.paid_judge(budget_usd=1.2, concurrency=3), train={"steps": 8}, arms=E1).prepare()
    output = project.snakemake(*finals, ok=False)
    assert "the budget of $1.2 is reached" in output
    assert not any(path.exists() for path in finals)
    each = provider.dollars / len(provider.requests)
    assert 1.2 - 6 * each < provider.dollars < 1.2 + 6 * each
    assert cost(project)["total_usd"] == pytest.approx(provider.dollars)

    provider.delay = 0
    assert "carrying on" in project.edit(judge={"budget_usd": 99.0}).snakemake(*finals)
    first_steps = sum(row["gate"] == "pass" for row in project.records()[0]["rollouts"])
    assert len(provider.verdicts) - len(set(provider.verdicts)) <= 2 * first_steps  # in flight in both jobs at once
    assert twin.edit(judge=provider.paid_judge(), train={"steps": 8}).run("train").adapter() == project.adapter()


@pytest.mark.processes
def test_a_call_in_flight_at_a_kill_is_unknown_and_no_verdict_is_paid_twice(project, provider):
    provider.fault = {12: "hang"}.get
    project.edit(judge=provider.paid_judge(concurrency=1), train={"save_every": 4}, eval={"every": 4}).prepare()
    with project.running():
        wait_for(lambda: provider.faults["hang"])
        assert cost(project)["calls"] == 13
    project.run()
    assert project.sql("SELECT status, input_tokens FROM judge_calls WHERE cost_usd IS NULL") == [("unknown", None)]
    assert len(provider.verdicts) == len(set(provider.verdicts))


@pytest.mark.processes
def test_a_fatal_error_is_not_retried_and_the_other_runs_are_reported(project, provider):
    provider.fault = lambda number: "quota"
    project.edit(arms={"same": {}}).run("train", "sample", "score")
    output = project.edit(arms={"paid": {"judge": provider.paid_judge()}}).snakemake("--retries", "50", ok=False)
    assert len(provider.requests) == 1
    assert "Trying to restart" not in output
    assert project.sql("SELECT arm, status FROM runs ORDER BY arm") == [
        ("e0", "finished"),
        ("paid", "failed"),
        ("same", "finished"),
    ]
    assert "the account has no credit left" in (project.results / "report.html").read_text()
