"""Arms that share their first steps, and runs that share files."""

import re

import pytest

from grpoflow.errors import UserError
from grpoflow.store import seals


@pytest.fixture
def forked(moon):
    arms = {"e0": {}, "stem": {"train": {"steps": 2}}, "same": {"fork_from": "stem"}}
    return moon.edit(train={"warmup_steps": 4}, eval={"samples": 2}, arms=arms)


def test_a_fork_goes_on_as_an_unbroken_run_would_but_under_its_own_settings(forked):
    forked.stage("train", "e0", 42, store=forked.edit(train={"steps": 6}).prepare())  # it keeps no state of step 2
    forked.edit(arms={"slow": {"fork_from": "stem", "train": {"learning_rate": 1e-3}, "reward": {"overlong": 1}}}).run()
    assert forked.adapter("same") == forked.adapter("e0") != forked.adapter("slow")
    assert forked.records("same") == forked.records("e0")
    rates = [rate for (rate,) in forked.sql("SELECT learning_rate FROM steps WHERE arm = 'slow' ORDER BY step")]
    assert rates == pytest.approx([0, 0.0025, 0.0005, 0.00075, 0.001, 0.001])
    stem, slow = (forked.store.arm(name).run(42) for name in ("stem", "slow"))
    assert slow.step_file(2).samefile(stem.step_file(2))
    assert forked.edit(arms={"stem": {"train": {"temperature": 0.5}}}).store.arm("slow").run(42).spec != slow.spec


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"fork_from": "stme"}, "no arm 'stme'; did you mean 'stem'"),
        ({"train": {"steps": 2}}, "this arm more"),
        ({"train": {"schedule": "cosine"}}, "train.schedule: constant"),
        ({"adapter": {"rank": 2}}, "adapter differs from that of stem"),
        ({"task": {"test_share": 0.3}}, "has other training prompts"),
    ],
)
def test_a_fork_that_cannot_go_on_is_refused(forked, arm, message):
    del forked.settings["arms"]["e0"]
    with pytest.raises(UserError, match=re.escape(message)):
        forked.edit(arms={"same": arm}).run("train")


def test_equal_files_that_can_be_made_again_are_kept_once(moon, monkeypatch):
    monkeypatch.setattr(seals, "_LEAST_LINKED_BYTES", 1000)
    arms = {"e1": {"train": {"learning_rate": 0.02}}}
    moon.edit(arms=arms, train={"steps": 2}, eval={"samples": 2}, resources={"runs_per_job": 2}).share("train").update()
    one, other = (moon.store.arm(name).run(42) for name in ("e0", "e1"))
    file, adapter = "adapter_model.safetensors", moon.adapter()
    assert (one.weights(0) / file).samefile(other.weights(0) / file)
    assert (moon.results / "e0/final" / file).samefile(moon.results / "e0/seed-42/final" / file)
    assert not moon.update()
    (moon.results / "e0/final" / file).write_bytes(b"overwritten")
    assert (moon.update(), moon.adapter()) == ({"publish", "final"}, adapter)
