"""Gates, diversity and group statistics, in plain NumPy."""
