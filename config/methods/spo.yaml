# SPO (arXiv 2509.13232): each prompt keeps a running estimate of its reward as its baseline, so a tied group still
# teaches.
# Departures: a prompt's first group starts its estimate, which forgets at a fixed rate and not by the policy's KL; each
# visit has a group of completions, whose mean is one observation; prompts are not sampled by priority.
train:
  advantage: {kind: config/methods/spo.py:advantage, discount: 0.875}
