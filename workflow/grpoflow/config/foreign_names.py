"""What TRL and verl call our settings, so that an error about one of their names can point to ours."""

#: The fields of TRL's `GRPOConfig` that a setting of ours stands for.
TRL_NAMES = {
    **{
        name: f"train.{name}"
        for name in (
            *("learning_rate", "beta", "temperature", "loss_type", "epsilon", "epsilon_high"),
            *("weight_decay", "warmup_steps", "max_grad_norm", "gradient_checkpointing", "trust_remote_code"),
            *("top_p", "top_k"),
        )
    },
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "num_generations": "train.group_size",
    "num_generations_eval": "eval.samples",
    "num_iterations": "train.iterations",
    "steps_per_generation": "train.minibatches",
    "max_completion_length": "train.max_tokens",
    "per_device_train_batch_size": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.prompts_per_step",
    "generation_batch_size": "train.prompts_per_step",
    "multi_objective_aggregation": "train.advantage",
    "scale_rewards": "train.advantage",
    "mask_truncated_completions": "train.mask_truncated",
    "cast_lm_head_to_fp32": "train.float32_head",
    "lr_scheduler_type": "train.schedule",
    "optim": "train.optimizer",
    "bf16": "train.dtype",
    "save_steps": "train.save_every",
    "save_total_limit": "train.keep",
    "eval_steps": "eval.every",
    "reward_weights": "reward",
    "use_vllm": "engine",
    "vllm_mode": "engine.kind",
    "vllm_gpu_memory_utilization": "engine.memory_share",
    "vllm_tensor_parallel_size": "engine.gpus",
    "vllm_server_base_url": "engine.url",
    "report_to": "logging",
    "output_dir": "results",
    "seed": "seeds",
}

#: For each of our settings, its names in TRL's trainers and scripts, in PEFT and in verl.
_OTHER_NAMES = {
    "model": "model_name_or_path model_name model_id path",
    "task.data": "train_dataset dataset_name dataset train_files",
    "task.test_data": "eval_dataset val_files",
    "task.columns": "prompt_key",
    "task.max_prompt_tokens": "max_prompt_length",
    "task.reward": "reward_funcs reward_func custom_reward_function reward_model reward_model_name_or_path",
    "task.system": "system_prompt",
    "adapter": "peft_config use_peft",
    "adapter.rank": "r lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.target_modules": "lora_target_modules target_modules",
    "train.steps": "total_training_steps",
    "train.epochs": "total_epochs",
    "train.prompts_per_step": "train_batch_size",
    "train.group_size": "n",
    "train.max_tokens": "max_response_length response_length max_new_tokens",
    "train.learning_rate": "lr",
    "train.warmup_steps": "lr_warmup_steps warmup_ratio lr_warmup_steps_ratio",
    "train.max_grad_norm": "grad_clip",
    "train.advantage": "adv_estimator norm_adv_by_std_in_grpo",
    "train.loss_type": "loss_mode policy_loss",
    "train.average_over": "loss_agg_mode",
    "train.minibatches": "ppo_mini_batch_size",
    "train.iterations": "ppo_epochs",
    "train.micro_batch_size": "ppo_micro_batch_size ppo_micro_batch_size_per_gpu",
    "train.epsilon": "clip_ratio clip_ratio_low",
    "train.epsilon_high": "clip_ratio_high",
    "train.beta": "kl_coef kl_loss_coef use_kl_loss",
    "train.drop_tied": "filter_groups",
    "train.max_refills": "max_num_gen_batches",
    "train.save_every": "save_freq",
    "train.dtype": "torch_dtype",
    "train.attention": "attn_implementation",
    "train.gradient_checkpointing": "enable_gradient_checkpointing",
    "trl.entropy_coef": "entropy_coeff entropy_coef",
    "trl.importance_sampling_level": "importance_sampling_level",
    "reward.overlong": "overlong_buffer soft_punish_cache",
    "engine.memory_share": "gpu_memory_utilization",
    "engine.gpus": "tensor_model_parallel_size",
    "eval.every": "test_freq",
    "resources.processes": "n_gpus_per_node num_processes",
    "resources.nodes": "nnodes num_machines",
    "logging": "logger",
    "results": "default_local_dir",
}
#: Our estimator for each way in which TRL's two settings choose one.
_ESTIMATORS = (
    "use train.advantage: gdpo for normalize_then_sum, and for sum_then_normalize use grpo, lite_ppo or dr_grpo "
    "in place of scale_rewards: group, batch or none"
)
_OURS = TRL_NAMES | {name: ours for ours, names in _OTHER_NAMES.items() for name in names.split()}


def pointer(key: str, value: object = None) -> str | None:
    """Advice for a name that TRL or verl uses. A block or dotted name of verl's goes by the setting inside it."""
    if key in ("aggregation", "multi_objective_aggregation", "scale_rewards"):
        return _ESTIMATORS
    if ours := _OURS.get(key.rpartition(".")[2]):
        return f"TRL's or verl's {key.rpartition('.')[2]} is {ours} here"
    inner = value.items() if isinstance(value, dict) else ()
    return next(filter(None, (pointer(str(name), item) for name, item in inner)), None)
