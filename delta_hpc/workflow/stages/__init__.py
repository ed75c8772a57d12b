"""A file for each stage, which declares it as `STAGE`. `workflow/table.py` puts them in order."""
