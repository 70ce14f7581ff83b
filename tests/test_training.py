"""Training on a tiny model, stage by stage in this process."""

import json
import logging
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM

from grpoflow.config.settings import GuardrailConfig
from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Batch, Example
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.errors import UserError
from grpoflow.explain.diagnosis import cause_of_ties
from grpoflow.judge import Caller, build_judge
from grpoflow.models.onednn import use_onednn
from grpoflow.train import guardrail
from grpoflow.train.head import head_logprobs
from grpoflow.train.learner import Learner
from grpoflow.train.schedule import PromptSchedule
from stock import PATHS, Built, rows_of, train_by
from tiny import PROMPTS


def test_reward_rises(project):
    """Rounding differs between CPUs and reroutes a run, so the batch is one at which any seed learns."""
    train = {"steps": 20, "save_every": 20, "learning_rate": 0.003, "prompts_per_step": 8, "micro_batch_size": 64}
    project.edit(train=train, eval={"every": 20, "samples": 24}).run()
    [(early, late)] = project.sql("SELECT avg(reward) FILTER (step <= 5), avg(reward) FILTER (step > 15) FROM steps")
    (before,), (after,) = project.sql("SELECT value FROM metrics WHERE metric = 'gate_pass' ORDER BY step")
    assert late > early + 0.7
    assert after > before + 0.15


def test_each_step_records_its_figures_and_rollouts(project):
    records = project.edit(train={"beta": 0.05, "gradient_checkpointing": True}).run("train").records()
    first, last = records[0]["figures"], records[-1]["figures"]
    assert [len(record["rollouts"]) for record in records] == [16] * 4
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert last["kl"] > 1e-3
    assert last["logprob_gap"] < 1e-4
    assert min(last["entropy"], last["grad_norm"], last["tokens"]) > 0
    assert any(record["figures"]["coverage"] is not None for record in records)
    assert last["clip_ratio"] == 0
    assert sum(share for name, share in first.items() if name.startswith("gate_")) == 1
    model = AutoPeftModelForCausalLM.from_pretrained(project.results / "e0/seed-42/final")
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("cpu", ["AVX2", "AVX512"])
def test_the_sliced_head_gives_the_softmax_its_entropy_and_its_gradient(monkeypatch, cpu):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 2500, bias=False).requires_grad_(False)
    hidden, labels = (20 * torch.randn(70, 8)).requires_grad_(), torch.randint(2500, (70,))
    exact = torch.distributions.Categorical(logits=hidden.double() @ head.weight.double().T / 0.7)
    found = head_logprobs(hidden, head, labels, 0.7)
    torch.testing.assert_close(found, (exact.log_prob(labels), exact.entropy()), atol=1e-4, rtol=0, check_dtype=False)
    gradients = [
        torch.autograd.grad(values @ labels.to(values), hidden) for values in (found[0], exact.log_prob(labels))
    ]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=1e-4)


def test_frozen_layers_give_the_same_values_and_gradients_through_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 9), torch.nn.Linear(9, 3, bias=False))
    model[1:].requires_grad_(False)
    x = torch.randn(40, 2, 5).transpose(0, 1)

    def values():
        y = model(x)
        return y, *torch.autograd.grad(y.square().sum() + y.sum(), list(model[0].parameters()))

    expected = values()
    use_onednn(model)
    assert [type(layer) is torch.nn.Linear for layer in model] == [True, False, False]
    torch.testing.assert_close(values(), expected, atol=1e-4, rtol=1e-5)


def test_arms_share_their_first_rollouts_and_then_part(project):
    project.edit(arms={"e1": {"reward": {"deviation": 0.5}}, "same": {}}).run()
    e0, e1 = (
        [[row["completion"] for row in step["rollouts"]] for step in project.records(arm)] for arm in ("e0", "e1")
    )
    assert e0[0] == e1[0]
    assert project.adapter("e1") != project.adapter("e0") == project.adapter("same")
    assert project.sql("SELECT DISTINCT estimate FROM contrasts WHERE arm = 'same'") == [(0,)]
    assert len(list(project.results.glob("store/samples/*/samples.json"))) == (1 + 2 * 2) + (1 + 2)


