"""The settings of a study, and nothing else."""
