# yaml-language-server: $schema=schema.json
# Train on MBPP and test on HumanEval. Candidates run in bubblewrap, which must be installed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
results: results-code

task:
  kind: code
  data: {hub: google-research-datasets/mbpp, config: full}
  test_data: {hub: openai/openai_humaneval, split: test}
train: {steps: 40, prompts_per_step: 4, max_tokens: 256, learning_rate: 2e-4}
eval: {every: 20, prompts: 16, samples: 4}

arms:
  untrained: {train: {steps: 0}}
  grpo: {}
