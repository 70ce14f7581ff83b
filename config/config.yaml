# yaml-language-server: $schema=schema.json
# Does rewarding diversity give more varied stories at no loss of quality? Sized for two CPU cores.
# README.md in this folder describes every setting.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results
seeds: [31, 32, 33, 34]

# A story is one sentence, which the untrained model usually finishes, so most groups give a signal from the first step.
task:
  kind: story
  data: data/story_prompts.jsonl
  system: You write stories of one short sentence.
  template: "Premise: {prompt}\nTell the story in one sentence of 15 words."
  max_prompt_tokens: 128
  min_words: 8
  min_sentences: 1
adapter: {kind: lora, rank: 16, alpha: 32}
engine: {kind: auto}
train:
  steps: 10
  prompts_per_step: 2
  group_size: 8
  micro_batch_size: 16
  max_tokens: 40
  temperature: 0.8
  learning_rate: 7e-4
  beta: 0.0
  save_every: 10
# Adam's usual momentum of 0.9 remembers about ten steps, which is this whole run. The judge favours longer stories, and
# that much momentum can carry a run past max_tokens before the truncated stories turn it back.
trl: {adam_beta1: 0.5}
# The embedded judge scores such short stories from 1 to 4, so the quality threshold for a diversity reward is off.
reward: {quality: 1.0, tau: 0}
# These rewards can be gamed. The window is too long to stop a run, so that the report shows where each one leads.
guardrail: {window: 25}
judge: {kind: embedded}
eval: {every: 10, prompts: 4, test_prompts: 20, samples: 4, set_size: 2}

# The diversity rewards are strong, so that ten steps move every seed further than seeds differ from one another.
arms:
  e0: {}
  e1: {reward: {deviation: 4.0}}
  e2: {reward: {coverage: 4.0}}

# An arm wins if its stories differ more from one another, and lose less than a quarter of a point of quality in ten.
comparison: {metric: deviation, quality_metric: quality, margin: 0.25}
