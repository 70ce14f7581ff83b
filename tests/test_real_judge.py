"""The API judge against a real OpenAI-compatible server: vLLM on loopback, serving SmolLM2."""

import re

import duckdb
import httpx2
import pytest

from grpoflow.judge import Caller, JudgeStopped, build_judge
from grpoflow.report.cost import load_ledger
from harness import serve_vllm

pytestmark = [pytest.mark.slow, pytest.mark.vllm]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITEMS = [("A lost key.", f"{name} found a key under the mat, and built a door for it.") for name in ("Ana", "Bo", "Cy")]


def test_verdicts_errors_and_the_servers_own_token_count(project, monkeypatch):
    def judge(**settings):
        store = project.edit(judge=settings).store
        return build_judge(store, store.study.arms["e0"].judge, Caller("calibrate"))

    monkeypatch.setenv("REAL_KEY", "server-key")
    monkeypatch.setenv("WRONG_KEY", "wrong")
    plain_json = '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
    with serve_vllm(MODEL, "--max-model-len=1024", plain_json) as url:
        local = {"kind": "api", "base_url": f"{url}/v1", "model": MODEL, "api_key_env": "REAL_KEY", "timeout": 300.0}
        scores = judge(**local, structured=True, max_tokens=150, temperature=0.7, verdict_retries=4).rate(ITEMS, None)
        assert sum(score is not None for score in scores) >= 2
        with pytest.raises(JudgeStopped, match="unusable: ended by length"):
            judge(max_tokens=2, verdict_retries=0).probe()
        with pytest.raises(JudgeStopped, match="does not know this model"):
            judge(model="no-such-model").probe()
        with pytest.raises(JudgeStopped, match="refused the key"):
            judge(api_key_env="WRONG_KEY").probe()
        metrics = httpx2.get(f"{url}/metrics", trust_env=False).text

    counted = [
        float(re.search(rf"^vllm:{name}_tokens_total\S* (\S+)", metrics, re.M)[1]) for name in ("prompt", "generation")
    ]
    with duckdb.connect() as db:
        load_ledger(db, project.store)
        assert db.sql("SELECT sum(input_tokens), sum(output_tokens) FROM judge_calls").fetchall() == [tuple(counted)]
