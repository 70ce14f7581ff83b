# yaml-language-server: $schema=schema.json
# What does a 135M model gain on sums from a 360M teacher, against GRPO? A step with the teacher takes longer, so the
# report also compares the arms at equal time.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-distill
seeds: [21, 22, 23]

task:
  kind: math
  data: data/sums.jsonl
  system: Answer in one line.
  template: "{prompt}"
train: {steps: 8, save_every: 4, max_tokens: 12, temperature: 0.7, learning_rate: 2e-4}
eval: {every: 4, prompts: 12, samples: 4}

arms:
  grpo: {method: grpo, train: {beta: 0}}
  distill:
    method: distill
    teacher: &teacher {model: HuggingFaceTB/SmolLM2-360M-Instruct}
  both:
    method: distill
    teacher: *teacher
    train: {advantage: grpo, beta: 0.2}
