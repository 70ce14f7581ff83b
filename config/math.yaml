# yaml-language-server: $schema=schema.json
# Does GRPO raise accuracy on GSM8K? Sized for a CPU; a larger model learns far more.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-math

task:
  kind: math
  data: {hub: openai/gsm8k, config: main}
train: {steps: 40, prompts_per_step: 4, max_tokens: 256, learning_rate: 2e-4}
eval: {every: 20, prompts: 16, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
