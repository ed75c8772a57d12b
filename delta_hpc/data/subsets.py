"""The galaxies in some cells, found without reading the whole catalog."""

import numpy as np

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column


class Subset:
    """The targets in `cells`, or those of them that have shapes, in the order of the store."""

    def __init__(self, catalog: Columns, cells: np.ndarray, *, with_shapes: bool) -> None:
        self.catalog = catalog
        self.cells = cells
        self.with_shapes = with_shapes
        census = catalog.census.where(np.isin(catalog.census.cell, cells))
        counts = census.shapes if with_shapes else census.galaxies
        per_chunk = np.bincount(census.chunk, counts, catalog.chunks)
        self._before_chunk = np.append(0, per_chunk.cumsum()).astype(np.int64)
        self.weight = float(census.weight.sum())  # of all its shapes

    def __len__(self) -> int:
        return int(self._before_chunk[-1])

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The store's rows of members `start` to `stop`. Only their chunks are read."""
        first, last = self._before_chunk[:-1], self._before_chunk[1:]
        found = [np.empty(0, np.int64)]
        for chunk in np.flatnonzero(np.maximum(first, start) < np.minimum(last, stop)).tolist():
            chosen = np.isin(self.catalog.chunk(Column.CELL, chunk), self.cells)
            if self.with_shapes:
                chosen &= self.catalog.chunk(Column.WEIGHT, chunk) > 0
            elif Column.IS_TARGET in self.catalog:
                chosen &= self.catalog.chunk(Column.IS_TARGET, chunk)
            rows = np.flatnonzero(chosen) + chunk * self.catalog.chunk_rows
            found.append(rows[max(start - first[chunk], 0) : stop - first[chunk]])
        return np.concatenate(found)

    def stretch(self, number: int, count: int, most_rows: int) -> np.ndarray:
        """The first `most_rows` rows of one of `count` equal runs."""
        start, stop = (len(self) * edge // count for edge in (number, number + 1))
        return self.rows(start, min(stop, start + most_rows))


def split_rows(rows: np.ndarray, most_rows: int) -> list[np.ndarray]:
    """As few runs of about equal length as have at most `most_rows` each."""
    return np.array_split(rows, -(-len(rows) // most_rows)) if len(rows) else []
