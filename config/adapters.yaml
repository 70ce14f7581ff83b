# yaml-language-server: $schema=schema.json
# Full fine-tuning against LoRA, prefill-only LoRA and ReFT on GSM8K, each at its best learning rate.
# That is 15 arms of 3 seeds, and wants a GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-adapters

task:
  kind: math
  data: {hub: openai/gsm8k, config: main}
train: {steps: 100, prompts_per_step: 8, max_tokens: 256, temperature: 1.0, save_every: 25}
eval: {every: 25, prompts: 200, samples: 4}
seeds: [1, 2, 3]

arms:
  full:
    adapter: {kind: full}
    sweep: {train.learning_rate: [1e-6, 3e-6, 1e-5]}
  lora:
    sweep: {train.learning_rate: [1e-5, 3e-5, 1e-4]}
  rank1:
    adapter: {rank: 1}
    sweep: {train.learning_rate: [1e-5, 3e-5, 1e-4]}
  prefill:
    adapter: {position: prefill}
    sweep: {train.learning_rate: [3e-5, 1e-4, 3e-4]}
  loreft:
    adapter: {kind: loreft, position: f7+l7}
    sweep: {train.learning_rate: [1e-4, 3e-4, 1e-3]}
