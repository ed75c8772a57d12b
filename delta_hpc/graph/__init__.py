"""Neighbour search, wide quadrupoles, and tiles with their margins."""
