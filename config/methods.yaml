# yaml-language-server: $schema=schema.json
# Do published changes to GRPO beat it? Five named methods and one written in a file, on sums that a 135M model can
# learn to answer on a CPU. ../docs/algorithms.md describes each method.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-methods
seeds: [11, 12, 13]

task:
  kind: math
  data: data/sums.jsonl
  system: Answer in one line.
  template: "{prompt}"
train: {steps: 8, save_every: 8, max_tokens: 12, temperature: 0.7, learning_rate: 2e-4}
eval: {every: 8, prompts: 4, samples: 4}

arms:
  grpo: {method: grpo}
  dr_grpo: {method: dr_grpo}
  dapo: {method: dapo}
  gspo: {method: gspo}
  placebo: {method: placebo}
  w_reinforce: {method: config/methods/w_reinforce.yaml}
