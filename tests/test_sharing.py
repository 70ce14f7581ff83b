"""Several runs in one job, on one base model."""

import json
import logging
import re
import time

import pytest
import torch
from safetensors.torch import load, load_file, save_file

from grpoflow.cohort import Cohort
from grpoflow.engines.torch import grouped
from grpoflow.models import loading
from grpoflow.pipeline.grouping import Grouping
from grpoflow.planning.memory import MemoryPlan, most_runs
from grpoflow.planning.model_shape import ModelShape
from grpoflow.system.deadline import Deadline, Interrupted
from grpoflow.train.learner import Learner
from harness import wait_for
from tiny import PROMPTS

SHARED = {"runs_per_job": 16}
LLAMA_8B = ModelShape(32, 4096, 4096, 1024, 14336, 128256)


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


def assert_same_run(ours, theirs, arm, seed):
    """The update is the run's own, so equal rollouts give equal bytes. Only the sampler rounds differently."""
    for step, expected in zip(ours.records(arm, seed), theirs.records(arm, seed), strict=True):
        assert step["rollouts"] == expected["rollouts"]
        assert step["figures"] == pytest.approx(expected["figures"], abs=1e-5)
    assert ours.adapter(arm, seed) == theirs.adapter(arm, seed)


def test_runs_that_differ_train_and_evaluate_as_they_would_alone(project, twin, monkeypatch):
    for each in (project, twin):
        other = each.folder / "other.jsonl"
        other.write_text("".join(json.dumps({"prompt": f"{prompt} a a"}) + "\n" for prompt in PROMPTS))
        arms = {
            "e1": {"reward": {"deviation": 0.5}, "adapter": {"rank": 2, "target_modules": ["k_proj", "up_proj"]}},
            "long": {"train": {"steps": 3, "max_tokens": 9, "temperature": 0.8, "top_p": 0.9, "learning_rate": 0.02}},
            "dapo": {"method": "dapo", "task": {"data": str(other)}, "train": {"group_size": 4, "beta": 0.0}},
        }
        each.edit(seeds=[1, 2], train={"steps": 2, "beta": 0.02}, eval={"samples": 4}, arms=arms, resources=SHARED)
        each.edit(reward={"tau": 5})  # so that the untrained model is not loaded to find it
    twin.run()
    loads, batches = spy(monkeypatch, loading, "load_causal_lm"), spy(monkeypatch, grouped, "decode")
    began = time.perf_counter()
    project.share("train")
    seconds = time.perf_counter() - began

    assert len(loads) == 1
    assert max(len({row.adapter for row in rows}) for _, rows, _ in batches) == 8
    # e0 and e1 have the same first batch under each seed.
    assert len(batches[0][1]) == 2 * (16 + 16 + 8)
    batches.clear()
    project.share("sample", "score").run("database")
    assert max(len({row.adapter for row in rows}) for _, rows, _ in batches) > 1
    for run in project.store.study.runs:
        assert_same_run(project, twin, *run)
        assert project.outcome(*run)["key"] == twin.outcome(*run)["key"]
    for table in ("samples", "test_samples", "(SELECT arm, seed, step FROM judge_calls WHERE stage = 'train')"):
        assert project.sql(f"FROM {table} ORDER BY ALL") == twin.sql(f"FROM {table} ORDER BY ALL")
    assert 0.2 * seconds < project.sql("SELECT sum(seconds) FROM steps")[0][0] < seconds
    log = (project.results / "logs/train/e1.seed-2.log").read_text()
    assert set(re.findall(r"(\w+ seed \d): step", log)) == {"e1 seed 2"}


def test_a_neighbour_that_is_full_of_nan_or_raises_changes_nothing(moon):
    (moon.folder / "bad.py").write_text(
        "def moon(completions, trainer_state, **_):\n"
        "    return [1 / (1 - trainer_state.global_step)] * len(completions)"
    )
    alone = moon.run("train").adapter()
    broken = moon.folder / "broken"
    (moon.results / "e0/seed-42/final").rename(broken)
    weights = load_file(broken / "adapter_model.safetensors")
    save_file({name: value * torch.nan for name, value in weights.items()}, broken / "adapter_model.safetensors")
    arms = {"nan": {"init_from": str(broken)}, "raises": {"task": {"reward": "bad.py:moon"}}, "e0": {}, "same": {}}
    moon.settings["arms"], moon.results = arms, moon.folder / "again"
    moon.edit(results=str(moon.results), resources=SHARED).share("train", "sample")

    assert moon.adapter() == moon.adapter("same") == alone
    assert "the policy's logits are not finite" in moon.outcome("nan")["reason"]
    assert "ZeroDivisionError" in moon.store.failure("train", "raises", 42).read_text()
    assert {path.name for path in moon.results.glob("store/jobs/*.sample/*")} == {"e0.seed-42", "same.seed-42"}


