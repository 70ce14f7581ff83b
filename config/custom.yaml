# yaml-language-server: $schema=schema.json
# Your own reward functions, as written for TRL. rewards.py in this folder has two.
# Copying the premise earns both, so expect the guardrail to stop the runs and the report to call them suspect.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-custom

task:
  kind: custom
  data: data/story_prompts.jsonl
  template: "Write one sentence of twelve words about this: {prompt}"
  reward: {"config/rewards.py:twelve_words": 1.0, "config/rewards.py:one_sentence": 0.5}
train: {steps: 20, max_tokens: 40, learning_rate: 5e-4}
eval: {every: 10, prompts: 16, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
