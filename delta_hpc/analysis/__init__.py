"""Scores, null tests, interpretation, figures and the report."""
