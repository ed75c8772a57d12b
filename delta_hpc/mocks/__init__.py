"""Catalogs with known alignments."""
