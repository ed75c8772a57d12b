"""Bins: sets of galaxies that are scored apart. Every galaxy is in exactly one."""

import numpy as np

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column


class Bins:
    """A bin for each value of `catalog.groups`. Without groups, all galaxies are one bin."""

    def __init__(self, catalog: Columns) -> None:
        self.catalog = catalog
        self.count = max(1, len(catalog.attributes.groups))
        self.all = list(range(self.count))
        self.of_group = {name: [number] for number, name in enumerate(catalog.attributes.groups)}

    def of(self, rows: np.ndarray) -> np.ndarray:
        """[n]: the bin of each row."""
        if Column.GROUP in self.catalog:
            return self.catalog.take(Column.GROUP, rows).astype(np.int64)
        return np.zeros(len(rows), np.int64)
