"""The API judge, its cache, ledger and budget, against a provider on loopback."""

import json
import os
import socket
import time
from pathlib import Path

import duckdb
import pytest

from grpoflow.errors import UserError
from grpoflow.judge import Caller, JudgeStopped, build_judge
from grpoflow.judge.budget import Budget
from grpoflow.report.cost import load_ledger
from grpoflow.system.secrets import take_secret
from mock_provider import KEY

ITEMS = [("A prompt.", f"Story number {n}.") for n in range(40)]


def judge_of(project, settings):
    store = project.edit(judge=settings).store
    return build_judge(store, store.study.arms["e0"].judge, Caller("train", "e0", 42))


def ledger(project, query):
    with duckdb.connect() as db:
        load_ledger(db, project.store)
        return db.execute(query).fetchall()


def test_a_verdict_is_paid_for_once(project, provider):
    scores = judge_of(project, provider.judge()).rate(ITEMS[:3] * 2, 1)
    assert scores[:3] == scores[3:]
    assert judge_of(project, provider.judge(concurrency=1, price_in=5.0)).rate(ITEMS[:4], 2)[:3] == scores[:3]
    assert len(provider.requests) == 4
    hits = ledger(
        project, "SELECT count(*), sum(cost_usd), sum(input_tokens), min(saved_usd) > 0 FROM judge_calls WHERE cached"
    )
    assert hits == [(6, 0, 0, True)]
    judge_of(project, provider.judge(structured=True, temperature=None)).rate(ITEMS[:1], 3)
    assert provider.requests[4]["response_format"]["json_schema"]["strict"]
    assert "temperature" not in provider.requests[4]


def test_a_running_job_sees_another_jobs_verdicts(project, provider):
    first, second = (judge_of(project, provider.judge()) for _ in range(2))
    second.rate(ITEMS[:1], 1)
    assert first.rate(ITEMS[:5], 1) == second.rate(ITEMS[:5], 1)
    assert len(provider.requests) == 5


def test_twelve_calls_at_once_and_a_rate_limit(project, provider):
    provider.delay = 0.5
    judge_of(project, provider.judge()).rate(ITEMS[:24], 1)
    assert provider.most_in_flight == 12
    provider.delay = 0
    judge_of(project, provider.judge(requests_per_minute=300.0)).rate(ITEMS[24:30], 1)
    assert provider.times[-1] - provider.times[-6] > 0.8


def test_retry_after_is_honoured(project, provider):
    provider.fault = {0: "wait_a_second"}.get
    assert judge_of(project, provider.judge()).rate(ITEMS[:1], 1) != [None]
    assert provider.times[1] - provider.times[0] >= 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("bad_key", "refused the key"),
        *((fault, "no credit") for fault in ("quota", "credit", "spend_limit", "402", "402_in_200")),
        *((fault, "does not know this model") for fault in ("no_model", "bad_model")),
        ("wait_a_day", "a wait of 86400 s"),
    ],
)
def test_what_no_retry_mends_stops_at_once(project, provider, fault, message):
    provider.fault = lambda number: fault
    with pytest.raises(JudgeStopped, match=message) as stop:
        judge_of(project, provider.judge(concurrency=2)).rate(ITEMS, 1)
    assert len(provider.requests) <= 2
    assert KEY not in str(stop.value)


@pytest.mark.parametrize(("fault", "attempts"), [("prose", 3), ("500", 7), ("filtered", 1)])
def test_a_failure_is_neither_a_score_nor_cached(project, provider, fault, attempts):
    provider.fault = lambda number: fault if number < attempts else None
    judge = judge_of(project, provider.judge(concurrency=1))
    assert [score is None for score in judge.rate(ITEMS[:3], 1)] == [True, False, False]
    assert len(provider.requests) == attempts + 2
    assert None not in judge.rate(ITEMS[:3], 2)


