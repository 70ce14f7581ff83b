"""What samples completions, for training and evaluation alike."""
