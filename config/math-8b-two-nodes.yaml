# yaml-language-server: $schema=schema.json
# GRPO against DAPO's recipe in a full fine-tune of an 8B model, each run on 2 nodes of 8 H100s.
#
#   snakemake --profile profiles/slurm --configfile config/math-8b-two-nodes.yaml
#
# It has never run. The memory planner's figures for each GPU are estimates, not measurements: the trainer keeps 19 to
# 25 GB and an update adds 35 to 45, for a peak of 66 to 71. vLLM gets a share of 0.4, and sleeps during the update.
model: Qwen/Qwen3-8B-Base
results: results-8b
seeds: [42, 43, 44]

task:
  kind: math
  data: {hub: openai/gsm8k, config: main}
  max_prompt_tokens: 512
adapter: {kind: full}
# Each of the 16 processes samples with a vLLM on its own GPU, and sends it the new weights by CUDA IPC.
engine: {kind: vllm, sync: transfer}
resources:
  nodes: 2
  processes: 8
  shard: true
  gpu_memory_gb: 80
  threads: 32
  # On each node. Every process keeps the whole model in main memory, and the first also the optimiser's state.
  memory_gb: 900
train:
  steps: 200
  prompts_per_step: 64
  group_size: 8
  max_tokens: 2048
  temperature: 1.0
  learning_rate: 1e-6
  gradient_checkpointing: true
  save_every: 25
  keep: 100
eval: {every: 100, prompts: 200}

arms:
  grpo: {method: grpo}
  dapo: {method: dapo}
