"""Our trainer and stock TRL's on the same weights, and a fixed batch for both."""

from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from grpoflow.core.records import Policy, Request, Sampling
from grpoflow.train.attempt import Attempt

PROMPTS = [(9,), (7, 8, 9, 10, 11), (12, 13)]
ADVANTAGES = [0.0, 1.0, -0.5, 0.0, 2.0, -1.5]
PATHS = ["packed", "packed, with logits in chunks", "general"]


def train_by(path, monkeypatch):
    monkeypatch.setattr("grpoflow.train.products._FEWEST_ROWS", 1)
    if path == "general":
        monkeypatch.setattr("grpoflow.train.trainer.can_pack", lambda _: False)
    elif path != "packed":
        monkeypatch.setattr("grpoflow.train.packing._MOST_KEPT_LOGITS", 0)


def build_trainer(project, name="e0"):
    with Attempt(project.prepare().arm(name), 42, None).trainer() as trainer:
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        return trainer


def stock_twin(trainer, folder):
    arm, ours = trainer.parts.arm, trainer.args
    model = AutoModelForCausalLM.from_pretrained(arm.model)
    if arm.adapter.kind == "lora":
        model = get_peft_model(
            model, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    model.load_state_dict(trainer.model.state_dict())
    same = ("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "max_completion_length")
    args = GRPOConfig(
        folder,
        **{name: getattr(ours, name) for name in same},
        **arm.train.model_dump(include={"loss_type", "beta", "temperature"}),
        epsilon_high=5.0 if arm.train.loss_type == "cispo" else None,
        use_cpu=True,
        bf16=False,
        disable_dropout=True,
        gradient_checkpointing=False,
    )
    data = Dataset.from_dict({"prompt": ["cat"] * 8})
    stock = GRPOTrainer(model, lambda **_: [], args, data, processing_class=trainer.processing_class)
    stock.current_gradient_accumulation_steps = args.gradient_accumulation_steps
    return stock


def batch_of(trainer):
    """A micro-batch of the trainer's own samples, and each row's prompt and sample."""
    requests = [Request(PROMPTS[row % 3], row) for row in range(len(ADVANTAGES))]
    samples = trainer.parts.sampler.engine.generate(requests, Policy(0), Sampling(8, 1.0, frozenset(range(1, 7))))
    rows = [(requests[sample.index].prompt_ids, sample) for sample in sorted(samples, key=lambda sample: sample.index)]
    assert len({len(sample.token_ids) for _, sample in rows}) > 1

    def padded(lists, side="right"):
        return pad_sequence([torch.tensor(row) for row in lists], batch_first=True, padding_side=side)

    mask = padded([[1] * len(sample.token_ids) for _, sample in rows])
    trainer._step_number, trainer._batch = 1, SimpleNamespace(rollouts=[{"advantage": value} for value in ADVANTAGES])
    return {
        "prompt_ids": padded([prompt for prompt, _ in rows], "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt, _ in rows], "left"),
        "completion_ids": padded([sample.token_ids for _, sample in rows]),
        "completion_mask": mask,
        "tool_mask": mask,
        "sampling_per_token_logps": padded([sample.logprobs for _, sample in rows]),
        "advantages": torch.tensor(ADVANTAGES),
        "num_items_in_batch": mask.sum(),
    }, rows