def test_each_run_has_its_own_modules_and_random_numbers(moon):
    for name, word in (("a", "moon"), ("b", "the")):
        (moon.folder / name).mkdir()
        (moon.folder / name / "helpers.py").write_text(f"WORD, calls = {word!r}, []")
        (moon.folder / name / "r.py").write_text(
            "import random, numpy, torch\n"
            "def score(completions, **_):\n"
            "    import helpers\n"
            "    helpers.calls.append(1)\n"
            "    noise = random.random() + numpy.random.rand() + torch.rand(()).item()\n"
            "    return [c.count(helpers.WORD) * len(helpers.calls) + noise for c in completions]"
        )
    moon.settings["arms"] = {name: {"task": {"reward": f"{name}/r.py:score"}} for name in "ab"}
    moon.edit(seeds=[1, 2], train={"steps": 3}, eval={"every": 4}, resources=SHARED)
    found = []
    for results in ("apart", "together"):
        moon.results = moon.folder / results
        moon.edit(results=str(moon.results))
        moon.run("train") if results == "apart" else moon.share("train")
        found.append([[step["rollouts"] for step in moon.records(*run)] for run in moon.store.study.runs])
    assert found[0] == found[1]


def test_identical_work_is_done_once(project, provider, monkeypatch):
    from grpoflow.judge.provider import Provider

    arms = {"other": {"judge": {"model": "other"}}, "e0": {}, "e1": {"reward": {"deviation": 0.5}}}
    project.edit(arms=arms, judge=provider.judge(concurrency=32), train={"steps": 2, "beta": 0.02}, resources=SHARED)
    passes, asked = spy(monkeypatch, Learner, "_without_gradient"), spy(monkeypatch, Provider, "ask")
    project.share("train")
    assert [project.outcome(arm)["status"] for arm in arms] == ["finished"] * 3
    assert len(asked) == len({json.dumps(body) for _, body in asked})
    assert len(passes) == 1 + 3  # the three runs have the same first batch


@pytest.mark.processes
def test_runs_with_lag_and_with_episodes_share_a_job_and_train_as_they_would_alone(game, monkeypatch):
    one_turn = {"kind": "custom", "data": str(game.data), "reward": "r.py:moon", "system": None}
    (game.folder / "r.py").write_text("def moon(completions, **_):\n    return [c.count('moon') for c in completions]")
    lagged = {"train": {"max_lag": 1}}
    arms = {"lagged": lagged, "plain": {"task": one_turn}, "later": {"task": one_turn, "train": {"max_lag": 2}}}
    game.edit(arms=arms, train={"steps": 4, "group_size": 4}, resources=SHARED)
    game.edit(eval={"suites": {"game": {"task": game.settings["task"]}}})  # so that all arms' jobs get the same keys
    assert len(Grouping(game.store, None).jobs(game.store.study.runs)) == 1
    batches = spy(monkeypatch, grouped, "decode")
    game.share("train")
    assert max(len({row.adapter for row in rows}) for _, rows, _ in batches) > 1
    together = [
        (game.adapter(*run), [step["rollouts"] for step in game.records(*run)]) for run in game.store.study.runs
    ]
    assert [row["policy_version"] for step in game.records("lagged") for row in step["rollouts"][:1]] == [0, 0, 1, 2]
    game.results = game.folder / "alone"
    game.edit(results=str(game.results)).run("train")
    for run, (weights, rollouts) in zip(game.store.study.runs, together, strict=True):
        assert [step["rollouts"] for step in game.records(*run)] == rollouts
        torch.testing.assert_close(load(game.adapter(*run)), load(weights), atol=1e-4, rtol=0)


def test_runs_that_ran_out_of_time_resume_in_another_grouping(moon, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("grpoflow"), "propagate", True)
    moon.edit(seeds=[1, 2, 3], resources=SHARED)
    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "allows", lambda *_: False)
        with pytest.raises(Interrupted, match=r"3 of e0.seed-1.and-2's runs"):
            moon.share("train")
    assert not list(moon.results.glob("store/jobs/*.train"))
    moon.edit(resources={"runs_per_job": 2}).share("train")
    assert caplog.text.count("carrying on from step 1") >= 3
    resumed, moon.results = [moon.adapter(seed=seed) for seed in (1, 2, 3)], moon.folder / "alone"
    moon.edit(results=str(moon.results)).run("train")
    assert resumed == [moon.adapter(seed=seed) for seed in (1, 2, 3)]


