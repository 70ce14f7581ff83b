"""GRPO training. The only package that knows TRL."""
