"""Each undocumented name of a library that grpoflow relies on, so that a new release which drops one fails here."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from grpoflow.adapters.base import save_whole
from stock import Built, off_policy, stock_gradient, stock_inputs, stock_twin


@pytest.fixture
def stock(moon, tmp_path):
    """TRL's trainer, and a function that gives its loss of one fixed batch."""
    built = Built(moon.edit(train={"loss_type": "grpo"})).stir()
    trainer, inputs = stock_twin(built, tmp_path), stock_inputs(off_policy(built.trajectories()))
    return trainer, lambda: stock_gradient(trainer, inputs)[0]


def test_trl_divides_its_loss_by_current_gradient_accumulation_steps(stock):
    trainer, loss = stock
    whole, trainer.current_gradient_accumulation_steps = loss(), 4
    assert loss() == pytest.approx(whole / 4)


def test_trl_corrects_for_the_sampler_when_use_vllm_is_set_after_its_constructor(stock):
    trainer, loss = stock
    plain, trainer.use_vllm = loss(), True
    assert loss() != plain


def test_trl_sets_aux_loss_enabled_for_a_mixture_of_experts_alone(moon, tmp_path):
    assert not Built(moon).learner.logprobs(Built(moon).trajectories()).aux_loss
    moon.edit(model=str(tiny.make_policy(tmp_path / "experts", "mixtral")), adapter={"target_modules": ["v_proj"]})
    built = Built(moon.edit(trl={"router_aux_loss_coef": 0.1}))
    assert built.learner.logprobs(built.trajectories()).aux_loss > 0


def test_trls_compute_loss_reads_log_probs_and_entropy_from_whatever_it_is_given_as_the_model(stock):
    logprobs, ones = torch.tensor([[-1.0, -2.0]], requires_grad=True), torch.ones(1, 2, dtype=torch.long)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), ones)
    inputs |= {"advantages": torch.tensor([3.0]), "num_items_in_batch": ones.sum()}
    stock[0].compute_loss(lambda **_: SimpleNamespace(log_probs=logprobs, entropy=ones.float()), inputs).backward()
    assert logprobs.grad.tolist() == [[-1.5, -1.5]]


def test_trls_add_fused_lm_head_gives_log_probs_of_shift_labels(models):
    from trl.trainer.utils import add_fused_lm_head

    model, ids = AutoModelForCausalLM.from_pretrained(models["policy"]), torch.tensor([[7, 8, 9]])
    expected = (model(ids).logits / 0.5).log_softmax(-1)[:, :, 4]
    add_fused_lm_head(model, 0.5, False, outputs=("log_probs", "entropy"))
    found = model(input_ids=ids, shift_labels=torch.full_like(ids, 4), fused_lm_head=True).log_probs
    torch.testing.assert_close(found, expected)


def test_transformers_has_attn_implementation_no_split_modules_and_align_special_tokens(models):
    from transformers.trainer_utils import align_special_tokens

    model, tokenizer = AutoModelForCausalLM.from_pretrained(models["policy"]), tiny.tokenizer()
    assert model.config._attn_implementation == "sdpa"
    assert type(model.model.layers[0]).__name__ in model._no_split_modules
    tokenizer.pad_token = "moon"
    align_special_tokens(model, tokenizer)
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id != 0


def test_torch_has_mkldnn_linear_pointwise_and_reorder_linear_weight():
    x, weight = torch.randn(3, 8), torch.randn(4, 8)
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    torch.testing.assert_close(torch.ops.mkldnn._linear_pointwise(x, reordered, None, "none", [], ""), x @ weight.T)


def test_the_slurm_executor_calls_query_job_status_through_its_module_and_leaves_preempted_jobs_running():
    import snakemake_executor_plugin_slurm as executor

    source = inspect.getsource(executor.Executor.check_active_jobs)
    assert "await query_job_status(" in source
    assert '"PREEMPTED"' not in source.partition("fail_stati = (")[2].partition(")")[0]


def test_transformers_asks_should_save_on_this_rank_before_it_writes(models, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(models["policy"])
    monkeypatch.setattr(type(model), "should_save_on_this_rank", lambda *_: False)
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    save_whole(model, tmp_path)
    assert (tmp_path / "model.safetensors").exists()
