"""Sample the stories on which the embedded judge's scale is set.

    python scripts/sample_reference.py

They are the default study's untrained policy's own, for training prompts, and they pass the gates.
"""

import json
from pathlib import Path

from grpoflow.adapters import build_adapter
from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Policy, Request, Sampling
from grpoflow.data.splits import read_splits
from grpoflow.engines.torch_engine import TorchEngine
from grpoflow.models.fetch import fetch
from grpoflow.models.loading import load_causal_lm
from grpoflow.models.renderer import Renderer
from grpoflow.rewards.gates import gate

ARM = Arm.model_validate({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": {"data": "data/story_prompts.jsonl"}})
OUTPUT = Path(__file__).parent / "judge_reference.jsonl"
PROMPTS, SAMPLES = 160, 8


def main() -> None:
    source = fetch(ARM.model)
    renderer = Renderer(source, ARM.task)
    adapter = build_adapter(ARM.adapter, source.revision)
    engine = TorchEngine(load_causal_lm(source), adapter, ARM.engine.batch_size)
    examples = sorted(read_splits(ARM, renderer).examples["train"], key=lambda example: example.id)[:PROMPTS]
    requests = [
        Request(ids, derive_seed("reference", example.id, index))
        for example, ids in zip(examples, renderer.render([example.prompt for example in examples]), strict=True)
        for index in range(SAMPLES)
    ]
    sampling = Sampling(ARM.train.max_tokens, ARM.train.temperature, renderer.stop_ids)
    with OUTPUT.open("w", encoding="utf-8") as file:
        for sample in sorted(engine.generate(requests, Policy(0), sampling), key=lambda sample: sample.index):
            prompt, story = examples[sample.index // SAMPLES].prompt, renderer.completion(sample)
            if gate(story, ARM.task.instruction(prompt), ARM.task.min_words, ARM.task.min_sentences) == PASS:
                print(json.dumps({"prompt": prompt, "completion": story.answer, "source": ARM.model}), file=file)


if __name__ == "__main__":
    main()
