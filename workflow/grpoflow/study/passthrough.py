"""Which of TRL's settings a `trl:` block may hold. Importing TRL to ask would slow every dry run."""

from grpoflow.config.foreign_names import TRL_NAMES as OWNED
from grpoflow.config.foreign_names import pointer
from grpoflow.config.settings import Arm
from grpoflow.errors import suggest
from grpoflow.study.document import Document

_ADAM = ("train.optimizer", ("adamw", "adamw_8bit"))
_SAPO = ("train.loss_type", ("sapo",))
_CORRECTION = {f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")}

#: The fields that reach the loss or the optimiser, each with the setting, if any, that it does nothing without.
PASSED: dict[str, tuple[str, tuple[str, ...]] | None] = {
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), _ADAM),
    **dict.fromkeys(("sapo_temperature_neg", "sapo_temperature_pos"), _SAPO),
    **dict.fromkeys(sorted(_CORRECTION)),
    "delta": ("train.loss_type", ("grpo", "dr_grpo", "dapo", "bnpo")),
    "lr_scheduler_kwargs": ("train.schedule", ("cosine",)),
    **dict.fromkeys(("importance_sampling_level", "top_entropy_quantile", "off_policy_mask_threshold")),
    **dict.fromkeys(("entropy_coef", "use_bias_correction_kl", "router_aux_loss_coef", "optim_args")),
    **dict.fromkeys(("tf32", "torch_empty_cache_steps", "ddp_bucket_cap_mb", "full_determinism")),
}

#: Those of `PASSED` that shape TRL's policy term, which a loss of the user's own replaces.
_POLICY_TERM = {
    *(name for name, need in PASSED.items() if need is _SAPO),
    *_CORRECTION,
    *("delta", "importance_sampling_level", "top_entropy_quantile", "off_policy_mask_threshold"),
}
LOSS_FIELDS = {*_POLICY_TERM, "entropy_coef", "use_bias_correction_kl"}


def check_passthrough(arm: Arm, family: str, document: Document) -> None:
    """Refuse a field that is unknown, or that one of our settings stands for."""
    for name in arm.trl:
        if name in OWNED:
            raise document.arm_error(family, ("trl", name), f"grpoflow sets this itself; use {OWNED[name]}")
        if name not in PASSED:
            hint = pointer(name) or suggest(name, PASSED | OWNED)
            reason = f"is not a GRPOConfig field, or is one that grpoflow replaces; {hint}"
            raise document.arm_error(family, ("trl", name), reason)


def unmet_need(arm: Arm, name: str) -> str | None:
    """Why a passed field does nothing in this arm, if it does nothing."""
    if need := PASSED.get(name):
        block, key = need[0].split(".")
        if getattr(getattr(arm, block), key) not in need[1]:
            return f"does nothing unless {need[0]} is {' or '.join(need[1])}"
    if name in _CORRECTION and arm.engine.in_process and not arm.train.max_lag:
        return "does nothing unless engine.kind is auto or vllm or server"
    if name in _POLICY_TERM and arm.train.own_loss:
        return "does nothing with a loss of your own, since it is part of TRL's"
    if name == "use_bias_correction_kl" and not arm.train.beta:
        return "does nothing while train.beta is 0"
    return None
