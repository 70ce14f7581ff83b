# High-entropy tokens (arXiv 2506.01939): DAPO's loss on the batch's `share` of tokens with the highest entropy alone.
# Departure: tied groups are kept, and there is no length penalty.
train:
  advantage: grpo
  loss_type: {kind: config/methods/high_entropy.py:loss, share: 0.2}
