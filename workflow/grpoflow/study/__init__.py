"""Reads a study file, and checks it: layers, sweeps, conflicts and the files that it names."""
