# yaml-language-server: $schema=schema.json
# The study behind docs/finding.md: the default study with twice the steps and all test prompts. It adds the shuffled
# control, and an arm that gives diversity no more weight than quality.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-finding
store: results/store   # shared with the default study, whose runs this one extends
seeds: [31, 32, 33, 34]

task:
  kind: story
  data: data/story_prompts.jsonl
  system: You write stories of one short sentence.
  template: "Premise: {prompt}\nTell the story in one sentence of 15 words."
  max_prompt_tokens: 128
  min_words: 8
  min_sentences: 1
adapter: {kind: lora, rank: 16, alpha: 32}
train:
  steps: 20
  prompts_per_step: 2
  group_size: 8
  micro_batch_size: 16
  max_tokens: 40
  temperature: 0.8
  learning_rate: 7e-4
  beta: 0.0
  save_every: 10
trl: {adam_beta1: 0.5}
reward: {quality: 1.0, tau: 0}
# These rewards can be gamed. The window is too long to stop a run, so that the report shows where each one leads.
guardrail: {window: 25}
eval: {every: 10, prompts: 4, samples: 4, set_size: 2}

arms:
  e0: {}
  e1: {reward: {deviation: 4.0}}
  e2: {reward: {coverage: 4.0}}
  shuffled: {reward: {deviation: 4.0, shuffle: true}}
  mild: {reward: {deviation: 1.0}}

# An arm wins if its stories differ more from one another, and lose less than a quarter of a point of quality in ten.
comparison: {metric: deviation, quality_metric: quality, margin: 0.25}
contrasts:
  - {arm: e1, baseline: e0}
  - {arm: e2, baseline: e0}
  - {arm: e2, baseline: e1}
  - {arm: e1, baseline: shuffled}
  - {arm: mild, baseline: e0}
