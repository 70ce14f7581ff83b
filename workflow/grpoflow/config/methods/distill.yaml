# On-policy distillation (GKD, arXiv 2306.13649): the policy samples, and each of its tokens is pulled towards the arm's
# `teacher` by the reverse KL divergence. Give train.advantage an estimator to learn from the task's reward as well.
# Departure: the divergence is estimated from the sampled token, and not summed over the vocabulary.
train: {advantage: none, beta: 1.0}
