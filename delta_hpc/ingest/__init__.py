"""From survey files to the sorted catalog store."""
