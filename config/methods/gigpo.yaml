# GiGPO (arXiv 2505.10978): beside its episode's advantage, each turn gets its discounted return, compared among the
# group's turns that began from the same observation.
# Departure: returns are centred and not divided, which is one of the paper's two variants.
train:
  advantage: {kind: config/methods/gigpo.py:advantage, discount: 0.95, weight: 1.0}
