"""Times the steps of stock TRL, for `grpoflow doctor --gpu` and the benchmarks."""

import time
from collections import defaultdict
from typing import Any

Metrics = dict[str, Any]


def train(model: str, prompts: list[Any], reward: Any, sizes: Metrics, folder: str, vllm: bool) -> list[Metrics]:
    """Each step's seconds by phase, and its tokens. Recomputation and bfloat16, on by default, are slower on a CPU."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    steps: list[Metrics] = []
    spent: dict[str, float] = defaultdict(float)
    gpu = torch.cuda.is_available()

    def timed(name: str, work: Any, *args: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = work(*args, **options)
        if gpu:
            torch.cuda.synchronize()
        spent[name] += time.perf_counter() - started
        return result

    class Timed(GRPOTrainer):
        def _generate(self, prompts: Any) -> Any:
            self.began = time.perf_counter()
            result = timed("sample_seconds", super()._generate, prompts)
            spent["tokens"] = sum(map(len, result[1]))
            return result

        def _get_per_token_logps_and_entropies(self, *args: Any, **options: Any) -> Any:
            name = "forward" if torch.is_grad_enabled() else "reference_seconds"
            return timed(name, super()._get_per_token_logps_and_entropies, *args, **options)

        def _calculate_rewards(self, *args: Any) -> Any:
            return timed("reward_seconds", super()._calculate_rewards, *args)

        def log(self, logs: Any, *args: Any) -> None:
            if "loss" in logs:
                seconds = time.perf_counter() - self.began
                others = sum(value for name, value in spent.items() if name.endswith("_seconds"))
                steps.append({**spent, "seconds": seconds, "update_seconds": seconds - others})
                spent.clear()

    args = GRPOConfig(
        folder,
        max_steps=sizes["steps"],
        num_generations=sizes["group_size"],
        per_device_train_batch_size=sizes["group_size"],
        gradient_accumulation_steps=sizes["prompts_per_step"],
        max_completion_length=sizes["max_tokens"],
        **{name: sizes[name] for name in ("temperature", "beta", "learning_rate")},
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.bfloat16 if gpu else torch.float32},
        gradient_checkpointing=False,
        bf16=gpu,
        use_cpu=not gpu,
        use_vllm=vllm,
        vllm_mode="colocate",
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = Timed(model, reward, args, Dataset.from_dict({"prompt": prompts}), peft_config=lora)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return steps