def test_check_shows_the_grouping_and_why(project, provider, cli):
    arms = {
        "e1": {"adapter": {"rank": 8}, "method": "rloo"},
        "full": {"adapter": {"kind": "full"}},
        "half": {"train": {"dtype": "bfloat16"}},
        "keyed": {"judge": provider.paid_judge()},
        "later": {"init_from": "e0"},
    }
    store = project.edit(seeds=[1, 2], arms=arms, resources={"runs_per_job": 3}).store
    jobs = {job.runs: job.reason for job in Grouping(store, 2).jobs(store.study.runs)}
    assert jobs == {
        **{(("e0", seed), ("e1", seed)): "resources.runs_per_job is 3" for seed in (1, 2)},
        **{(("full", seed),): "its adapter is not a LoRA on every position" for seed in (1, 2)},
        **{(("later", seed),): "differs from the first in the run that it starts from" for seed in (1, 2)},
        (("half", 1), ("half", 2)): "differs from the first in train.dtype",
        (("keyed", 1), ("keyed", 2)): "differs from the first in API keys",
    }
    code, out, _ = cli("check", project.config)
    assert code == 0
    assert re.search(r"half.seed-1.and-1 .* half: 1, 2 .* differs from the first in train.dtype", out)


def test_auto_fills_the_memory_and_leaves_no_core_idle(project):
    store = project.edit(seeds=list(range(6)), resources={"runs_per_job": "auto"}).store
    sizes = {cores: [len(job.runs) for job in Grouping(store, cores).jobs(store.study.runs)] for cores in (1, 4, None)}
    assert sizes == {1: [6], 4: [1, 2, 1, 2], None: [6]}
    arm = project.edit(adapter={"rank": 64}, train={"gradient_checkpointing": True}).store.study.arms["e0"]
    counts = [most_runs(LLAMA_8B, arm, card, "torch", 100) for card in (24, 80, 141)]
    assert 1 == counts[0] < counts[1] < counts[2] < 100
    assert not MemoryPlan(LLAMA_8B, arm, 80, "torch", counts[1]).faults
    assert MemoryPlan(LLAMA_8B, arm, 80, "torch", counts[1] + 1).faults


def test_an_interrupt_closes_what_every_run_holds(moon):
    closed = []
    with pytest.raises(KeyboardInterrupt), Cohort(moon.store, [("e0", 1), ("e0", 2)]) as cohort:  # noqa: PT012
        for member in cohort.members:
            member.stack.callback(closed.append, member.seed)
        with cohort.members[0].working():
            raise KeyboardInterrupt
    assert closed == [1, 2]


@pytest.mark.processes
def test_the_workflow_trains_only_what_is_needed_and_outlasts_a_failed_run_and_a_kill(moon):
    def trained(output):
        return sorted(set(re.findall(r"(\w+ seed \d): step", output)))

    (moon.folder / "bad.py").write_text("def moon(completions, **_):\n    raise KeyError('no such thing')")
    arms = {"e1": {"train": {"learning_rate": 0.02}}, "bad": {"task": {"reward": "bad.py:moon"}}}
    moon.edit(seeds=[1, 2], arms=arms, resources=SHARED, train={"steps": 12}, eval={"every": 12})
    with moon.running(moon.results / "e1/final", moon.results / "e0/seed-2/final"):
        wait_for(lambda: moon.store.arm("e1").is_ready)
        wait_for(moon.store.arm("e1").run(1).step_file(3).exists)
    assert trained((moon.folder / "background.log").read_text()) == ["e0 seed 2", "e1 seed 1"]

    output = moon.snakemake(ok=False)
    assert "train: 6 runs share this job" in output
    assert "e1 seed 1: carrying on from step" in output
    assert "error: train.bad.2: bad.py:moon raised KeyError" in output
    statuses = moon.sql("SELECT arm, status, count(chosen_step) FROM runs GROUP BY ALL ORDER BY ALL")
    assert statuses == [("bad", "failed", 0), ("e0", "finished", 2), ("e1", "finished", 2)]

    published = (moon.results / "e0/seed-1/run.json").stat().st_mtime_ns
    del moon.settings["arms"]["bad"]
    moon.edit(seeds=[1, 2, 3])
    assert re.findall(r"^(train|publish) +(\d+)$", moon.snakemake("-n"), re.M)[:2] in (
        [("train", "1"), ("publish", "2")],
        [("publish", "2"), ("train", "1")],
    )
    assert trained(moon.snakemake()) == ["e0 seed 3", "e1 seed 3"]
    assert (moon.results / "e0/seed-1/run.json").stat().st_mtime_ns == published
    assert "Nothing to be done" in moon.snakemake("-n")
    assert "Nothing to be done" in moon.edit(resources={"runs_per_job": 1}).snakemake("-n")
