"""The stores and their schema, the census, folds and survey tiles."""
