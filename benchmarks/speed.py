"""grpoflow against stock TRL and batched `generate`, as ratios from one run on an idle machine.

    python benchmarks/speed.py [training] [evaluation] [precision] [--model NAME] [--random-weights BILLIONS]

Each contender has a process of its own. The first step or batch is left out, and three more are timed.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpoflow.cohort import Cohort
from grpoflow.commands import stock_trl
from grpoflow.commands.stock_trl import Metrics
from grpoflow.core.records import Batch, Sampling, WeightsVersion
from grpoflow.models.fetch import fetch, pin
from grpoflow.pipeline.prepare import prepare
from grpoflow.store.layout import ArmStore, Store
from grpoflow.study.load import load_study
from grpoflow.system import gpus, machine
from grpoflow.system.process import set_up_process
from grpoflow.system.usercode import load_named

ROOT = Path(__file__).parents[1]
SIZES = {
    "steps": 4,
    "prompts_per_step": 2,
    "group_size": 8,
    "max_tokens": 96,
    "temperature": 1.0,
    "beta": 0.02,
    "learning_rate": 1e-5,
}
EVALUATED_PROMPTS, SAMPLES = 16, 4
PHASES = ("sample_seconds", "reference_seconds", "reward_seconds", "update_seconds", "seconds")
REWARD = """
def variety(completions, **_):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [len(set(text.split())) / (1 + len(text.split())) for text in texts]
"""


def custom_task(folder: Path) -> Metrics:
    (folder / "reward.py").write_text(REWARD)
    return {
        "kind": "custom",
        "data": str(ROOT / "data/story_prompts.jsonl"),
        "system": "You write very short stories.",
        "template": "Write a story in three sentences about this: {prompt}",
        "reward": f"{folder}/reward.py:variety",
    }


def prepared(folder: Path, model: str, **changes: Any) -> ArmStore:
    folder.mkdir()
    task = custom_task(folder)
    study = {"model": model, "results": str(folder), "task": task, "train": SIZES, "arms": {"e0": {}}, **changes}
    (folder / "study.yaml").write_text(json.dumps(study))
    store = Store(load_study(folder / "study.yaml"))
    pin(store, model)
    prepare(store, store.arm("e0").setup)
    return store.arm("e0")


def stock_steps(folder: Path, model: str, vllm: bool, sizes: Metrics = SIZES, seed: int = 42) -> list[Metrics]:
    from grpoflow.models.renderer import Renderer
    from grpoflow.train.schedule import PromptSchedule

    arm, source = prepared(folder, model), fetch(model)
    examples, renderer = arm.data.examples("train"), Renderer(source, arm.config.task)
    schedule = PromptSchedule(examples, seed, arm.config.train.model_copy(update=sizes))
    order = [each for step in range(sizes["steps"]) for each in schedule.prompts(Batch(step + 1), frozenset())]
    reward = load_named(f"{folder}/reward.py:variety", arm.store.study.code)
    prompts = list(map(renderer.messages, order))
    return stock_trl.train(str(source.folder), prompts, reward, sizes, str(folder), vllm)


def our_steps(folder: Path, model: str, engine: Metrics, delay: float, dtype: str = "auto") -> list[Metrics]:
    """A judge on loopback rates each completion that ends, with weight 0, so that the reward stays TRL's."""
    set_up_process()
    sys.path.append(str(ROOT / "tests"))
    from grpoflow.train.stage import train
    from mock_provider import KEY, MockProvider

    os.environ["MOCK_JUDGE_KEY"] = KEY
    with MockProvider() as provider:
        provider.delay = delay
        judge, sizes = provider.judge(timeout=60.0), SIZES | {"dtype": dtype}
        arm = prepared(folder, model, engine=engine, judge=judge, reward={"quality": 0}, train=sizes)
        with Cohort(arm.store, [(arm.name, 42)]) as cohort:
            train(cohort)
    return [step | {"tokens": step["tokens"] * arm.config.train.completions} for step in arm.run(42).history(4)]


def generate(model: Any, renderer: Any, prompts: list[tuple[int, ...]], samples: int, max_tokens: int) -> int:
    """Sample with one batched `generate`, and count the tokens up to each row's end."""
    import torch

    batch = renderer.tokenizer.pad({"input_ids": list(map(list, prompts))}, padding_side="left", return_tensors="pt")
    stops = sorted(renderer.stop_ids)
    rows = model.generate(
        **batch.to(model.device),
        do_sample=True,
        top_k=0,
        num_return_sequences=samples,
        max_new_tokens=max_tokens,
        eos_token_id=stops,
    )[:, batch["input_ids"].shape[1] :]
    ended = torch.isin(rows, torch.tensor(stops, device=rows.device))
    return int((ended.cumsum(dim=1) - ended.long() == 0).sum())


