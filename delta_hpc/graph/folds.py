"""Folds: contiguous sets of sky cells with equal shape weight.

Each fold is cut into ten parts, the first of which validates, and each part into four regions for
the jackknife. A cell's region number holds all three.
"""

from dataclasses import dataclass

import numpy as np

from delta_hpc.catalog.columns import Columns
from delta_hpc.errors import InputError
from delta_hpc.geometry.cells import Cells

PARTS, REGIONS_PER_PART = 10, 4
REGIONS_PER_FOLD = PARTS * REGIONS_PER_PART
NO_FOLD = -1
# The columns of a catalog's census, which has a row for each occupied cell of each chunk.
CHUNK, CELL, GALAXIES, SHAPES, WEIGHT = range(5)


def _bisect(centres: np.ndarray, weight: np.ndarray, count: int) -> np.ndarray:
    """Labels below `count`, by repeated cuts across the longest extent."""
    labels = np.zeros(len(weight), np.int64)
    weighted = weight > 0
    if count == 1 or weighted.sum() < 2:
        return labels
    axes = np.argsort(-np.ptp(centres[weighted], axis=0).round(9), kind="stable")
    order = np.lexsort(centres[:, axes[::-1]].T)
    first = count // 2
    # Cut after a weighted cell, and leave each side a weighted cell for each of its labels.
    places = np.flatnonzero(weighted[order])
    taken = np.abs(weight[order][places].cumsum() - weight.sum() * first / count).argmin() + 1
    taken = min(max(taken, first), max(1, len(places) - (count - first)))
    before, after = np.split(order, [places[taken - 1] + 1])
    labels[before] = _bisect(centres[before], weight[before], first)
    labels[after] = first + _bisect(centres[after], weight[after], count - first)
    return labels


@dataclass(frozen=True)
class FoldMap:
    grid: Cells
    cells: np.ndarray  # sorted
    regions: np.ndarray
    folds: int

    @classmethod
    def of(cls, catalog: Columns, folds: int) -> "FoldMap":
        grid, census = Cells(**catalog.attrs["cells"]), catalog.index("census")
        cells, inverse = np.unique(census[:, CELL].astype(np.int64), return_inverse=True)
        weight, centres = np.bincount(inverse, census[:, WEIGHT]), grid.centres(cells)
        regions = np.zeros(len(cells), np.int64)
        for count in folds, PARTS, REGIONS_PER_PART:
            for members in [regions == region for region in np.unique(regions)]:
                regions[members] = count * regions[members] + _bisect(
                    centres[members], weight[members], count
                )
        return cls(grid, cells, regions, folds)

    def check_trainable(self, catalog: Columns) -> None:
        census = catalog.index("census")
        filled = len(np.unique(self.fold(census[census[:, SHAPES] > 0, CELL])))
        if filled < self.folds:
            raise InputError(
                f"train.folds is {self.folds}, but the galaxies with shapes lie along only "
                f"{filled} distinct line(s) of sight. Each fold needs shapes of its own."
            )

    def region(self, cells: np.ndarray) -> np.ndarray:
        """Of cells of this map's grid; `NO_FOLD` for one that held no galaxy."""
        at = np.minimum(self.cells.searchsorted(cells), len(self.cells) - 1)
        return np.where(self.cells[at] == cells, self.regions[at], NO_FOLD)

    def fold(self, cells: np.ndarray) -> np.ndarray:
        return self.region(cells) // REGIONS_PER_FOLD

    def split(self, held_out: int) -> tuple[np.ndarray, np.ndarray]:
        """The cells that train, and that validate, the model of one fold."""
        fold, region = np.divmod(self.regions, REGIONS_PER_FOLD)
        validates = region < REGIONS_PER_PART
        return self.cells[(fold != held_out) & ~validates], self.cells[
            (fold != held_out) & validates
        ]


class Selection:
    """The rows in some cells, in store order. Finding a stretch of them reads only its chunks."""

    def __init__(self, catalog: Columns, cells: np.ndarray, *, with_shapes: bool) -> None:
        self.catalog, self.cells, self.with_shapes = catalog, cells, with_shapes
        census = catalog.index("census")
        census = census[np.isin(census[:, CELL].astype(np.int64), cells)]
        counts = census[:, SHAPES if with_shapes else GALAXIES]
        per_chunk = np.bincount(census[:, CHUNK].astype(np.intp), counts, catalog.chunks)
        self._before = np.append(0, per_chunk.cumsum()).astype(np.int64)
        self.weight = float(census[:, WEIGHT].sum())

    def __len__(self) -> int:
        return int(self._before[-1])

    def rows(self, start: int, stop: int) -> np.ndarray:
        found = [np.empty(0, np.int64)]
        before = self._before
        for chunk in np.flatnonzero(
            (before[:-1] < stop) & (before[1:] > np.maximum(start, before[:-1]))
        ):
            chosen = np.isin(self.catalog.chunk("cell", int(chunk)), self.cells)
            if self.with_shapes:
                chosen &= self.catalog.chunk("weight", int(chunk)) > 0
            rows = np.flatnonzero(chosen) + chunk * self.catalog.chunk_rows
            found.append(rows[max(start - before[chunk], 0) : stop - before[chunk]])
        return np.concatenate(found)
