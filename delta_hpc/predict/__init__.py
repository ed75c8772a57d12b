"""Applying trained models: the ensemble, the shear response and the Parquet files."""
