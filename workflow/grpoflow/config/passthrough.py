"""Which of TRL's settings a `trl:` block may hold. Importing TRL to ask would slow every dry run."""

from grpoflow.config.document import Document
from grpoflow.config.settings import Arm
from grpoflow.errors import suggest

_ADAM = ("train.optimizer", ("adamw", "adamw_8bit"))
_SAPO = ("train.loss_type", ("sapo",))
_VLLM = ("engine.kind", ("auto", "vllm", "server"))

#: The fields that reach the loss or the optimiser, each with the setting, if any, that it does nothing without.
PASSED: dict[str, tuple[str, tuple[str, ...]] | None] = {
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), _ADAM),
    **dict.fromkeys(("sapo_temperature_neg", "sapo_temperature_pos"), _SAPO),
    **{f"vllm_importance_sampling_{name}": _VLLM for name in ("correction", "mode", "clip_min", "clip_max")},
    "delta": ("train.loss_type", ("grpo", "dr_grpo", "dapo", "bnpo")),
    "lr_scheduler_kwargs": ("train.schedule", ("cosine",)),
    **dict.fromkeys(("importance_sampling_level", "top_entropy_quantile", "off_policy_mask_threshold")),
    **dict.fromkeys(("entropy_coef", "use_bias_correction_kl", "router_aux_loss_coef", "optim_args")),
    **dict.fromkeys(("tf32", "torch_empty_cache_steps", "ddp_bucket_cap_mb", "full_determinism")),
}

#: The fields that a setting of ours stands for.
OWNED = {
    **{
        name: f"train.{name}"
        for name in (
            *("learning_rate", "beta", "temperature", "loss_type", "epsilon", "epsilon_high", "scale_rewards"),
            *("weight_decay", "warmup_steps", "max_grad_norm", "gradient_checkpointing", "trust_remote_code"),
        )
    },
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "num_generations": "train.group_size",
    "num_iterations": "train.iterations",
    "max_completion_length": "train.max_tokens",
    "per_device_train_batch_size": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.prompts_per_step",
    "generation_batch_size": "train.prompts_per_step",
    "multi_objective_aggregation": "train.aggregation",
    "mask_truncated_completions": "train.mask_truncated",
    "lr_scheduler_type": "train.schedule",
    "optim": "train.optimizer",
    "bf16": "train.dtype",
    "save_steps": "train.save_every",
    "reward_weights": "reward",
    "use_vllm": "engine",
    "report_to": "logging",
    "output_dir": "results",
    "seed": "seeds",
}


def check_passthrough(arm: Arm, family: str, document: Document) -> None:
    """Refuse a field that is unknown, is ours, or would do nothing."""
    for name in arm.trl:
        reason = None
        if name in OWNED:
            reason = f"grpoflow sets this itself; use {OWNED[name]}"
        elif name not in PASSED:
            reason = f"is not a GRPOConfig field, or is one that grpoflow replaces; {suggest(name, PASSED | OWNED)}"
        elif need := PASSED[name]:
            block, key = need[0].split(".")
            if getattr(getattr(arm, block), key) not in need[1]:
                reason = f"does nothing unless {need[0]} is {' or '.join(need[1])}"
        elif name == "use_bias_correction_kl" and not arm.train.beta:
            reason = "does nothing while train.beta is 0"
        if reason:
            raise document.arm_error(family, ("trl", name), reason)
