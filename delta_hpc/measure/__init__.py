"""Correlation functions, their covariance, and the amplitude of the alignments."""
