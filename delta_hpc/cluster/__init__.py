"""Ranks, signals, Dask and Slurm."""
