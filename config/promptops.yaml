# yaml-language-server: $schema=schema.json
# Learn to write system prompts under which a frozen model answers correctly.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-promptops

task:
  kind: promptops
  data: data/promptops.jsonl
  frozen: {model: HuggingFaceTB/SmolLM2-360M-Instruct, max_tokens: 160}
train: {steps: 20, max_tokens: 96, learning_rate: 3e-4}
eval: {every: 10, prompts: 8, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
