"""The files of the evaluate and explain stages. This module is quick to import."""

from delta_hpc.formats import Format

EVALUATION_FORMAT = Format()
METRICS = "metrics.json"
DETAILS = "details.json"  # what only the figures need; it shares the version of the metrics

EXPLANATION_FORMAT = Format()
EXPLANATION = "explanation.json"
SHAPLEY = "shapley.parquet"

REPORT = "report.html"
