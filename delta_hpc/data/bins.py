"""Bins: sets of galaxies that are scored apart. Every galaxy is in exactly one."""

from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import NO_BIN, Column


class NamedBin(NamedTuple):
    number: int
    description: dict[str, Any]  # its `name`, its `edges` in each column, and its `group`


class Bins:
    """The config's `bins`, and the galaxies outside them, crossed with `catalog.groups`.

    Without either, all galaxies are one bin.
    """

    def __init__(self, catalog: Columns) -> None:
        self.catalog = catalog
        self.groups = catalog.attributes.groups
        self._group_count = max(1, len(self.groups))
        edges = dict(catalog.attributes.bins)
        crossed = product(*map(pairwise, edges.values())) if edges else []
        self._ranges = [dict(zip(edges, map(list, each))) for each in crossed]
        self.count = (len(self._ranges) + 1) * self._group_count
        self.all = list(range(self.count))

    def _number(self, crossing: Any, group: Any) -> Any:
        return (crossing - NO_BIN) * self._group_count + group

    def of(self, rows: np.ndarray) -> np.ndarray:
        """[n]: the bin of each row."""
        crossing, group = np.full(len(rows), NO_BIN), np.zeros(len(rows), np.int64)
        if Column.BIN in self.catalog:
            crossing = self.catalog.take(Column.BIN, rows).astype(np.int64)
        if Column.GROUP in self.catalog:
            group = self.catalog.take(Column.GROUP, rows).astype(np.int64)
        return self._number(crossing, group)

    def of_group(self, name: str) -> list[int]:
        return self.all[self.groups.index(name) :: self._group_count]

    def named(self) -> list[NamedBin]:
        """Those that the config asks for."""
        groups: list[str | None] = [*self.groups] or [None]
        found = []
        for (crossing, ranges), (number, group) in product(
            enumerate(self._ranges), enumerate(groups)
        ):
            words = [f"{low:g} <= {column} < {high:g}" for column, (low, high) in ranges.items()]
            if group is not None:
                words.append(group)
            description = {"name": ", ".join(words), "edges": ranges, "group": group}
            found.append(NamedBin(self._number(crossing, number), description))
        return found
