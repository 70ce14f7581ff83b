"""Each family of models through the sampler, the learner, saving and merging, against plain transformers."""

import json
from dataclasses import replace

import httpx2
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grpoflow
import tiny
from grpoflow.commands.export import export
from grpoflow.commands.references import Referenced
from grpoflow.config.tasks import StoryTaskConfig
from grpoflow.core.records import Completion
from grpoflow.engines.vllm import client
from grpoflow.engines.vllm.engine import least_change
from grpoflow.models import attention
from grpoflow.models.fetch import fetch
from grpoflow.models.renderer import Renderer
from grpoflow.planning.footprint import Footprint
from grpoflow.planning.model_shape import ModelShape
from grpoflow.study.starts import MANIFEST, Manifest
from stock import ADVANTAGES, Built, batch_of

TEXT = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 64},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 40, "initializer_range": 0.1},
    **{"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None, "attention_dropout": 0.3},
}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"router_aux_loss_coef": 0.9, "shared_expert_intermediate_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "image_size": 28, "patch_size": 14, "head_dim": 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "gemma2": {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0, "query_pre_attn_scalar": 1},
    "phi3": {"resid_pdrop": 0.3, "original_max_position_embeddings": 24, "rope_parameters": LONGROPE},
    "mixtral": EXPERTS | {"router_jitter_noise": 0.3},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | HYBRID,
    "granitemoe": EXPERTS,
    "gpt_oss": EXPERTS | {"sliding_window": 4},
    "gemma3": {"text_config": {"sliding_window": 4}, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": {"model_type": "mistral"}},
    "qwen3_vl": {"text_config": {"rope_parameters": MROPE}},
    "qwen3_5": {"text_config": HYBRID | {"rope_parameters": MROPE}},
}


def make(folder, family):
    given, kind = json.loads(json.dumps(FAMILIES[family])), AutoModelForCausalLM
    if "text_config" in given:
        given |= {"text_config": TEXT | given["text_config"], "vision_config": dict(VISION)}
        kind = AutoModelForImageTextToText
    torch.manual_seed(0)
    kind.from_config(AutoConfig.for_model(family, **given if "text_config" in given else TEXT | given)).save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    if "text_config" in given:
        (folder / "preprocessor_config.json").write_text("{}")
    return kind.from_pretrained(folder, attn_implementation="eager")


def logprobs_of(model, row):
    ids = torch.tensor(row.token_ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]][-row.policy_tokens :]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_samples_learns_saves_and_merges_as_plain_transformers_does(moon, tmp_path, family):
    """The reference is the class that the checkpoint was saved from, whose names are those that vLLM expects."""
    plain, saved = make(tmp_path / "base", family), tmp_path / "saved"
    built = Built(moon.edit(model=str(tmp_path / "base"), train={"gradient_checkpointing": True})).stir()
    built.adapter.save(built.model, saved)
    names = load_file(saved / "adapter_model.safetensors").keys()
    assert not [name for name in names for part in (".experts.", "gate.", "router", "vis") if part in name]
    plain = PeftModel.from_pretrained(plain, saved, is_trainable=True).eval()

    rows = built.trajectories()
    expected = [logprobs_of(plain, row) for row in rows]
    for row, own in zip(rows, expected, strict=True):
        assert row.logprobs == pytest.approx(own.tolist(), abs=1e-4)
    loss = -sum(a * own.sum() for a, own in zip(ADVANTAGES, expected, strict=True)) / sum(map(len, expected))
    wanted = torch.autograd.grad(loss, [each for each in plain.parameters() if each.requires_grad])
    torch.testing.assert_close(built.gradient(batch_of(rows))[1], list(wanted), atol=1e-4, rtol=1e-3)

    (saved / MANIFEST).write_text(Manifest.of(built.arm, built.arm.model).model_dump_json())
    export(saved, tmp_path / "merged", False)
    assert (tmp_path / "merged/preprocessor_config.json").exists() == (family in ("gemma3", "mistral3", "qwen3_vl"))
    loaded = [grpoflow.load(folder)[0] for folder in (saved, tmp_path / "merged")]
    if family not in ("mistral3", "qwen3_vl"):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
        loaded.append(PeftModel.from_pretrained(base, saved))
    for model in loaded:
        torch.testing.assert_close(logprobs_of(model, rows[1]), expected[1], atol=1e-4, rtol=0)


def test_a_mixture_of_experts_takes_dropout_and_has_the_parameters_that_were_planned(moon, tmp_path):
    make(base := tmp_path / "base", "qwen3_moe")
    built = Built(moon.edit(model=str(base), adapter={"dropout": 0.5})).stir()
    batch = batch_of(built.trajectories())
    assert not torch.allclose(built.gradient(batch)[1][0], built.gradient(batch)[1][0])
    planned = Footprint(ModelShape.read(base / "config.json"), built.arm)._trainable
    assert planned == built.run.trainable_parameters


