# yaml-language-server: $schema=schema.json
# Does grpoflow's loop learn as stock TRL's does? Both arms have the same settings, so they should not differ.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-trl
seeds: [21, 22, 23]

task:
  kind: math
  data: data/sums.jsonl
  system: Answer in one line.
  template: "{prompt}"
train: {steps: 8, save_every: 8, max_tokens: 12, temperature: 0.7, learning_rate: 2e-4, advantage: grpo}
eval: {every: 8, prompts: 4, samples: 4}
comparison: {equivalence: 0.1}

arms:
  trl:
    command: [python, config/trl_script.py, --seed, "{seed}", --model, "{model}", --data, "{train_data}", --out, "{output}"]
  grpoflow: {}
