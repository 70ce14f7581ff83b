# yaml-language-server: $schema=schema.json
# The study behind docs/finding.md: the default study on fresh seeds and new test prompts, with two higher doses of
# deviation and the shuffled control.
extends: config/config.yaml
results: results-finding
seeds: [61, 62, 63, 64]
task: {test_data: data/story_test_prompts.jsonl}
eval: {test_prompts: 40}
resources: {threads: 1, runs_per_job: 6}   # two jobs at a time, of 6 GB each

arms:
  dose1: {reward: {deviation: 1.0}}
  dose2: {reward: {deviation: 2.0}}
  shuffled: {reward: {deviation: 0.5, shuffle: true}}

contrasts:
  - {arm: e1, baseline: e0}
  - {arm: e2, baseline: e0}
  - {arm: dose1, baseline: e0}
  - {arm: dose2, baseline: e0}
  - {arm: e1, baseline: shuffled}
