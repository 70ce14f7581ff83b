"""An arm's settings as TRL's."""

from pathlib import Path

import torch
from trl import GRPOConfig

from grpoflow.config.settings import Arm
from grpoflow.models import loading

_LARGEST_DEFAULT_MICRO_BATCH = 8


def trl_config(arm: Arm, seed: int, folder: Path, name: str, reports: bool) -> GRPOConfig:
    """One generation batch per optimiser step, so that training is on-policy."""
    train = arm.train
    rows = train.completions // arm.resources.processes
    fitting = (size for size in range(1, _LARGEST_DEFAULT_MICRO_BATCH + 1) if rows % size == 0)
    micro = train.micro_batch_size or max(fitting)
    return GRPOConfig(
        output_dir=str(folder),
        run_name=name,
        seed=seed,
        max_steps=train.steps,
        num_generations=train.group_size,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=rows // micro,
        max_completion_length=train.max_tokens,
        temperature=train.temperature,
        learning_rate=train.learning_rate,
        lr_scheduler_type="constant",
        beta=train.beta,
        loss_type="dapo",
        # TRL's default masks whole sequences, which takes away the gradient of long completions.
        vllm_importance_sampling_mode="token_truncate",
        gradient_checkpointing=train.gradient_checkpointing,
        bf16=loading.dtype() == torch.bfloat16,
        use_cpu=loading.device().type == "cpu",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        pad_to_multiple_of=None,
        shuffle_dataset=False,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=[logger for logger, wanted in arm.logging.model_dump().items() if wanted and reports],
    )