def test_below_the_coverage_floor_the_judge_stops_paying(project, provider):
    provider.fault = lambda number: "empty" if number >= 10 else None
    with pytest.raises(JudgeStopped, match=r"9 of the last 40 completions got no verdict.*unusable"):
        judge_of(project, provider.judge(concurrency=1)).rate(ITEMS, 1)
    assert len(provider.requests) <= 10 + 11 * 3


def test_the_probe_is_paid_for_once_and_still_finds_a_bad_key(project, provider, monkeypatch):
    for _ in range(2):
        judge_of(project, provider.judge()).probe()
    assert "MOCK_JUDGE_KEY" not in os.environ
    monkeypatch.setenv("MOCK_JUDGE_KEY", "wrong")
    take_secret.cache_clear()
    with pytest.raises(JudgeStopped, match="refused the key"):
        judge_of(project, provider.judge()).probe()
    assert len(provider.verdicts) == 1


def test_a_key_that_may_chat_but_not_list_models_passes_the_probe(project, provider):
    provider.lists_models = False
    for _ in range(2):
        judge_of(project, provider.judge()).probe()
    assert ledger(project, "SELECT sum(cost_usd) FROM judge_calls") == [(pytest.approx(provider.dollars),)]
    assert len(provider.verdicts) == 2


def test_a_rate_limit_that_outlasts_the_retries_slows_the_calls_and_loses_no_verdict(project, provider):
    provider.fault = lambda _: "rate_limit" if not provider.times or time.monotonic() < provider.times[0] + 1 else None
    assert None not in judge_of(project, provider.judge(retries=1, backoff=0.0)).rate(ITEMS, 1)
    assert 2 < provider.faults["rate_limit"] < 40


def test_a_rate_limit_that_outlasts_its_deadline_stops_the_job(project, provider):
    provider.fault = lambda _: "rate_limit"
    with pytest.raises(JudgeStopped, match="every call has been rate-limited"):
        judge_of(project, provider.judge(rate_limit_wait=0.3)).rate(ITEMS, 1)


def test_ollama_is_sent_the_cap_that_it_reads_and_its_verdicts_keep_their_keys(project, provider):
    provider.fingerprint = "fp_ollama"
    judge_of(project, provider.judge(concurrency=1)).rate(ITEMS[:3], 1)
    judge_of(project, provider.judge()).rate(ITEMS[:3], 2)
    assert [request.get("max_tokens") for request in provider.requests] == [None, 300, 300]


def test_another_server_that_ignores_the_cap_gets_one_warning(project, provider, monkeypatch):
    warnings = []
    monkeypatch.setattr("grpoflow.judge.provider.log.warning", lambda text, *args: warnings.append(text % args))
    judge_of(project, provider.judge(concurrency=1, max_tokens=5)).rate(ITEMS[:3], 1)
    assert ["ignores max_completion_tokens: 5" in warning for warning in warnings] == [True]
    assert not any("max_tokens" in request for request in provider.requests)


def test_a_call_does_not_reopen_the_journals_of_jobs_that_have_ended(project, provider, monkeypatch):
    settings, opened, real = provider.judge(budget_usd=99.0), [], Path.open
    judge_of(project, settings).rate(ITEMS[:1], 1)
    ended = list(project.results.glob("store/*/*.jsonl"))
    for path in ended:
        os.utime(path, (0, 0))
    monkeypatch.setattr(Path, "open", lambda path, *args, **kw: opened.append(path) or real(path, *args, **kw))
    judge_of(project, settings).rate(ITEMS, 2)
    assert [opened.count(path) <= 3 for path in ended] == [True, True]
    assert len(provider.requests) == len(ITEMS)