@pytest.mark.parametrize(("path", "shift"), [*((path, 0) for path in PATHS), ("packed", 0.5), ("packed", -5)])
def test_the_gradient_is_the_advantage_weighted_log_likelihood_of_judged_rows(project, monkeypatch, path, shift):
    """Worked out here without TRL, with one verdict withheld, and a sampler whose log-probs are off by `shift`."""
    train_by(path, monkeypatch)

    def shifted(*args, generate=TorchEngine.generate):
        return (replace(sample, logprobs=[p + shift for p in sample.logprobs]) for sample in generate(*args))

    monkeypatch.setattr(TorchEngine, "generate", shifted)
    arm = project.prepare().arm("e0")
    judge = build_judge(arm.store, arm.config.judge, Caller("test"))
    monkeypatch.setattr(judge, "rate", lambda items, step, rate=judge.rate: [None, *rate(items, step)[1:]])
    monkeypatch.setattr("grpoflow.train.run.Learner", lambda *args: Learner(*args[:-1], shares_weights=not shift))
    built = Built(project, judge=judge)
    batch = built.first_batch()
    advantages = np.concatenate([group.advantages for group in batch.groups])
    assert np.isnan(advantages).sum() == 1

    total = tokens = 0
    for row, advantage in zip(rows_of(batch), advantages, strict=True):
        if not np.isnan(advantage):
            completion = list(row.token_ids[row.prompt_length :])
            logits = built.model(torch.tensor([row.token_ids])).logits[0, row.prompt_length - 1 : -1]
            total -= (
                min(np.exp(-shift), 3) * advantage * logits.log_softmax(-1)[range(len(completion)), completion].sum()
            )
            tokens += len(completion)
    expected = list(torch.autograd.grad(total / tokens, built.parameters))
    torch.testing.assert_close(built.gradient(batch)[1], expected, atol=1e-5, rtol=1e-3)
    assert any(gradient.any() for gradient in expected)


def test_an_extended_run_equals_an_unbroken_one_across_epochs(project, twin):
    for each in (project, twin):
        each.write_prompts(PROMPTS[:8])
        each.edit(train={"steps": 8, "beta": 0.02}, adapter={"dropout": 0.05})
    twin.run("train")
    first = project.edit(train={"steps": 3}).run("train").trained()
    project.edit(train={"steps": 8}).run("train")
    assert project.adapter() == twin.adapter()
    assert project.records() == twin.records()
    assert len(set(project.trained().values()) - set(first.values())) == 5


def test_a_shortened_run_takes_an_existing_checkpoint(project):
    first = project.edit(train={"steps": 8}).run("train").trained()
    project.edit(train={"steps": 2}).run("train")
    assert set(project.trained().values()) == set(first.values())
    assert project.outcome()["steps"] == len(project.records()) == 2


def test_a_torn_checkpoint_falls_back_to_the_one_before(project):
    whole, before = project.run("train").adapter(), project.trained()
    run = project.store.arm("e0").run(42)
    run.reopen()
    shutil.rmtree(project.results / "e0")
    (run.weights(4) / "adapter_model.safetensors").write_bytes(whole[:100])
    assert project.run("train").adapter() == whole
    assert sorted(int(path.stem) for path, time in project.trained().items() if time != before[path]) == [3, 4]


def test_keep_thins_weights_and_only_the_last_two_keep_the_optimiser(project):
    project.edit(train={"steps": 7, "save_every": 1, "keep": 3}, eval={"every": 3}).run("train")
    run = project.store.arm("e0").run(42)
    assert run.saved_steps() == [0, 3, 6, 7]
    assert [step for step in run.saved_steps() if (run.trainer_state(step) / "optimizer.pt").exists()] == [6, 7]


@pytest.mark.parametrize("learning_rate", [1e30, 1e6, 10.0])
def test_a_diverged_run_is_stopped_and_keeps_sound_weights(project, learning_rate):
    outcome = project.edit(train={"learning_rate": learning_rate, "save_every": 1}).run().outcome()
    assert "which ruins most models" in project.store.study.warnings[0]
    assert (outcome["status"], outcome["final_step"]) == ("stopped", 0)
    assert project.sql("SELECT status, reason FROM runs") == [("stopped", outcome["reason"])]
    assert "diverged" in project.report()


def test_a_guardrail_stop_keeps_the_checkpoint_before_the_failing_window(project, monkeypatch):
    monkeypatch.setattr(guardrail, "collapse", lambda history, *_: "it fell" if len(history) == 7 else None)
    outcome = project.edit(train={"steps": 20}, guardrail={"window": 3}).run().outcome()
    assert (outcome["status"], outcome["steps"], outcome["final_step"]) == ("stopped", 7, 4)
    assert project.sql("SELECT max(step) FROM metrics") == [(4,)]
    assert "guardrail at step 7: it fell" in project.report()


def history(first, last, steps=25):
    names = ("gate_pass", "deviation", "quality")
    return [dict(zip(names, figures, strict=True)) for figures in [first] * 25 + [last] * steps]


