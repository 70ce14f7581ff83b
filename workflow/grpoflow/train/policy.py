"""Loads the policy for training, with its adapter and its KL reference."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import align_special_tokens

from grpoflow.adapters import build_adapter
from grpoflow.adapters.base import trainable
from grpoflow.adapters.saved import load_policy
from grpoflow.config.training import TrainConfig
from grpoflow.core.interfaces import Adapter
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.models.fetch import locate
from grpoflow.models.renderer import Renderer
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import ArmStore
from grpoflow.system.hashing import derive_seed, folder_digest
from grpoflow.system.reads import changed_error
from grpoflow.train import distributed
from grpoflow.train.norms import UpdateNorms
from grpoflow.train.reference import Reference
from grpoflow.train.sharded import scatter_weights


@dataclass(frozen=True)
class LoadedPolicy:
    """The model in training, and what belongs to it."""

    model: Any
    #: What is saved and given to vLLM: `model` itself, or in a sharded full fine-tune its twin in main memory.
    whole: Any
    adapter: Adapter
    renderer: Renderer
    reference: Reference | None
    #: Only in the leader.
    norms: UpdateNorms | None

    def load(self, weights: Path) -> None:
        """Take a checkpoint's weights."""
        self.adapter.load(self.whole, weights)
        if self.whole is not self.model:
            scatter_weights(self.whole, self.model)


def load_for_training(arm: ArmStore, seed: int, shared: Shared) -> LoadedPolicy:
    """The policy as it is before the run's first step."""
    config, source = arm.config, locate(arm.store, arm.config.model)
    renderer = Renderer(source, config.task, config.train.trust_remote_code, shared)
    adapter, model = _adapted(arm, seed, renderer, shared, on_cpu=config.resources.shard)
    whole = copy.deepcopy(model) if config.resources.shard and config.adapter.kind == "full" else model
    norms = None if distributed.rank() else UpdateNorms(whole, adapter)
    if config.init_from:
        for each in {model, whole}:
            adapter.load(each, arm.start(config.init_from, seed))
    if config.resources.shard:
        distributed.shard(model, trainable_too=whole is not model)
    _set_precision(model, config.train)
    if config.train.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    teacher = None
    if config.teacher_model:  # the train stage has compared the tokenizers
        teacher = loading.load_causal_lm(locate(arm.store, config.teacher_model), config.train).requires_grad_(False)
    elif "teacher" in config.starts:
        teacher = load_policy(arm.start(config.starts["teacher"], seed), config.train, source)
        if len(teacher.get_input_embeddings().weight) != len(model.get_input_embeddings().weight):
            raise UserError(f"teacher: {config.teacher} has another vocabulary than {config.model}")
    for name in arm.store.study.starts.keys() & config.starts.values():
        if folder_digest(Path(name)) != arm.store.study.data_digests[name]:
            raise changed_error(name)
    if config.train.beta and not teacher and whole is not model:  # FSDP's weights cannot be swapped for a pass
        teacher = copy.deepcopy(whole).requires_grad_(False)
        distributed.shard(teacher)
        _set_precision(teacher, config.train)
    start = start_of(arm, seed)
    reference = Reference(model, teacher, not config.init_from, start, shared) if config.train.beta else None
    return LoadedPolicy(model, whole, adapter, renderer, reference, norms)


def start_of(arm: ArmStore, seed: int) -> str:
    """A name for the policy before the run's first step, which is equal for runs that start alike."""
    config = arm.config
    return f"{arm.start(config.init_from, seed)} {config.adapter}" if config.init_from else config.model


def load_for_sampling(arm: ArmStore, seed: int, policy: LoadedPolicy, shared: Shared) -> Any:
    """A second model, for a sampler that runs during the update. It shares the policy's frozen weights."""
    _, model = _adapted(arm, seed, policy.renderer, shared, on_cpu=False)
    for ours, theirs in zip(model.parameters(), policy.model.parameters(), strict=True):
        if not ours.requires_grad and type(ours) is torch.nn.Parameter:
            ours.data = theirs.data
    _set_precision(model, arm.config.train)
    return model


def _adapted(arm: ArmStore, seed: int, renderer: Renderer, shared: Shared, on_cpu: bool) -> tuple[Adapter, Any]:
    config, source, run = arm.config, locate(arm.store, arm.config.model), arm.run(seed)
    first = arm.start(config.init_from, seed) if config.init_from else None
    saved = next(map(run.weights, reversed(run.saved_steps())), first)
    adapter = build_adapter(config.adapter, source.revision, arm.store.study.code, saved)
    base = loading.load_base(source, config.train, shared, on_cpu, config.train.float32_head)
    # A result is saved with this tokenizer and these ids, so that it can generate padded batches.
    renderer.tokenizer.pad_token = renderer.tokenizer.pad_token or renderer.tokenizer.eos_token
    align_special_tokens(base, renderer.tokenizer)
    torch.manual_seed(derive_seed("adapter", seed))
    model = adapter.build(base)
    if not trainable(model):
        raise UserError(f"adapter {config.adapter.kind} leaves nothing to train")
    return adapter, model


def _set_precision(model: Any, train: TrainConfig) -> None:
    if train.float32_head:
        loading.use_float32_head(model)
    if loading.dtype(train.dtype) == torch.bfloat16:  # so that the torch engine rounds as the learner does
        model.forward = loading.mixed_precision(train)(model.forward)
