# GRESO (arXiv 2506.02177): a prompt whose last z groups were all tied is sampled with probability explore ** z, since
# it would probably be tied again.
# Departure: `explore` is fixed, and the same for easy and hard prompts; the paper tunes one for each as it trains.
train:
  advantage: grpo
  drop_tied: true
  max_refills: 4
  curriculum: {kind: config/methods/greso.py:choose, explore: 0.5}
