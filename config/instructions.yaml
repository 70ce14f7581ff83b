# yaml-language-server: $schema=schema.json
# Follow IFEval's checkable constraints.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-instructions

task:
  kind: instructions
  data: {hub: google/IFEval}
train: {steps: 40, prompts_per_step: 4, max_tokens: 256, learning_rate: 2e-4}
eval: {every: 20, prompts: 16, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
