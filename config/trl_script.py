"""A stock TRL script, which trl.yaml runs as an arm. It knows nothing of grpoflow but its math verifier."""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from grpoflow.verifiers import check_math


def correct(
    completions: list[list[dict[str, str]]], completion_ids: list[list[int]], answer: list[str], **_: object
) -> list[float]:
    """1 for a right answer that has ended its turn, as in grpoflow's `math` task."""
    rows = zip(completions, completion_ids, answer, strict=True)
    return [
        float(ids[-1] == trainer.processing_class.eos_token_id and bool(check_math(said, gold)))
        for said, ids, gold in rows
    ]


parser = argparse.ArgumentParser()
for name in ("--model", "--data", "--out"):
    parser.add_argument(name, required=True)
parser.add_argument("--seed", type=int, required=True)
given = parser.parse_args()

rows = (
    load_dataset("json", data_files=given.data, split="train").remove_columns("prompt").rename_column("chat", "prompt")
)
torch.manual_seed(given.seed)  # PEFT draws the adapter before the trainer sets its seed
settings = GRPOConfig(
    given.out,
    seed=given.seed,
    max_steps=8,
    num_generations=8,
    per_device_train_batch_size=16,
    max_completion_length=12,
    temperature=0.7,
    learning_rate=2e-4,
    lr_scheduler_type="constant",
    gradient_checkpointing=False,
    bf16=False,
    model_init_kwargs={"dtype": torch.float32},
    save_strategy="no",
)
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = GRPOTrainer(given.model, correct, settings, rows, peft_config=lora)
trainer.train()
trainer.save_model(given.out)
