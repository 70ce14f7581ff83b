"""Interfaces, records and the store that jobs share. Imports no torch."""
