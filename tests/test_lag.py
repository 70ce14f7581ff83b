"""`train.max_lag`."""

import shutil
import threading

import pytest

from grpoflow.errors import UserError
from grpoflow.system.deadline import OutOfTime
from grpoflow.train import collector
from grpoflow.train.learner import Learner


@pytest.mark.parametrize(
    ("lag", "changes"),
    [(1, {}), (2, {"train": {"drop_tied": True, "max_refills": 1, "group_size": 4, "minibatches": 2, "beta": 0.02}})],
)
def test_lag_keeps_its_schedule_is_not_taken_for_divergence_and_resumes_exactly(moon, monkeypatch, lag, changes):
    moon.edit(train={"max_lag": lag, "steps": 7, "learning_rate": 0.03}).edit(**changes)
    unbroken, weights = moon.run("train").records(), moon.adapter()
    assert moon.outcome()["status"] == "finished"
    versions = [{row["policy_version"] for row in record["rollouts"]} for record in unbroken]
    assert versions == [{max(0, step - lag)} for step in range(7)]
    assert max(record["figures"]["logprob_gap"] for record in unbroken) < 1e-4
    assert max(record["figures"]["lagged_logprob_gap"] or 0 for record in unbroken) > 0.1

    shutil.rmtree(moon.results)
    moon.edit(train={"steps": 4}).run("train")
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_END_TIME", "1")
        with pytest.raises(OutOfTime, match="saved at step 5"):
            moon.edit(train={"steps": 7}).run("train")
    assert (moon.run("train").records(), moon.adapter()) == (unbroken, weights)


def test_the_next_batch_is_sampled_during_the_update(moon, monkeypatch):
    sampling, updating, draw, update = threading.Event(), threading.Event(), collector.draw, Learner.update

    def meet_in_draw(draws):
        if draws[0].occasion[-1] == 2:
            sampling.set()
            assert updating.wait(20)
        return draw(draws)

    def meet_in_update(*args):
        updating.set()
        assert sampling.wait(20)
        return update(*args)

    monkeypatch.setattr(collector, "draw", meet_in_draw)
    monkeypatch.setattr(Learner, "update", meet_in_update)
    assert moon.edit(train={"max_lag": 1, "steps": 2}).run("train").outcome()["status"] == "finished"


def test_a_sampler_with_the_wrong_weights_is_still_caught(moon, monkeypatch):
    monkeypatch.setattr("grpoflow.train.requests.copy_weights", lambda *_: None)
    moon.edit(train={"max_lag": 1, "steps": 7, "learning_rate": 0.03}).run("train")
    assert "log-probabilities differ" in moon.outcome()["reason"]


def test_the_loss_corrects_for_the_lag(moon):
    moon.edit(
        train={"max_lag": 1, "steps": 2, "prompts_per_step": 8},
        arms={"raw": {"trl": {"vllm_importance_sampling_correction": False}}},
    )
    corrected, raw = (
        [step["figures"]["grad_norm"] for step in moon.run("train").records(arm)] for arm in ("e0", "raw")
    )
    assert corrected[0] == pytest.approx(raw[0], rel=1e-4)
    assert corrected[1] != pytest.approx(raw[1], rel=1e-2)


@pytest.mark.parametrize(("body", "message"), [("time.sleep(5)", "reward_timeout"), ("1 / 0", "ZeroDivisionError")])
def test_a_reward_that_hangs_or_raises_while_the_next_batch_is_sampled_is_an_error(moon, body, message):
    (moon.folder / "r.py").write_text(f"import time\ndef moon(completions, **_):\n    {body}")
    with pytest.raises(UserError, match=message):
        moon.edit(train={"max_lag": 1}, resources={"reward_timeout": 0.3}).run("train")
