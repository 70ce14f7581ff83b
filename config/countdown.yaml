# yaml-language-server: $schema=schema.json
# Does a format reward help a model learn Countdown?
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-countdown

task:
  kind: countdown
  data: {hub: Jiayi-Pan/Countdown-Tasks-3to4}
  max_rows: 2000
train: {steps: 40, prompts_per_step: 4, max_tokens: 192, learning_rate: 2e-4}
eval: {every: 20, prompts: 16, samples: 4}

arms:
  correctness: {reward: {format: 0}}
  with_format: {}
