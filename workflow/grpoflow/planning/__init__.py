"""What fits a GPU, and which runs can share a job. Pure functions of the settings."""
