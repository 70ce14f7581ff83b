# yaml-language-server: $schema=schema.json
# Does GRPO teach a 135M model a game of several turns? ../docs/environments.md builds this study step by step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-treasure
seeds: [1, 2, 3]

task:
  kind: env
  env: config/treasure.py:TreasureHunt
  system: Walk to the treasure.
  template: "{prompt} Choose: North, South, East, West"
  max_turns: 5
  max_turn_tokens: 2
  max_episode_tokens: 256
  weights: {found: 1.0, progress: 1.0}
train: {steps: 16, save_every: 16, prompts_per_step: 4, group_size: 4, learning_rate: 4e-4, beta: 0.0}
eval: {prompts: 8, test_prompts: 60, samples: 1}

arms:
  untrained: {train: {steps: 0}}
  random: {train: {steps: 0}, task: {env: config/treasure.py:RandomPlayer}}
  grpo: {}

comparison: {metric: found}
contrasts:
  - {arm: grpo, baseline: untrained}
  - {arm: grpo, baseline: random}