def test_a_missing_key_or_server_is_an_error(project, provider):
    with pytest.raises(JudgeStopped, match=r"\$NO_SUCH_KEY, is not set"):
        judge_of(project, provider.judge(api_key_env="NO_SUCH_KEY"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        judge = judge_of(project, provider.judge(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}", retries=1))
        with pytest.raises(JudgeStopped, match="unreachable"):
            judge.probe()
    assert ledger(project, "SELECT status, cost_usd FROM judge_calls") == [("unreachable", 0)] * 2


def test_an_unknown_price_is_null_and_a_reported_cost_wins(project, provider, cli):
    unpriced = provider.judge(price_in=None, price_cached=None, price_out=None)
    provider.usage = {"prompt_tokens": 32, "completion_tokens": 9, "total_tokens": 135}
    judge_of(project, unpriced).rate(ITEMS[:1], 1)
    assert json.loads(cli("cost", project.config, "--json")[1])["total_usd"] is None
    provider.usage["cost"] = 0.25
    judge_of(project, provider.judge()).rate(ITEMS[1:2], 2)
    priced = ledger(project, "SELECT output_tokens, cost_usd FROM judge_calls ORDER BY step")
    assert priced == [(103, pytest.approx((32 * 100 + 103 * 400) / 1e6)), (103, 0.25)]


def test_the_budget_counts_as_the_database_does_and_includes_a_superseded_judge(project, provider):
    provider.fault = lambda number: ["empty", None, "500", None][number % 4]
    judge_of(project, provider.judge(model="old", concurrency=1)).rate(ITEMS[:5], 1)
    judge_of(project, provider.judge(concurrency=1, budget_usd=99.0)).rate(ITEMS[:5], 1)
    budget = Budget(project.store.ledger, project.store.study)
    budget.check(0)
    assert budget.spent == pytest.approx(provider.dollars)
    assert ledger(project, "SELECT sum(cost_usd) FROM judge_calls") == [(pytest.approx(provider.dollars),)]


def test_a_provider_that_reports_no_usage_cannot_outrun_the_budget(project, provider):
    provider.usage = {"nothing": 0}
    with pytest.raises(JudgeStopped, match="budget"):
        judge_of(project, provider.judge(budget_usd=0.5)).rate(ITEMS, 1)
    assert 0 < provider.dollars < 0.5


def test_a_torn_last_line_loses_no_other(project, provider):
    judge_of(project, provider.judge(concurrency=1)).rate(ITEMS[:5], 1)
    for path in project.results.glob("store/*/*.jsonl"):
        path.write_bytes(path.read_bytes()[:-20])
    judge_of(project, provider.judge(budget_usd=99.0)).rate(ITEMS[:5], 2)
    assert len(provider.requests) == 6
    rows = ledger(
        project, "SELECT status, cached, count(*), count(cost_usd) FROM judge_calls GROUP BY ALL ORDER BY ALL"
    )
    assert rows == [("ok", False, 5, 5), ("ok", True, 4, 4), ("unknown", False, 1, 0)]


def test_a_ledger_of_a_later_format_is_refused(project):
    project.store.ledger.mkdir(parents=True)
    (project.store.ledger / "new.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(UserError, match="has format 2"):
        ledger(project, "FROM judge_calls")


def test_a_second_opinion_and_a_new_rubric_without_resampling(project, provider, tmp_path):
    import tiny

    rubric = tmp_path / "rubric.j2"
    rubric.write_text("First: {{ completion }}")
    second = {"judge": provider.judge(rubric=str(rubric)), "embedder": str(tiny.make_embedder(tmp_path / "e", 1))}
    project.edit(eval=second).run()
    differing = "SELECT bool_or(quality <> train_quality), bool_or(deviation <> train_deviation) FROM samples"
    assert project.sql(differing) == [(True, True)]
    assert "Quality, by the training judge" in project.report()

    def made():
        return project.trained(), {
            path: path.stat().st_mtime_ns for path in project.results.glob("store/samples/*/samples.json")
        }

    before, qualities = made(), project.sql("SELECT quality FROM samples")
    rubric.write_text("Second: {{ completion }}")
    assert project.run().sql("SELECT quality FROM samples") != qualities
    assert made() == before
