"""Our learner and stock TRL's trainer on the same weights, and a fixed batch for both."""

from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from grpoflow.adapters.base import trainable
from grpoflow.cohort import Cohort
from grpoflow.core.records import Batch, Request, RolloutGroup, Sampling, ScoredGroup, Trajectory, WeightsVersion
from grpoflow.models.positions import positions_of
from grpoflow.train.collector import LocalCollector
from grpoflow.train.minibatches import minibatches
from grpoflow.train.run import TrainingRun

PROMPTS = [(9,), (7, 8, 9, 10, 11), (12, 13)]
ADVANTAGES = [0.0, 1.0, -0.5, 0.0, 2.0, -1.5]
PATHS = ["packed", "packed, with a sliced head", "packed, with logits in chunks", "general"]


def train_by(path, monkeypatch):
    monkeypatch.setattr("grpoflow.models.onednn._FEWEST_ROWS", 1)
    monkeypatch.setattr("grpoflow.models.onednn._is_faster", lambda: True)
    if path != "packed, with a sliced head":
        monkeypatch.setattr("grpoflow.train.head.suits", lambda _: False)
    if path == "general":
        monkeypatch.setattr("grpoflow.train.logprobs.can_pack", lambda _: False)
    elif path != "packed":
        monkeypatch.setattr("grpoflow.train.logprobs.MOST_KEPT_LOGITS", 0)


class Built:
    """A run's components before its first step."""

    def __init__(self, project, name="e0", judge=None):
        with Cohort(project.prepare(), [(name, 42)]) as cohort:
            self.run = run = TrainingRun(cohort.members[0], judge, cohort.shared, LocalCollector())
            self.arm, self.learner, self.model = cohort.members[0].arm.config, run.learner, run.policy.model
            self.adapter, self.tokenizer = run.policy.adapter, run.policy.renderer.tokenizer
        self.parameters = list(trainable(self.model).values())

    def stir(self):
        """Move the adapter far from the identity."""
        torch.manual_seed(0)
        for parameter in self.parameters:
            parameter.data += 0.03 * torch.randn_like(parameter)
        return self

    def trajectories(self):
        """Six of the policy's own samples, of several lengths, after prompts of one, five and two tokens."""
        requests = [Request(PROMPTS[row % 3], row) for row in range(len(ADVANTAGES))]
        train = self.arm.train
        sampling = Sampling(8, train.temperature, frozenset(range(1, 7)), train.top_p, train.top_k)
        samples = self.run.requester.sampler.engine.generate(requests, WeightsVersion(0), sampling)
        ordered = sorted(samples, key=lambda sample: sample.index)
        assert len({len(sample.token_ids) for sample in ordered}) > 1
        return [Trajectory.of_turn(requests[sample.index].prompt_ids, sample) for sample in ordered]

    def first_batch(self):
        """The batch of step 1, ready to learn from."""
        run, batch = self.run, Batch(1)
        groups = LocalCollector().collect([run.requester.requests(batch, frozenset())])[0].groups()
        groups = run.learner.annotate(run.algorithm.extend(batch, groups))
        return run.learner.prepare(run.algorithm.select(batch, groups, run.scorer.score(groups, 1)))

    def gradient(self, batch):
        """The loss of a prepared batch's one update, and its gradient."""
        [micro_batches] = minibatches(batch, self.arm)
        tallies = self.learner.backward(micro_batches, 1)
        found = [parameter.grad for parameter in self.parameters]
        self.model.zero_grad()
        return torch.tensor(sum(tally.loss for tally in tallies)), found


def batch_of(rows, advantages=ADVANTAGES, sizes=(2, 4)):
    """Groups of these sizes."""
    ends = np.cumsum(sizes)
    spans = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    return Batch(1, tuple(ScoredGroup(RolloutGroup(None, rows[at]), None, np.array(advantages[at])) for at in spans), 1)


def rows_of(batch):
    return [row for group in batch.groups for row in group.rollouts.trajectories]


def off_policy(rows):
    """As if the weights had moved since before the batch's first update."""
    noise = np.random.default_rng(0)
    return [replace(row, old_logprobs=tuple(row.logprobs + noise.normal(0, 0.3, len(row.logprobs)))) for row in rows]


def stock_twin(built, folder, **settings):
    arm = built.arm
    model = AutoModelForCausalLM.from_pretrained(arm.model)
    if arm.adapter.kind == "lora":
        layers = arm.adapter.target_modules or "all-linear"
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=32, target_modules=layers, task_type="CAUSAL_LM"))
    model.load_state_dict(built.model.state_dict())
    # TRL pads prompts on the left and gives no positions, which only rotary embeddings are indifferent to.
    if model.config.model_type == "gpt2":
        model.transformer.register_forward_pre_hook(
            lambda _, args, given: (args, given | {"position_ids": positions_of(given["attention_mask"])}),
            with_kwargs=True,
        )
    args = GRPOConfig(
        folder,
        num_generations=2,
        per_device_train_batch_size=len(ADVANTAGES),
        max_completion_length=arm.train.max_tokens,
        **arm.train.model_dump(
            include={"loss_type", "beta", "temperature", "epsilon", "epsilon_high"}, exclude_none=True
        ),
        **arm.trl | settings,
        use_cpu=True,
        bf16=False,
        disable_dropout=True,
        gradient_checkpointing=False,
    )
    data = Dataset.from_dict({"prompt": ["cat"] * 8})
    stock = GRPOTrainer(model, lambda **_: [], args, data, processing_class=built.tokenizer)
    stock.current_gradient_accumulation_steps = 1
    return stock


def stock_inputs(rows, advantages=ADVANTAGES):
    """The rows as TRL's one micro-batch."""

    def padded(lists, side="right", dtype=torch.long):
        return pad_sequence([torch.tensor(row, dtype=dtype) for row in lists], batch_first=True, padding_side=side)

    prompts = [row.token_ids[: row.prompt_length] for row in rows]
    mask = padded([[1] * row.policy_tokens for row in rows])
    stored = {"sampling": "logprobs", "old": "old_logprobs", "ref": "reference_logprobs"}
    return {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], "left"),
        "completion_ids": padded([row.token_ids[row.prompt_length :] for row in rows]),
        "completion_mask": mask,
        "advantages": torch.tensor(advantages),
        "num_items_in_batch": mask.sum(),
        **{
            f"{theirs}_per_token_logps": padded([getattr(row, ours) for row in rows], dtype=torch.float32)
            for theirs, ours in stored.items()
            if getattr(rows[0], ours)
        },
    }


def stock_gradient(stock, inputs):
    loss = stock.compute_loss(stock.model.train(), inputs)
    return loss.detach(), list(torch.autograd.grad(loss, list(trainable(stock.model).values())))
