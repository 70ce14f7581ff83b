"""Studies that are too large to run."""

import pytest

from grpoflow.errors import UserError
from grpoflow.study.load import load_study

BASE = "model: org/model\ntask: {kind: story, data: prompts.jsonl}\n"
ARMS = "arms: {e0: {}}\n"
SWEEP = f"sweep: {{adapter.rank: {list(range(1, 501))}}}\n"
LONG = "x" * 500_000
STUDIES = {
    "flat list": (ARMS + "seeds: [" + "1," * 450_000 + "]", ":4: a list or block may hold at most 5,000 entries"),
    "block list": (ARMS + "seeds:\n" + "- 1\n" * 225_000, "at most 5,000 entries"),
    "arms and sweep": (SWEEP + "arms:\n" + "".join(f"  a{n}: {{}}\n" for n in range(2000)), "at most 5,000 arms"),
    "arms and seeds": (SWEEP + ARMS + f"seeds: {list(range(101))}", "at most 50,000 runs"),
    "aliased text": (ARMS + f"a: &a {LONG}\nb: [{'*a,' * 1000}]", "more than 10,000,000 characters, with aliases"),
    "inherited text": (SWEEP + ARMS + f"embedder: {LONG}", "at most 100,000,000 characters of settings"),
    "epochs": (ARMS + "train: {epochs: 1e12}", "train.epochs: should be less than or equal to 999999"),
    "group": (ARMS + "train: {group_size: 1000000000000}", "train.group_size: should be less than or equal to"),
    "step": (ARMS + "train: {group_size: 2000, prompts_per_step: 2000}", "at most 1,000,000 completions"),
    "samples": (ARMS + "eval: {samples: 1000000000000}", "eval.samples: should be less than or equal to"),
    "evaluations": (ARMS + "train: {steps: 999999, save_every: 1}\neval: {every: 1}", "at most 10,000 times"),
    "weight": (ARMS + "reward: {quality: 1e200}", "reward.quality: a weight's size may be at most 1e+15"),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_past_a_limit_is_refused_with_the_limit(tmp_path, name):
    text, message = STUDIES[name]
    (tmp_path / "study.yaml").write_text(BASE + text)
    with pytest.raises(UserError) as refusal:
        load_study(tmp_path / "study.yaml")
    assert message in str(refusal.value)
    assert len(str(refusal.value)) < 300


def test_epochs_that_come_to_too_many_steps_are_refused_before_any_job(project, cli):
    code, _, err = cli("check", project.edit(train={"epochs": 900_000}).config)
    assert code == 2
    assert "steps over" in err
    assert "the limit is 999,999" in err
