# yaml-language-server: $schema=schema.json
# The story study with its controls. Darling's advantages are centred and not divided, so it has its own baseline.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-stories-controls

task:
  kind: story
  data: data/story_prompts.jsonl
train: {steps: 20, learning_rate: 5e-4}
eval: {every: 10, prompts: 16, samples: 8, set_size: 3}
seeds: [1, 2, 3]

arms:
  e0: {}
  e1: {reward: {deviation: 0.5}}
  e2: {reward: {coverage: 0.5}}
  shuffled: {reward: {deviation: 0.5, shuffle: true}}
  centred:
    train: &centred {advantage: dr_grpo}
  darling:
    train: *centred
    reward: {quality: 0, darling: 1}

contrasts:
  - {arm: e1, baseline: e0}
  - {arm: e2, baseline: e0}
  - {arm: e1, baseline: shuffled}
  - {arm: darling, baseline: centred}
