"""An arm's settings as TRL's."""

from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from trl import GRPOConfig

from grpoflow.config.settings import Arm
from grpoflow.errors import UserError
from grpoflow.models import loading

_LARGEST_DEFAULT_MICRO_BATCH = 8
_CISPO_CAP = 5.0  # TRL's default of 0.2 would cap every token's weight
_OPTIMIZERS = {
    "adamw": {},
    "adamw_8bit": {"optim": "adamw_bnb_8bit"},
    **{n: {"optim": n} for n in ("adafactor", "sgd")},
}
_SAME_NAME = {
    *("temperature", "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "gradient_checkpointing"),
    *("loss_type", "epsilon", "epsilon_high"),
}


def trl_config(arm: Arm, seed: int, folder: Path, name: str, reports: bool) -> GRPOConfig:
    """One generation batch for each `train.iterations` optimiser steps."""
    train = arm.train
    rows = train.completions // arm.resources.processes
    fitting = (size for size in range(1, _LARGEST_DEFAULT_MICRO_BATCH + 1) if rows % size == 0)
    micro = train.micro_batch_size or max(fitting)
    ours = {
        "output_dir": str(folder),
        "run_name": name,
        "seed": seed,
        "max_steps": max(train.steps, 1),
        "num_generations": train.group_size,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": rows // micro,
        "max_completion_length": train.max_tokens,
        "num_iterations": train.iterations,
        "lr_scheduler_type": "constant_with_warmup" if train.schedule == "constant" else train.schedule,
        **train.model_dump(include=_SAME_NAME, exclude_none=True),
        **_OPTIMIZERS[train.optimizer],
        # The trainer sets beta itself, since TRL would load or copy a reference of its own.
        "beta": 0.0,
        # TRL's default masks whole sequences, which takes away the gradient of long completions.
        "vllm_importance_sampling_mode": "token_truncate",
        "bf16": loading.dtype(train.dtype) == torch.bfloat16,
        "use_cpu": loading.device().type == "cpu",
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "pad_to_multiple_of": None,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": [logger for logger, wanted in arm.logging.model_dump().items() if wanted and reports],
    }
    if train.loss_type == "cispo":
        ours.setdefault("epsilon_high", _CISPO_CAP)
    for key, value in arm.trl.items():
        try:
            TypeAdapter(GRPOConfig.__dataclass_fields__[key].type).validate_python(value, strict=True)
        except ValidationError as error:
            raise UserError(f"trl.{key}: {error.errors()[0]['msg']}; found {value!r:.60}") from None
    try:
        return GRPOConfig(**ours | arm.trl)
    except ValueError as error:
        raise UserError(f"trl: {' '.join(str(error).split())}") from None
