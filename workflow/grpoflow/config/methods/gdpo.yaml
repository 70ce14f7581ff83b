# GDPO (arXiv 2601.05242), grpoflow's default. Each channel is z-scored in its group, the weighted sum is taken,
# and that is z-scored over the batch.
# Departure: the batch's mean and deviation are over completions, whatever their lengths.
train: {advantage: gdpo, loss_type: dapo}
