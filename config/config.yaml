# yaml-language-server: $schema=schema.json
# Does rewarding diversity give more varied stories at no loss of quality? Sized for two CPU cores.
# README.md in this folder describes every setting.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results
seeds: [51, 52, 53]

# A story is one sentence, which the untrained model usually finishes, so most groups give a signal from the first step.
# Asked to "tell the story", so small a model mostly comments on it, so it is asked what happened next.
task:
  kind: story
  data: data/story_prompts.jsonl
  system: You write stories of one short sentence.
  template: "{prompt}\nWhat happened next? Answer in one short sentence."
  max_prompt_tokens: 128
  min_words: 12   # a shorter sentence seldom keeps its premise and adds to it
  min_sentences: 1
adapter: {kind: lora, rank: 16, alpha: 32}
train:
  steps: 14
  prompts_per_step: 2
  group_size: 8
  micro_batch_size: 16
  max_tokens: 48
  temperature: 0.8
  learning_rate: 4e-4
  save_every: 14
judge: {kind: embedded}
eval: {every: 14, prompts: 4, test_prompts: 24, samples: 4, set_size: 2}

# Every arm is rewarded for quality with weight 1. A story that is worse than the untrained model's median, which the
# judge scores as 5, gains nothing by being different.
arms:
  e0: {}
  e1: {reward: {deviation: 0.5}}
  e2: {reward: {coverage: 0.5}}

# An arm wins if its stories differ more from one another, and lose less than half a point of quality in ten.
comparison: {metric: deviation, quality_metric: quality, margin: 0.5}
