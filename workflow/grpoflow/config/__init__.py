"""The study file: its settings, arm overlays and stage keys. Imports no torch."""
