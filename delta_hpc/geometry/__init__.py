"""Distances, local sky frames, spin-2 conventions and sky cells."""