def test_a_stored_adapter_of_every_expert_still_loads(tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    (model := get_peft_model(make(tmp_path / "base", "qwen3_moe"), config).eval()).save_pretrained(tmp_path / "old")
    manifest = {"model": str(tmp_path / "base"), "adapter": {"rank": 2}}
    (tmp_path / "old" / MANIFEST).write_text(json.dumps(manifest))
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(grpoflow.load(tmp_path / "old")[0](ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_rotary_positions_that_change_with_a_batchs_length_end_the_context(tmp_path):
    make(tmp_path, "phi3")
    assert Renderer(fetch(str(tmp_path)), None).context == 24


def test_the_planner_fills_in_a_sparse_gemma_config():
    sparse = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    whole = AutoConfig.for_model("gemma3", text_config=dict(sparse)).to_dict()
    assert ModelShape.of({"text_config": sparse}) == replace(ModelShape.of(whole), tied=True)


def test_the_templates_end_of_turn_stops_though_no_config_declares_it(tmp_path):
    tiny.make_policy(tmp_path)
    words = tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    words.chat_template = tiny.CHAT_TEMPLATE.replace("<end>", "<turn> <end>")
    words.save_pretrained(tmp_path)
    renderer, end = Renderer(fetch(str(tmp_path)), StoryTaskConfig(data="unused")), len(words) - 1
    assert (renderer.stop_ids, renderer.reply_ids("cat")[-1]) == ({1, end}, end)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (
            "<|channel|>analysis<|message|>Maybe 5.<|end|><|start|>assistant<|channel|>final<|message|>It is 4.",
            "It is 4.",
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}"),
        ("<|channel|>analysis<|message|>The answer is 4.", ""),
        ("<|channel>thought\nMaybe 5.<channel|>4", "4"),
        ("[THINK]Maybe 5.[/THINK] 4", "4"),
        ("[THINK]4", ""),
        ("A [THINK] tag", "A [THINK] tag"),
    ],
)
def test_each_familys_thinking_is_not_its_answer(text, answer):
    assert Completion(text, False).answer == answer


def test_repeating_the_key_heads_as_on_cuda_changes_nothing(monkeypatch):
    q, k, v = (torch.randn(2, heads, 5, 8) for heads in (6, 2, 2))
    expected = attention.attend(q, k, v, is_causal=True)
    monkeypatch.setattr(attention, "_groups_natively", lambda *_: False)
    torch.testing.assert_close(attention.attend(q, k, v, torch.ones(5, 5).tril().bool()), expected)


def test_rounding_is_not_taken_for_an_adapter_and_a_kept_prefix_cache_is_an_error(monkeypatch):
    base = {"a": -1.0, "b": -2.0, "c": -2.1}
    assert least_change(base, {"b": -1.9, "a": -1.1, "d": -2.05}) == pytest.approx(0.1)
    assert least_change(base, {"d": -1.0, "e": -2.0, "f": -2.1}) == pytest.approx(1.1)
    vllm, replies = client.VllmClient("http://127.0.0.1", 1), [False, True, *[False] * 20]
    monkeypatch.setattr(client, "_RESET_PAUSE", 0)
    monkeypatch.setattr(vllm, "_call", lambda *_: httpx2.Response(200, json={"success": replies.pop(0)}))
    vllm.forget_prefixes()
    with pytest.raises(client.EngineDown, match="kept the prefix cache"):
        vllm.forget_prefixes()


def test_the_doctors_references_notice_a_wrong_kernel(moon, monkeypatch, tmp_path):
    referenced = Referenced(moon.prepare(), "e0", 42, tmp_path / "adapter")
    assert referenced.decoder_error("grouped") < 1e-4
    for module in ("engines.torch.fused", "train.packing"):
        monkeypatch.setattr(
            f"grpoflow.{module}.attend", lambda q, *rest, **given: attention.attend(q / 2, *rest, **given)
        )
    assert referenced.decoder_error("general") < 1e-4 < 0.05 < referenced.decoder_error("fused")
    assert referenced.gradient_error() > 0.15


@pytest.mark.processes
def test_a_multimodal_model_is_fully_fine_tuned_in_two_processes(moon, tmp_path):
    make(base := tmp_path / "base", "gemma3")
    moon.edit(model=str(base), adapter={"kind": "full"}, train={"steps": 2, "learning_rate": 1e-3})
    moon.edit(resources={"processes": 2}).run("train")
    assert moon.outcome()["status"] == "finished"
    assert (moon.results / "e0/seed-42/final/preprocessor_config.json").exists()
