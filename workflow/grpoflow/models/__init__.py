"""Finding, loading and prompting pretrained models."""
