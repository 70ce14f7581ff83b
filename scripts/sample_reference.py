"""Sample the stories on which the embedded judge's scale is set.

    python scripts/sample_reference.py

They are the untrained policy's own under the story task's default settings, for training prompts, and pass the gates.
"""

import json
from pathlib import Path

from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Request, Sampling, WeightsVersion
from grpoflow.data.entries import Entry, read
from grpoflow.data.splits import split_entries
from grpoflow.data.tables import read_rows
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.models.fetch import fetch
from grpoflow.models.loading import load_causal_lm
from grpoflow.models.renderer import Renderer
from grpoflow.rewards.gates import gate
from grpoflow.system.hashing import derive_seed
from grpoflow.tasks import reader_of

ARM = Arm.model_validate({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": {"data": "data/story_prompts.jsonl"}})
OUTPUT = Path(__file__).parent / "judge_reference.jsonl"
PROMPTS, SAMPLES = 160, 8


def main() -> None:
    source = fetch(ARM.model)
    renderer = Renderer(source, ARM.task)
    rows = read_rows(Path(ARM.task.data_name), ["prompt"])
    entries = [Entry(read(row, reader_of(ARM.task))[0], row.place, "train") for row in rows]
    engine = TorchEngine(load_causal_lm(source, ARM.train), None, ARM.engine.batch_size)
    examples = sorted(split_entries(ARM.task, entries, []).examples["train"], key=lambda example: example.id)[:PROMPTS]
    requests = [
        Request(ids, derive_seed("reference", example.id, index))
        for example, ids in zip(examples, renderer.render(examples), strict=True)
        for index in range(SAMPLES)
    ]
    sampling = Sampling(ARM.train.max_tokens, ARM.train.temperature, renderer.stop_ids)
    with OUTPUT.open("w", encoding="utf-8") as file:
        for sample in sorted(engine.generate(requests, WeightsVersion(0), sampling), key=lambda sample: sample.index):
            prompt, story = examples[sample.index // SAMPLES].prompt, renderer.completion(sample)
            if gate(story, ARM.task.instruction(prompt), ARM.task.min_words, ARM.task.min_sentences) == PASS:
                print(json.dumps({"prompt": prompt, "completion": story.answer, "source": ARM.model}), file=file)


if __name__ == "__main__":
    main()
