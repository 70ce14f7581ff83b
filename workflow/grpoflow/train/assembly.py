"""Loads the policy and builds its trainer, in the leader and in each follower alike."""

import os
from pathlib import Path

import torch
from trl.trainer.utils import disable_dropout_in_model

from grpoflow.adapters import build_adapter
from grpoflow.adapters.base import trainable
from grpoflow.adapters.saved import load_policy
from grpoflow.config.hashing import derive_seed
from grpoflow.core.store import ArmStore
from grpoflow.data.arrow import load_split
from grpoflow.engines.choice import Setting, build_engine
from grpoflow.engines.groups import GroupSampler
from grpoflow.engines.torch_engine import TorchEngine
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.models.fetch import locate
from grpoflow.models.renderer import Renderer
from grpoflow.train import team
from grpoflow.train.arguments import trl_config
from grpoflow.train.health import Health
from grpoflow.train.reference import Reference
from grpoflow.train.trainer import Leader, Parts, StudyTrainer


def assemble(arm: ArmStore, seed: int, shares_weights: bool, leader: Leader | None) -> StudyTrainer:
    """`shares_weights` says whether the run's engine is torch, with which followers can sample too."""
    config, run, logs = arm.config, arm.run(seed), arm.store.study.results / "logs"
    examples = load_split(arm.store, arm.name, "train")
    source = locate(arm.store, config.model)
    name = f"{arm.name}-seed-{seed}"
    args = trl_config(config, seed, run.folder, name, reports=leader is not None)
    renderer = Renderer(source, config.task, config.train.trust_remote_code)
    adapter = build_adapter(config.adapter, source.revision, arm.store.study.code)
    base = loading.load_causal_lm(source, config.train, on_cpu=config.resources.shard)
    disable_dropout_in_model(base)
    torch.manual_seed(derive_seed("adapter", seed))
    model = adapter.build(base)
    if not trainable(model):
        raise UserError(f"adapter {config.adapter.kind} leaves nothing to train")
    health = Health(model, adapter) if leader else None
    if config.init_from:
        adapter.load(model, arm.store.start(config.init_from, seed))
    if config.resources.shard:
        team.shard(model)
    teacher = load_policy(arm.store.start(config.teacher, seed), config.train, source) if config.teacher else None
    if teacher and len(teacher.get_input_embeddings().weight) != len(base.get_input_embeddings().weight):
        raise UserError(f"teacher: {config.teacher} has another vocabulary than {config.model}")
    reference = Reference(model, teacher, not config.init_from) if config.train.beta else None

    if args.report_to:
        _direct_loggers(logs, name, arm.keys.run(seed))
    if leader:
        places = (logs / "vllm" / f"train.{name}.log", run.folder / ".engine.draft")
        setting = Setting.of_policy(config, source, renderer.context, adapter, lambda: model, *places)
        engine = build_engine(config.engine, leader.choice, setting)
    else:
        engine = TorchEngine(model, adapter, config.engine.batch_size)
    sampler = GroupSampler(engine, renderer, config.train.group_size, config.train.max_tokens, config.train.temperature)
    parts = Parts(config, seed, examples, adapter, sampler, shares_weights, reference, health)
    return StudyTrainer(model, args, parts, leader)


def _direct_loggers(logs: Path, name: str, key: str) -> None:
    """Tell the optional loggers where to write. They take this from the environment alone."""
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(logs / "tensorboard" / f"{name}-{key[:8]}")
    os.environ["WANDB_RUN_ID"] = key
    for variable, value in {"WANDB_DIR": str(logs), "WANDB_PROJECT": "grpoflow", "WANDB_RESUME": "allow"}.items():
        os.environ.setdefault(variable, value)