def sampling(folder: Path, model: str, engine: Metrics | None) -> list[Metrics]:
    """`generate` gets the base model, as it would after merging. grpoflow gets it with a LoRA."""
    if engine:
        set_up_process()
    from grpoflow.adapters import build_adapter
    from grpoflow.engines.torch.engine import TorchEngine
    from grpoflow.models.loading import load_causal_lm
    from grpoflow.models.renderer import Renderer
    from grpoflow.rollouts.episode import OneTurn
    from grpoflow.rollouts.sampler import Draw, Sampler, draw

    arm, source = prepared(folder, model), fetch(model)
    config, examples = arm.config, arm.data.examples("validation")[:EVALUATED_PROMPTS]
    policy, renderer = load_causal_lm(source, config.train), Renderer(source, config.task)
    if engine:
        adapter = build_adapter(config.adapter, None, {})
        ours = TorchEngine(adapter.build(policy), adapter, config.engine.batch_size, engine.get("cuda_graphs", False))
    batches = []
    for repeat in range(4):
        started, length = time.perf_counter(), config.train.max_tokens if repeat else 2
        if engine:
            sampler = Sampler(OneTurn(renderer, length), SAMPLES, Sampling(length, 1.0, renderer.stop_ids), ours)
            drawn = draw([Draw(sampler, examples, WeightsVersion(0), (repeat,))])[0].groups()
            tokens = sum(row.policy_tokens for group in drawn for row in group.trajectories)
        else:
            tokens = generate(policy, renderer, renderer.render(examples), SAMPLES, length)
        batches.append({"seconds": time.perf_counter() - started, "tokens": tokens})
    return batches


def with_memory(work: Callable[..., list[Metrics]], *args: Any) -> tuple[list[Metrics], float]:
    steps = work(*args)
    import torch

    return steps, torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else machine.peak_memory_gb()


def measure(label: str, work: Callable[..., list[Metrics]], *args: Any) -> Metrics:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (_, *steps), memory = pool.submit(with_memory, work, Path(folder, "study"), *args).result()
    means = {name: sum(step[name] for step in steps) / len(steps) for name in (*PHASES, "tokens") if name in steps[0]}
    each = ", ".join(f"{1000 * step['seconds'] / step['tokens']:.1f}" for step in steps)
    phases = ", ".join(f"{name.removesuffix('_seconds')} {value:.1f}" for name, value in means.items())
    print(f"{label}: {phases}; ms a token {each}; peak {memory:.1f} GB", flush=True)
    return {"per_token": means["seconds"] / means["tokens"], "memory": memory}


def random_model(folder: Path, like: str, billions: float) -> str:
    """A Llama of about this size with `like`'s tokenizer. Its completions all run to the token limit."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(fetch(like).folder)
    layers = max(1, round((billions * 1e9 - 2048 * len(tokenizer)) / 61e6))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return str(folder)


def run(parts: list[str], model: str, engine: Metrics) -> None:
    if "training" in parts:
        ours = measure("grpoflow, instant judge", our_steps, model, engine, 0.0)
        peers = {"stock TRL": False} | ({"TRL with vLLM": True} if gpus.visible() and find_spec("vllm") else {})
        for label, vllm in peers.items():
            peer = measure(label, stock_steps, model, vllm)
            print(f"  speed against {label}: {peer['per_token'] / ours['per_token']:.2f}x (must reach 2)")
            print(f"  memory against {label}: {ours['memory'] / peer['memory']:.2f}x (at most 1)")
        slow = measure("grpoflow, 2 s judge", our_steps, model, engine, 2.0)
        print(f"  time against an instant judge: {slow['per_token'] / ours['per_token']:.2f}x (at most 1.15)")
    if "precision" in parts:
        full, half = (measure(name, our_steps, model, engine, 0.0, name) for name in ("float32", "bfloat16"))
        print(f"  speed of bfloat16 against float32: {full['per_token'] / half['per_token']:.2f}x")
    if "evaluation" in parts:
        ours, peer = measure("grpoflow sampling", sampling, model, engine), measure("generate", sampling, model, None)
        print(f"  speed against generate: {peer['per_token'] / ours['per_token']:.2f}x (must reach 2)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["training", "evaluation"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", type=float, metavar="BILLIONS", help="a Llama of this size in its place")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--cuda-graphs", action="store_true", help="set engine.cuda_graphs")
    args = parser.parse_args()
    if args.device == "cuda" and not gpus.visible():
        parser.error("there is no GPU")
    set_up_process()
    del os.environ["THP_MEM_ALLOC_ENABLE"]  # each contender inherits only the variables that quieten the libraries
    gpus.use([] if args.device == "cpu" else gpus.visible(), 1)
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(Path(folder), args.model, args.random_weights) if args.random_weights else args.model
        run(args.parts, model, {"kind": "torch", "cuda_graphs": args.cuda_graphs})


if __name__ == "__main__":
    main()
