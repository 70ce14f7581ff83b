"""The learner alone, on fixed batches: its losses, its minibatches, and what each `trl:` key does to it."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tiny
from grpoflow.adapters.base import trainable
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.core.records import Trajectory
from grpoflow.models.positions import prompt_lengths
from grpoflow.study.passthrough import PASSED
from grpoflow.train.learner import Learner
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

OWN_LOSS = """
import torch

def clipped(logprobs, old_logprobs, advantages, mask, **kw):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
"""


def logprobs_of(model, row, temperature=1.0):
    """The policy's own tokens' log-probabilities, by a plain forward pass."""
    ids, own = torch.tensor(row.token_ids), torch.tensor(row.loss_mask[1:])
    return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]][own]


def clip(ratio, advantage, low=0.2, high=0.2):
    return -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def sapo(new, old, advantage):
    tau = 1.0 if advantage > 0 else 1.05
    return -4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1)) * advantage


def over_tokens(losses):
    return torch.cat(losses).mean()


def over_completions(losses):
    return torch.stack([each.mean() for each in losses]).mean()


def over_prompts(losses):
    return (over_tokens(losses[:2]) + over_tokens(losses[2:])) / 2


def over_max_tokens(losses):
    return torch.cat(losses).sum() / (len(losses) * 6)


#: Each paper's loss of a completion's tokens, from their new and old log-probabilities, and what it is averaged over.
FORMULAS = {
    "gdpo": (lambda new, old, a: clip((new - old).exp(), a), over_tokens),
    "grpo": (lambda new, old, a: clip((new - old).exp(), a), over_completions),
    "dr_grpo": (lambda new, old, a: clip((new - old).exp(), a), over_max_tokens),
    "dapo": (lambda new, old, a: clip((new - old).exp(), a, high=0.28), over_tokens),
    "gspo": (lambda new, old, a: clip((new - old).mean().exp(), a, 3e-4, 4e-4).expand(len(new)), over_completions),
    "cispo": (lambda new, old, a: -(new - old).exp().clamp(max=5).detach() * a * new, over_tokens),
    "sapo": (sapo, over_completions),
    "scalerl": (lambda new, old, a: -(new - old).exp().clamp(max=5).detach() * a * new, over_prompts),
}


def assert_gradient(built, batch, loss):
    expected = list(torch.autograd.grad(loss, built.parameters))
    torch.testing.assert_close(built.gradient(batch)[1], expected, atol=1e-5, rtol=1e-3)
    assert max(gradient.abs().max() for gradient in expected) > 1e-3


@pytest.mark.parametrize("method", FORMULAS)
def test_each_methods_gradient_is_its_papers_formula(moon, method):
    """Off-policy, so that the clips bind, and in three micro-batches."""
    built = Built(moon.edit(method=method, train={"iterations": 2, "micro_batch_size": 2, "beta": 0})).stir()
    rows, (term, average) = off_policy(built.trajectories()), FORMULAS[method]
    pairs = zip(rows, ADVANTAGES, strict=True)
    losses = [term(logprobs_of(built.model, row), torch.tensor(row.old_logprobs).float(), a) for row, a in pairs]
    assert_gradient(built, batch_of(rows), average(losses))


@pytest.mark.parametrize("average", [over_tokens, over_completions, over_prompts, over_max_tokens])
def test_a_loss_of_the_users_own_is_masked_averaged_and_given_its_kl_term_as_trls_is(moon, average):
    (moon.folder / "loss.py").write_text(OWN_LOSS)
    train = {"iterations": 2, "micro_batch_size": 2, "beta": 0.1, "average_over": average.__name__[5:]}
    moon.edit(
        train=train, trl={"use_bias_correction_kl": False}, arms={"own": {"train": {"loss_type": "loss.py:clipped"}}}
    )
    for built in (Built(moon).stir(), Built(moon, "own").stir()):
        rows, losses = off_policy(rows_of(built.learner.prepare(batch_of(built.trajectories())))), []
        for row, advantage in zip(rows, ADVANTAGES, strict=True):
            new = logprobs_of(built.model, row)
            ratio, log_ratio = (new - torch.tensor(row.old_logprobs)).exp(), torch.tensor(row.reference_logprobs) - new
            losses.append(clip(ratio, advantage) + 0.1 * (log_ratio.exp() - log_ratio - 1))
        assert_gradient(built, batch_of(rows), average(losses))


@pytest.mark.parametrize("path", PATHS)
def test_only_the_policys_own_tokens_of_several_turns_are_in_the_loss(moon, monkeypatch, path):
    train_by(path, monkeypatch)
    built, random, rows = Built(moon).stir(), np.random.default_rng(0), []
    for mask in ("0110011", "01", "0001001", "0110011", "00101010", "00111"):
        row = Trajectory(tuple(random.integers(4, 30, len(mask)).tolist()), tuple(c == "1" for c in mask), None, 0)
        rows.append(replace(row, logprobs=tuple(logprobs_of(built.model, row).tolist())))
    losses = [-advantage * logprobs_of(built.model, row) for row, advantage in zip(rows, ADVANTAGES, strict=True)]
    assert_gradient(built, batch_of(rows), over_tokens(losses))


@pytest.mark.parametrize("adapter", [{}, {"position": "l1"}])
def test_rows_that_begin_alike_share_those_tokens_and_keep_their_own_gradients(moon, adapter):
    built, rows, read = Built(moon.edit(adapter=adapter, train={"micro_batch_size": 8})).stir(), [], []
    for prompt, reply in (("456", "789"), ("456", "789"), ("456", "785"), ("456", "7"), ("45", "678"), ("455", "7")):
        row = Trajectory(tuple(map(int, prompt + reply)), (*[False] * len(prompt), *[True] * len(reply)), None, 0)
        rows.append(replace(row, logprobs=(0.0,) * len(reply)))
    losses = []
    for row, advantage in zip(rows, ADVANTAGES, strict=True):
        with prompt_lengths(torch.tensor([[row.prompt_length]])):
            losses.append(-advantage * logprobs_of(built.model, row))
    assert_gradient(built, batch_of(rows), over_tokens(losses))
    built.model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    built.learner.logprobs(rows)
    assert read == [11 if adapter else 10]  # of 25


def test_minibatches_are_updates_against_the_log_probs_from_before_the_first(moon):
    train = {"minibatches": 2, "optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
    built = Built(moon.edit(train=train)).stir()
    rows, plain, clipped = built.trajectories(), copy.deepcopy(built.model), 0
    metrics = built.learner.update(built.learner.prepare(batch_of(rows)), 1)
    optimizer = torch.optim.SGD(trainable(plain).values(), 0.05)
    for part in (slice(0, 3), slice(3, 6)):
        losses = []
        for row, advantage in zip(rows[part], ADVANTAGES[part], strict=True):
            ratio = (logprobs_of(plain, row) - torch.tensor(row.logprobs)).exp()
            losses.append(clip(ratio, advantage))
            clipped += int((losses[-1] != -ratio * advantage).sum())
        optimizer.zero_grad()
        over_tokens(losses).backward()
        optimizer.step()
    torch.testing.assert_close(trainable(built.model), trainable(plain), atol=1e-5, rtol=1e-4)
    assert metrics["clip_ratio"] == pytest.approx(clipped / sum(row.policy_tokens for row in rows))
    assert clipped


@pytest.mark.parametrize("filters", [{"top_k": 5}, {"top_p": 0.5}, {"top_k": 12, "top_p": 0.7}], ids=str)
def test_log_probs_under_top_k_and_top_p_are_those_of_the_distribution_that_was_sampled(moon, filters):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    built = Built(moon.edit(train={"temperature": 0.7, **filters})).stir()
    rows, losses = built.trajectories(), []
    for row, advantage in zip(rows, ADVANTAGES, strict=True):
        logits = built.model(torch.tensor([row.token_ids])).logits[0, row.prompt_length - 1 : -1] / 0.7
        logits = TopPLogitsWarper(filters.get("top_p", 1))(
            None, TopKLogitsWarper(filters.get("top_k", 99))(None, logits)
        )
        expected = logits.log_softmax(-1)[range(row.policy_tokens), list(row.token_ids[row.prompt_length :])]
        np.testing.assert_allclose(row.logprobs, expected.detach(), atol=1e-4)
        losses.append(-advantage * expected)
    assert_gradient(built, batch_of(rows), over_tokens(losses))


def test_a_batch_can_be_learned_from_later_by_another_learner_which_patches_no_model(moon):
    first, second = (Built(moon.edit(train={"minibatches": 2, "beta": 0.1})).stir() for _ in range(2))
    batch = first.learner.prepare(batch_of(first.trajectories()))
    another = Learner(second.model, second.tokenizer, OwnFunctions(second.arm, 42, {}), None, True)
    assert first.learner.update(batch, 1) == another.update(pickle.loads(pickle.dumps(batch)), 1)
    assert all(map(torch.equal, first.parameters, second.parameters))
    assert not [module for module in second.model.get_base_model().modules() if "forward" in vars(module)]
    assert AttentionInterface()["sdpa"] is sdpa_attention_forward


def test_a_float32_head_gives_the_log_probs_of_float32_logits(moon):
    for head in (False, True):
        built = Built(moon.edit(train={"dtype": "bfloat16", "float32_head": head})).stir()
        row, output_head, hidden = built.trajectories()[0], built.model.get_output_embeddings(), []
        built.model.get_base_model().model.norm.register_forward_hook(
            lambda _, __, states, to=hidden: to.append(states)
        )
        found = built.learner.logprobs([row]).logprobs[0]
        logits = hidden[0][0, row.prompt_length - 1 : len(row.token_ids) - 1].float() @ output_head.weight.float().T
        expected = logits.log_softmax(-1)[range(row.policy_tokens), list(row.token_ids[row.prompt_length :])]
        assert torch.allclose(found, expected, atol=1e-5) == head


#: For each `trl:` key that shapes the loss, a value that is not the default, and the `train` settings that it needs.
LOSS_KEYS = {
    "delta": (1.05, {}),
    "sapo_temperature_neg": (3.0, {"loss_type": "sapo"}),
    "sapo_temperature_pos": (3.0, {"loss_type": "sapo"}),
    "importance_sampling_level": ("sequence", {}),
    "top_entropy_quantile": (0.5, {}),
    "off_policy_mask_threshold": (0.5, {}),
    "entropy_coef": (0.3, {}),
    "use_bias_correction_kl": (False, {"beta": 0.5}),
    "router_aux_loss_coef": (1.0, {}),
    "vllm_importance_sampling_correction": (False, {}),
    "vllm_importance_sampling_mode": ("token_mask", {}),
    "vllm_importance_sampling_clip_min": (0.95, {}),
    "vllm_importance_sampling_clip_max": (1.05, {}),
}
OPTIMIZER_KEYS = {
    "adam_beta1": 0.5,
    "adam_beta2": 0.5,
    "adam_epsilon": 0.1,
    "lr_scheduler_kwargs": {"num_cycles": 2},
    "optim_args": "momentum=0.9",
}
PROCESS_KEYS = {"tf32", "torch_empty_cache_steps", "ddp_bucket_cap_mb", "full_determinism"}


def test_every_trl_key_is_tested_below():
    assert {*LOSS_KEYS, *OPTIMIZER_KEYS, *PROCESS_KEYS} == PASSED.keys()


@pytest.mark.parametrize("key", LOSS_KEYS)
def test_a_trl_key_changes_the_gradient_as_it_does_in_stock_trl(moon, monkeypatch, tmp_path, key):
    (value, train), of_vllm = LOSS_KEYS[key], key.startswith("vllm")
    monkeypatch.setattr("grpoflow.train.run.Learner", lambda *args: Learner(*args[:-1], not of_vllm))
    if key == "router_aux_loss_coef":
        moon.edit(model=str(tiny.make_policy(tmp_path / "experts", "mixtral")), adapter={"target_modules": ["v_proj"]})
    moon.edit(train={"iterations": 2, **train}, arms={"with": {"trl": {key: value}}})
    without, built = Built(moon).stir(), Built(moon, "with").stir()
    rows = off_policy(rows_of(built.learner.prepare(batch_of(built.trajectories()))))
    rows = [replace(row, logprobs=tuple(np.add(row.logprobs, [1.0, -1.5][n % 2]))) for n, row in enumerate(rows)]
    found = built.gradient(batch_of(rows))[1]
    assert not all(map(torch.allclose, found, without.gradient(batch_of(rows))[1]))
    mode = {"vllm_importance_sampling_mode": built.learner.args.vllm_importance_sampling_mode}
    stock = stock_twin(built, tmp_path, **mode)
    stock.use_vllm = of_vllm
    torch.testing.assert_close(found, stock_gradient(stock, stock_inputs(rows))[1], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("key", OPTIMIZER_KEYS)
def test_a_trl_key_changes_the_optimisers_steps(moon, key):
    train = {"schedule": "cosine", "optimizer": "sgd" if key == "optim_args" else "adamw"}
    moon.edit(train=train, arms={"with": {"trl": {key: OPTIMIZER_KEYS[key]}}})
    without, built = Built(moon).stir(), Built(moon, "with").stir()
    batch = batch_of(built.trajectories())
    for step in (1, 2):
        for each in (without, built):
            each.learner.update(batch, step)
    assert not all(map(torch.allclose, built.parameters, without.parameters))


def test_the_trl_keys_that_set_up_the_process(moon, monkeypatch):
    seen = []
    monkeypatch.setattr("transformers.trainer.enable_full_determinism", lambda *_: seen.append("determinism"))
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: True)
    monkeypatch.setattr("transformers.training_args.enable_tf32", lambda on: seen.append(f"tf32 {on}"))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append("emptied"))
    built = Built(moon.edit(trl={"tf32": True, "full_determinism": True, "torch_empty_cache_steps": 2}))
    batch = batch_of(built.trajectories())
    for step in (1, 2, 3):
        built.learner.update(batch, step)
    assert seen == ["tf32 True", "determinism", "emptied", "emptied"]

    arm = moon.edit(trl={"ddp_bucket_cap_mb": 7}, resources={"processes": 2}).store.study.arms["e0"]
    monkeypatch.setattr("grpoflow.train.distributed.size", lambda: 2)
    monkeypatch.setattr("grpoflow.train.learner.DistributedDataParallel", lambda _, **options: seen.append(options))
    Learner(built.model, built.tokenizer, OwnFunctions(arm, 42, {}), None, True)
    assert seen[-1]["bucket_cap_mb"] == 7


@pytest.mark.parametrize(
    "adapter", [{}, {"target_modules": ["v_proj"]}, {"position": "prefill"}, {"kind": "full"}], ids=str
)
def test_in_bfloat16_the_fast_paths_are_as_close_to_float32_as_the_plain_ones(moon, monkeypatch, adapter):
    def errors(built):
        """Of the sampler's log-probabilities, and of the gradient, against the same weights in float32."""
        exact.model.load_state_dict(built.model.state_dict())
        rows = built.trajectories()
        truth = torch.cat(exact.learner.logprobs(rows).logprobs).detach()
        ours, theirs = (torch.cat([g.flatten() for g in each.gradient(batch_of(rows))[1]]) for each in (built, exact))
        sampled = torch.tensor([value for row in rows for value in row.logprobs])
        return float((sampled - truth).abs().mean()), float((ours - theirs).norm() / theirs.norm())

    exact = Built(moon.edit(adapter=adapter))
    fast = Built(moon.edit(train={"dtype": "bfloat16"})).stir()
    train_by("general", monkeypatch)
    monkeypatch.setattr("grpoflow.engines.torch.engine.can_fuse", lambda _: False)
    plain = Built(moon).stir()
    assert (fast.learner.logprobs.packs, plain.learner.logprobs.packs) == (True, False)
    assert fast.run.requester.sampler.engine.path == ("general" if "position" in adapter else "fused")
    for ours, theirs in zip(errors(fast), errors(plain), strict=True):
        assert 0 < ours < min(2 * theirs, 0.05)
