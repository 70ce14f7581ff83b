"""The renderer, the embedder and the torch engine."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

import tiny
from grpoflow.adapters import build_adapter
from grpoflow.config.adapters import FullAdapterConfig, LoraAdapterConfig
from grpoflow.config.tasks import StoryTaskConfig
from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Request, Sample, Sampling, WeightsVersion
from grpoflow.engines.torch.batch import _draw
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.engines.torch.fused import Block
from grpoflow.models.embedder import load_embedder
from grpoflow.models.fetch import fetch
from grpoflow.models.loading import load_causal_lm
from grpoflow.models.renderer import Renderer

SAMPLING = Sampling(max_tokens=12, temperature=0.7, stop_ids=frozenset({1, 5, 6}))
REQUESTS = [Request(prompt, seed) for prompt in ((9,), (7, 8, 9, 10, 11), (12, 13)) for seed in range(5)]
TASK = StoryTaskConfig(data="unused", system=None, template="{prompt}")


def trained(folder, architecture, config=None):
    """A tiny model whose adapter is not the identity."""
    adapter = build_adapter(config or LoraAdapterConfig(rank=2), None, {})
    model = adapter.build(load_causal_lm(fetch(str(tiny.make_policy(folder, architecture))), TrainConfig())).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    return model, adapter


def generate(model, adapter, requests, sampling=SAMPLING, batch_size=64, graphs=False):
    engine = TorchEngine(model, adapter, batch_size, graphs)
    return sorted(engine.generate(requests, WeightsVersion(0), sampling), key=lambda sample: sample.index)


def plain_logprobs(model, ids):
    with torch.no_grad():
        return (model(torch.tensor([ids], device=model.device)).logits[0].cpu() / SAMPLING.temperature).log_softmax(-1)


FAST = list(itertools.product(["llama", "qwen3"], [None, FullAdapterConfig(kind="full")], ["fused", "graphed"]))


@pytest.mark.parametrize(("architecture", "config", "path"), [*FAST, ("gpt2", None, "general")])
def test_log_probs_equal_a_plain_forward_pass(tmp_path, architecture, config, path):
    model, adapter = trained(tmp_path, architecture, config)
    assert TorchEngine(model, adapter, 1, path == "graphed").path == path
    samples = generate(model, adapter, REQUESTS, batch_size=9, graphs=path == "graphed")
    assert {sample.truncated for sample in samples} == {True, False}
    for request, sample in zip(REQUESTS, samples, strict=True):
        expected = plain_logprobs(model, [*request.prompt_ids, *sample.token_ids])[len(request.prompt_ids) - 1 : -1]
        np.testing.assert_allclose(sample.logprobs, expected[range(len(expected)), sample.token_ids], atol=1e-4)
        assert sample.truncated == (sample.token_ids[-1] not in SAMPLING.stop_ids)
        assert not SAMPLING.stop_ids & set(sample.token_ids[:-1])


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(tmp_path):
    model, adapter = trained(tmp_path, "llama")
    together = [sample.token_ids for sample in generate(model, adapter, REQUESTS)]
    torch.manual_seed(99)
    assert [sample.token_ids for sample in generate(model, adapter, REQUESTS[::-1], batch_size=2)] == together[::-1]
    assert len({tuple(tokens) for tokens in together[:5]}) == 5


@pytest.mark.parametrize(("architecture", "config"), [case[:2] for case in FAST[::2]])
def test_tokens_follow_the_tempered_distribution(tmp_path, architecture, config):
    model, adapter = trained(tmp_path, architecture, config)
    requests = [Request((7, 8), seed) for seed in range(6000)]
    samples = generate(model, adapter, requests, Sampling(1, SAMPLING.temperature, frozenset()), 1000)
    expected = plain_logprobs(model, [7, 8])[-1].double().softmax(-1).numpy()
    counts = np.bincount([sample.token_ids[0] for sample in samples], minlength=len(expected))
    assert chisquare(counts, expected * len(requests)).pvalue > 0.01
    assert chisquare(counts).pvalue < 1e-9


def test_close_policies_mostly_pick_the_same_token_and_each_keeps_its_distribution():
    torch.manual_seed(0)
    logits = -1.1 * torch.arange(1, 2001).log()
    noise = torch.from_numpy(np.random.default_rng(0).gumbel(size=(4000, 2, 45)))
    policies, sampling = (logits, logits + 0.1 * torch.randn(2000)), Sampling(1, 1.0, frozenset())
    one, other = (np.array([token for token, _ in _draw(each.expand(4000, -1), noise, sampling)]) for each in policies)
    cumulative, uniform = [each.softmax(0).cumsum(0) for each in policies], torch.rand(4000)
    inverted = [torch.searchsorted(each, uniform) for each in cumulative]
    assert np.mean(one != other) < 0.1 < 0.4 < (inverted[0] != inverted[1]).float().mean()
    for tokens, policy in zip((one, other), policies, strict=True):
        bins = np.log2(np.arange(1, 2001)).astype(int)
        expected = np.bincount(bins, policy.double().softmax(0).numpy())
        assert chisquare(np.bincount(bins[tokens]), 4000 * expected).pvalue > 0.01


def test_every_end_of_turn_id_stops_and_a_base_model_gets_a_template(tmp_path):
    tiny.make_policy(tmp_path, chat=False)
    GenerationConfig(eos_token_id=[3, 4]).save_pretrained(tmp_path)
    renderer = Renderer(fetch(str(tmp_path)), TASK)
    assert renderer.stop_ids == {1, 3, 4}
    chat = [{"role": "user", "content": "cat"}]
    assert (
        renderer.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        == "User: cat\n\nAssistant:"
    )
    assert renderer.completion(Sample(0, [6, 7, 3], [], truncated=False)).text == "cat dog"


def test_thinking_that_the_template_opens_is_not_the_answer(tmp_path):
    (tiny.make_policy(tmp_path) / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + " <think>\n")
    assert Renderer(fetch(str(tmp_path)), TASK).completion(Sample(0, [6, 7, 1], [], truncated=False)).answer == ""


def test_the_embedder_reads_past_its_length_limit(models):
    opening = "the cat sang " * 30
    same, other, short = load_embedder(models["embedder"]).embed([opening * 2, opening + "dog ran home " * 30, "cat"])
    assert same @ other < 0.95
    assert np.linalg.norm(short) == pytest.approx(1)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_what_rows_have_in_common_is_computed_once_and_changes_no_sample(tmp_path, architecture):
    model, adapter = trained(tmp_path, architecture)
    prompts = [(*range(7, 27), *end) for end in ((9,), (8, 9, 10), (12, 13))]
    requests, sampling = [Request(ids, seed) for ids in prompts for seed in range(8)], replace(SAMPLING, top_k=2)
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    together = generate(model, adapter, requests, sampling)
    prefixes = {
        (requests[each.index].prompt_ids, *each.token_ids[:n]) for each in together for n in range(len(each.token_ids))
    }
    assert sum(read) == (20 + 3 * 3 if architecture == "llama" else 3 * 23) + len(prefixes) - 3
    for sample, alone in zip(together, generate(model, adapter, requests, sampling, batch_size=1), strict=True):
        assert sample.token_ids == alone.token_ids
        np.testing.assert_allclose(sample.logprobs, alone.logprobs, atol=1e-4)


def test_the_cache_grows_once_however_often_rows_branch(tmp_path, monkeypatch):
    model, adapter = trained(tmp_path, "llama")
    sizes, select = [], Block.select

    def watched(block, *args):
        select(block, *args)
        sizes.append((block.cache_2BHLD.shape[1], block.cache_2BHLD.untyped_storage().nbytes()))

    monkeypatch.setattr(Block, "select", watched)
    generate(model, adapter, REQUESTS, Sampling(12, 0.02, frozenset()))
    rows, storages = map(set, zip(*sizes, strict=True))
    assert len(rows) > 2
    assert len(storages) == 1
