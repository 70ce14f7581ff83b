# KL-Cov (arXiv 2505.22617): no clipping, and a KL penalty on the `share` of tokens whose log-probability covaries most
# with their advantage, since those drive the entropy down.
# Departure: the tokens are chosen over the whole batch before its first update, and not anew in each.
train:
  advantage: grpo
  minibatches: 2
  loss_type: {kind: config/methods/kl_cov.py:loss, share: 0.002, beta: 1.0}
