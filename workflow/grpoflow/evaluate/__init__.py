"""Sampling and scoring checkpoints, and comparing arms."""
