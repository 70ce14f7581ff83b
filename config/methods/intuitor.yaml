# Intuitor (arXiv 2505.19590): GRPO whose reward is the policy's own self-certainty. The task's reward is only recorded.
# Departure: self-certainty is taken at train.temperature.
train:
  advantage: config/methods/intuitor.py:advantage
  average_over: completions
  beta: 0.005
