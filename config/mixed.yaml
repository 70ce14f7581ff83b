# yaml-language-server: $schema=schema.json
# Tülu's RLVR mix of GSM8K, MATH and constraints, with accuracy by source.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-mixed

task:
  kind: mixed
  data: {hub: allenai/RLVR-GSM-MATH-IF-Mixed-Constraints}
  max_rows: 2000
  max_prompt_tokens: 2048
train: {steps: 40, prompts_per_step: 4, max_tokens: 256, learning_rate: 2e-4}
eval: {every: 20, prompts: 16, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