@pytest.mark.parametrize(
    ("first", "last", "reason"),
    [
        ((0.9, 0.5, 6), (0.5, 0.5, 6), "gate pass fell from 0.90 to 0.50"),
        ((0.9, 0.5, 6), (0.0, None, None), "gate pass fell from 0.90 to 0.00"),
        ((0.9, 0.5, 6), (0.9, 0.6, 4.5), "deviation rose from 0.50 to 0.60 while quality fell from 6.0 to 4.5"),
        ((0.9, 0.5, 6), (0.6, 0.5, 6), None),
        ((0.3, 0.5, 6), (0.1, 0.5, 6), None),
        ((0.9, 0.5, 6), (0.9, 0.6, 5.5), None),
        ((0.9, 0.5, 6), (0.9, 0.5, 2), None),
    ],
)
def test_guardrail(first, last, reason):
    assert guardrail.collapse(history(first, last), GuardrailConfig()) == reason
    assert guardrail.collapse(history(first, last, steps=24), GuardrailConfig(window=25)) is None
    assert guardrail.collapse(history(first, last), GuardrailConfig(enabled=False)) is None


def test_a_run_of_tied_steps_is_reported_at_once_with_its_cause():
    steps = [{"tied_groups": 0.5, "reward": reward} for reward in (0.0, 1.0, 1.5)]
    steps += [{"tied_groups": 1.0, "entropy": 2.0, "gate_pass": 1.0, "reward": 2.0}] * 60
    warned = [last for last in range(1, 64) if guardrail.stalled(steps[:last], GuardrailConfig())]
    assert warned == [3 + 5, 3 + 25, 3 + 50]
    assert "levelled off at 2.00" in cause_of_ties(steps[3:], steps[:3])


def test_tied_groups_warn_and_do_not_stop(project, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grpoflow"), "handlers", [caplog.handler])
    assert project.edit(task={"min_words": 99}, guardrail={"window": 2}).run().outcome()["status"] == "finished"
    assert "every group of the last 2 steps was tied" in caplog.text
    assert re.search("Likely cause, (truncated|tied: .* 100% of completions fail, most as too_short)", caplog.text)
    assert "no diversity to show" in project.report()


def test_each_epoch_is_a_new_shuffle_without_repeats():
    def prompts(seed):
        examples = [Example(str(row), "") for row in range(7)]
        schedule = PromptSchedule(examples, seed, TrainConfig(prompts_per_step=2))
        return [example.id for step in range(1, 7) for example in schedule.prompts(Batch(step), frozenset())]

    order = prompts(1)
    assert len(set(order[:6])) == len(set(order[6:])) == 6
    assert order[:6] != order[6:]
    assert prompts(1) == order != prompts(2)


def test_too_few_prompts_for_a_step(project):
    project.write_prompts(PROMPTS[:3])
    with pytest.raises(UserError, match="leaves only 1 training prompts"):
        project.run("train")


@pytest.mark.processes
def test_wandb_offline_and_tensorboard(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(project.folder)}
    project.edit(logging={"wandb": True, "tensorboard": True}).prepare()
    project.snakemake(project.results / "e0/seed-42/run.json")
    [events] = project.results.glob("logs/tensorboard/e0-seed-42-*")
    logged = [event.value for event in EventAccumulator(str(events)).Reload().Scalars("train/reward")]
    assert logged == pytest.approx([record["figures"]["reward"] for record in project.records()])
    [offline] = project.results.glob("logs/wandb/offline-run-*/*.wandb")
    assert b"train/gate_pass" in offline.read_bytes()
    assert json.dumps(project.outcome()["config"]["logging"]) == '{"wandb": true, "tensorboard": true}'


@pytest.mark.parametrize(
    ("first", "last", "reason"),
    [
        ([0.2, 0.3], [0.0, 0.05], "correctness fell from 0.25 to 0.02"),
        ([0.2, 0.3], [0.15, 0.2], None),
        ([0] * 9 + [0.1], [0], None),
    ],
)
def test_a_task_without_gates_stops_when_its_reward_collapses_beyond_noise(first, last, reason):
    steps = [{"correctness": value} for values in (first, last) for value in (values * 25)[:25]]
    assert guardrail.collapse(steps, GuardrailConfig(), "correctness") == reason


@pytest.mark.parametrize(
    ("weights", "first", "last", "reason"),
    [
        ({"length": -1}, 40, 5, None),
        ({"length": -1}, 5, 40, "length rose from 5.00 to 40.00"),
        ({"length": -3, "right": 1}, 40, 5, "right fell from 40.00 to 5.00"),
    ],
)
def test_a_penalty_collapses_by_rising(weights, first, last, reason):
    steps = [dict.fromkeys(weights, value) for value in [first] * 25 + [last] * 25]
    assert guardrail.collapse(steps, GuardrailConfig(), *guardrail.main_channel(weights)) == reason
