"""What a model has learned, why one has learned nothing, and what a reward would teach. It needs no model or key."""
