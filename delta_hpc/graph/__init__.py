"""Neighbour search, wide quadrupoles, folds, and tiles with halos."""
