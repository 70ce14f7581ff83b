"""Every kind of adapter, starting points and the trainer's settings, on tiny models."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

import grpoflow
import tiny
from grpoflow.errors import UserError
from grpoflow.models.positions import prompt_lengths
from stock import (
    ADVANTAGES,
    PATHS,
    Built,
    batch_of,
    off_policy,
    rows_of,
    stock_gradient,
    stock_inputs,
    stock_twin,
    train_by,
)

KINDS = {
    "lora": {"rank": 1, "target_modules": ["v_proj", "down_proj"]},
    "full": {"kind": "full"},
    "prefill": {"position": "prefill"},
    "loreft": {"kind": "loreft", "position": "f2+l2"},
    "direft": {"kind": "direft", "layers": [1]},
    "own": {"kind": "mine.py:Shift", "options": {"scale": 10}},
}
POSITIONS = ("all", "prefill", "first", "last", "f2+l1")
IDS = torch.tensor([[7, 8, 9, 10, 11, 12]])


@pytest.fixture
def study(moon):
    return moon


def weights(study, arm):
    return {path.name: path.read_bytes() for path in (study.results / arm / "seed-42/final").glob("*.safetensors")}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_starts_as_the_identity_learns_resumes_and_loads(study, kind):
    batch = {"prompts_per_step": 6, "micro_batch_size": 24}
    study.edit(train={"steps": 24, "save_every": 12, "beta": 0.001, **batch}, eval={"every": 24, "samples": 24})
    study.edit(arms={"e0": {"train": {"steps": 1}}, "it": {"adapter": KINDS[kind]}}).run()
    base, first = ([row["completion"] for row in study.records(arm)[0]["rollouts"]] for arm in ("e0", "it"))
    assert first == base
    (before,), (after,) = study.sql("SELECT value FROM metrics WHERE arm = 'it' AND metric = 'reward' ORDER BY step")
    assert after > before + 0.15
    moved = "SELECT max(norm), max(step_norm) FROM adapter_norms WHERE arm = 'it' AND step = 24"
    assert min(study.sql(moved)[0]) > 0
    assert study.sql("SELECT max(logprob_gap) FROM steps")[0][0] < 1e-4

    whole, records, run = weights(study, "it"), study.records("it"), study.store.arm("it").run(42)
    run.outcome.unlink()
    shutil.rmtree(run.checkpoint(24))
    study.run("train")
    assert (weights(study, "it"), study.records("it")) == (whole, records)

    final, trainer = study.results / "it/seed-42/final", Built(study, "it")
    untrained = AutoModelForCausalLM.from_pretrained(study.settings["model"])(IDS).logits
    model, tokenizer = grpoflow.load(final, trust_remote_code=kind == "own")
    assert torch.equal(model(IDS).logits, trainer.model(IDS).logits)
    assert not torch.allclose(model(IDS).logits, untrained, atol=0.01)
    assert (
        model.generate(**tokenizer(["cat dog", "moon"], padding=True, return_tensors="pt"), max_new_tokens=2).shape[0]
        == 2
    )
    if kind in ("lora", "full"):
        plain = (AutoPeftModelForCausalLM if kind == "lora" else AutoModelForCausalLM).from_pretrained(final)
        torch.testing.assert_close(plain(IDS).logits, model(IDS).logits)
    else:
        assert not {"adapter_config.json", "config.json"} & {path.name for path in final.iterdir()}
        with pytest.raises(ValueError, match="adapter_config"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(study.settings["model"]), str(final))
    if kind == "loreft":
        for edit in model.edits.values():
            torch.testing.assert_close(edit.rotation() @ edit.rotation().T, torch.eye(4))
    if kind == "own":
        with pytest.raises(UserError, match="trust_remote_code"):
            grpoflow.load(final)


def stirred(study, **changes):
    return Built(study.edit(**changes)).stir()


def row_by_row(model, prompt, completion):
    with prompt_lengths(torch.tensor([[len(prompt)]])):
        logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), list(completion)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("kind", ["lora", "loreft", "direft"])
def test_the_sampler_and_the_trainer_see_the_same_policy(study, monkeypatch, kind, position, path):
    """With prompts of one, two and five tokens in a micro-batch, rows that skip backward, and recomputation."""
    train_by(path, monkeypatch)
    built = stirred(study, adapter={"kind": kind, "position": position}, train={"gradient_checkpointing": True})
    rows = built.trajectories()
    assert built.model.is_gradient_checkpointing
    _, found = built.gradient(batch_of(rows))
    with torch.no_grad():
        learners = built.learner.logprobs(rows).logprobs
    built.model.gradient_checkpointing_disable()

    total = 0
    for row, advantage, logprobs in zip(rows, ADVANTAGES, learners, strict=True):
        expected = row_by_row(built.model, row.token_ids[: row.prompt_length], row.token_ids[row.prompt_length :])
        np.testing.assert_allclose(row.logprobs, expected.detach(), atol=1e-4)
        torch.testing.assert_close(logprobs, expected.detach(), atol=1e-4, rtol=0)
        total -= advantage * expected.sum() / sum(row.policy_tokens for row in rows)
    torch.testing.assert_close(found, list(torch.autograd.grad(total, built.parameters)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("position", "edited"),
    [("all", "111111"), ("prefill", "111100"), ("first", "100000"), ("last", "000100"), ("f2+l1", "110100")],
)
def test_a_position_edits_just_its_tokens(study, position, edited):
    model = stirred(study, adapter={"kind": "direft", "layers": [1], "position": position}).model
    with prompt_lengths(torch.tensor([[4]])):
        change = model(IDS).logits - AutoModelForCausalLM.from_pretrained(study.settings["model"])(IDS).logits
    assert "".join(str(int(moved)) for moved in change[0].any(dim=-1)) == edited


def test_generate_keeps_a_prefill_adapter_to_the_prompt(study):
    model = stirred(study, adapter={"position": "prefill"}).model.eval()
    for cached in (True, False):
        made = model.generate(
            IDS, max_new_tokens=4, min_new_tokens=4, use_cache=cached, output_logits=True, return_dict_in_generate=True
        )
        with prompt_lengths(torch.tensor([[6]])):
            torch.testing.assert_close(torch.cat(made.logits), model(made.sequences).logits[0, 5:-1])


@pytest.mark.parametrize(
    ("architecture", "adapter", "loss_type"),
    [
        *(("llama", {}, loss) for loss in ("grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo")),
        *(("qwen3", adapter, "dapo") for adapter in ({}, {"kind": "full"})),
        ("llama", {"kind": "full"}, "dapo"),
        ("gpt2", {}, "dapo"),
    ],
)
@pytest.mark.parametrize("beta", [0.0, 0.05])
def test_loss_and_gradients_equal_stock_trls_on_plain_peft(study, tmp_path, architecture, adapter, loss_type, beta):
    model = str(tiny.make_policy(tmp_path / "policy", architecture))
    train = {"loss_type": loss_type, "beta": beta, "iterations": 2}
    built = stirred(study, model=model, adapter=adapter, train=train)
    rows = off_policy(rows_of(built.learner.prepare(batch_of(built.trajectories()))))
    inputs = stock_inputs(rows)
    if beta:
        ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        untrained, kept = stock_twin(Built(study), tmp_path), inputs["completion_ids"].shape[1]
        with torch.no_grad():
            reference = untrained._get_per_token_logps_and_entropies(untrained.model, ids, mask, kept)[0]
        torch.testing.assert_close(inputs["ref_per_token_logps"], reference)

    (ours, found), (theirs, expected) = (
        built.gradient(batch_of(rows)),
        stock_gradient(stock_twin(built, tmp_path), inputs),
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)
    assert max(gradient.abs().max() for gradient in expected) > 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapter": {"target_modules": ["q_proj", "v_prj"]}}, "no linear layer 'v_prj'; did you mean 'v_proj'"),
        ({"adapter": {"kind": "loreft", "layers": [0, 2]}}, "there is no layer 2; the model has 0 to 1"),
        ({"adapter": {"kind": "mine.py:Shift"}}, "Shift raised TypeError"),
        ({"trl": {"adam_beta1": "high"}}, "trl.adam_beta1: Input should be a valid number"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_by_name(study, changes, message):
    with pytest.raises(UserError, match=message):
        study.edit(**changes).run("train")
    assert not study.trained()


def test_starting_points_teachers_and_baselines(study, tmp_path):
    saved = shutil.copytree(study.run("train").results / "e0/seed-42/final", tmp_path / "saved")
    (saved / "grpoflow.json").unlink()  # an ordinary PEFT adapter
    arms = {
        "untrained": {"train": {"steps": 0}},
        "baseline": {"train": {"steps": 0}, "init_from": str(saved)},
        "further": {"init_from": "e0", "train": {"beta": 0.1}},
        "taught": {"teacher": "e0", "train": {"beta": 0.1}, "adapter": {"rank": 2}},
    }
    study.edit(arms=arms).run()
    assert weights(study, "baseline") == weights(study, "e0") != weights(study, "further")
    first_kl = dict(study.sql("SELECT arm, kl FROM steps WHERE step = 1"))
    assert abs(first_kl["further"]) < 1e-6 < 1e-2 < first_kl["taught"]
    starts = dict(
        study.sql(
            "SELECT arm, list(completion ORDER BY prompt_id, sample) FROM test_samples WHERE step = 0 GROUP BY arm"
        )
    )
    assert starts["untrained"] == starts["e0"] != starts["baseline"] == starts["further"]
    assert study.sql("SELECT status, steps, chosen_step FROM runs WHERE arm = 'baseline'") == [("finished", 0, 0)]
    assert "arm=e0" in study.edit(train={"learning_rate": 0.02}).snakemake("--dry-run", study.results / "further/final")

    with pytest.raises(
        UserError, match=r"does not fit this adapter: \S+down_proj\S+ is \[4, 64\] there and absent here"
    ):
        study.edit(arms={"baseline": {"adapter": {"target_modules": ["q_proj"]}}}).run("train")


def test_iterations_epochs_and_schedules(study):
    train = {
        "epochs": 0.25,
        "iterations": 2,
        "epsilon": 0.05,
        "schedule": "linear",
        "warmup_steps": 2,
        "mask_truncated": True,
    }
    study.edit(train=train | {"max_tokens": 24}, trl={"adam_beta1": 0.5}, eval={"select": "best"}).run()
    batches = -(-study.store.arm("e0").data.record["counts"]["train"] // 2 // 4)
    steps = study.sql("SELECT learning_rate, clip_ratio, sample_seconds FROM steps ORDER BY step")
    assert len(steps) == 2 * batches > 4
    assert study.sql("SELECT count(*), count(DISTINCT prompt_id), bool_and(step % 2 = 1) FROM rollouts") == [
        (32 * batches, 2 * batches, True)
    ]
    assert steps[0][0] == 0 < steps[-1][0] < steps[2][0] == 0.01
    assert steps[2][1] == steps[3][2] == 0 < steps[3][1]
    [(best,)] = study.sql(
        "SELECT step FROM metrics WHERE metric = 'reward' AND step > 0 ORDER BY value DESC, step DESC LIMIT 1"
    )
    assert study.sql("SELECT chosen_step, (SELECT max(step) FROM test_metrics) FROM runs") == [(best, best)]

    whole, run = study.adapter(), study.store.arm("e0").run(42)
    run.outcome.unlink()
    shutil.rmtree(run.checkpoint(run.steps))
    assert study.run("train").adapter() == whole


def test_masking_truncated_completions_takes_them_out_of_the_loss(study):
    figures = (
        study.edit(train={"mask_truncated": True, "steps": 1, "max_tokens": 2}).run("train").records()[0]["figures"]
    )
    other = study.edit(train={"mask_truncated": False}).run("train").records()[0]["figures"]
    assert figures["reward"] == other["reward"]
    assert figures["grad_norm"] != other["grad_norm"]


@pytest.mark.parametrize(
    "train",
    [
        {"load_in_4bit": True},
        {"optimizer": "adamw_8bit"},
        {"optimizer": "adafactor", "weight_decay": 0.1},
        {"dtype": "bfloat16", "attention": "eager"},
    ],
    ids=json.dumps,
)
def test_other_precisions_and_optimisers_train_and_load(study, train):
    study.edit(train=train).run()
    assert study.sql("SELECT status, (SELECT max(norm) > 0 FROM adapter_norms) FROM runs") == [("finished", True)]
    model, _ = grpoflow.load(study.results / "e0/seed-42")
    assert getattr(model, "is_loaded_in_4bit", False) == ("load_in_4bit" in train)
    assert model(IDS).logits.isfinite().all()


def test_a_sweep_trains_only_a_new_value_and_a_diverged_one_stops_no_other(study):
    before = study.edit(sweep={"train.learning_rate": [1e-9, 0.02]}, train={"steps": 12}).run("train").trained()
    study.edit(sweep={"train.learning_rate": [1e30, 1e-9, 0.02]}).run()
    assert before.items() < study.trained().items()
    assert study.sql("SELECT arm FROM runs WHERE status = 'stopped'") == [("e0-learning_rate-1e+30",)]
    assert study.sql("SELECT arm FROM selections WHERE best") == [("e0-learning_rate-0.02",)]
