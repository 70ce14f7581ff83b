# yaml-language-server: $schema=schema.json
# The default study's question at full size, for one GPU per run. It has not been run on a GPU: try
# `grpoflow smoke config/stories-gpu.yaml` first, which prints the memory and the time that it needs.
model: Qwen/Qwen3-4B
results: results-gpu
seeds: [42, 43, 44]

task:
  kind: story
  data: data/story_prompts.jsonl
  system: You write short stories.
  template: "Write a complete story of about 200 words. Give only the story. Premise: {prompt}"
  min_words: 100
  min_sentences: 5
adapter: {kind: lora, rank: 32, alpha: 32}
engine: {kind: auto}
train:
  steps: 300
  prompts_per_step: 8
  group_size: 8
  max_tokens: 512
  temperature: 1.0
  learning_rate: 3e-5
  beta: 0.02
  gradient_checkpointing: true
  save_every: 25

# The embedded judge cannot tell whether a story makes sense, so this study needs a real one.
# Check the prices against your provider's; `grpoflow check` estimates the bill from them.
judge:
  kind: api
  model: gpt-4o-mini
  api_key_env: OPENAI_API_KEY
  structured: true
  price_in: 0.15
  price_out: 0.60
  budget_usd: 40
eval:
  every: 50
  prompts: 40
  samples: 8
  set_size: 4

arms:
  e0: {}
  e1: {reward: {deviation: 0.5}}
  e2: {reward: {coverage: 0.5}}
