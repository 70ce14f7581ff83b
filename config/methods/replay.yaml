# A replay buffer, after RLEP (arXiv 2507.07451): each group gets up to `count` earlier right answers to its prompt, and
# its advantages are taken over the new and the replayed answers together.
# Departures: the buffer is filled by this run, and not by an earlier one; a replayed token's ratio is taken against
# the weights that wrote it.
train:
  advantage: grpo
  add_trajectories: {kind: config/methods/replay.py:replay, count: 2, keep: 8}
