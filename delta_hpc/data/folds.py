"""Folds: contiguous sets of sky cells with equal shape weight.

Each fold is cut into tenths, the first of which validates, and each tenth into four regions for
the jackknife. A cell's region number holds all three: region 45 is in fold 1, in its second tenth.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.errors import InputError
from delta_hpc.geometry.cells import Cells

TENTHS = scientific(10)
REGIONS_PER_TENTH = scientific(4)
REGIONS_PER_FOLD = TENTHS * REGIONS_PER_TENTH
NO_FOLD = -1


def bisect(centres: np.ndarray, weight: np.ndarray, count: int) -> np.ndarray:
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
    labels[before] = bisect(centres[before], weight[before], first)
    labels[after] = first + bisect(centres[after], weight[after], count - first)
    return labels


class Split(NamedTuple):
    """The cells that the model of one fold trains on, validates on, and never sees."""

    training: np.ndarray
    validation: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class FoldMap:
    grid: Cells
    cells: np.ndarray  # those that hold galaxies, sorted
    regions: np.ndarray  # of each of those cells
    folds: int

    @classmethod
    def of(cls, catalog: Columns, folds: int) -> "FoldMap":
        grid = catalog.attributes.cells
        cells, cell_of_entry = np.unique(catalog.census.cell, return_inverse=True)
        weight = np.bincount(cell_of_entry, catalog.census.weight)
        centres = grid.centres(cells)
        regions = np.zeros(len(cells), np.int64)
        for count in folds, TENTHS, REGIONS_PER_TENTH:
            for members in [regions == region for region in np.unique(regions)]:
                labels = bisect(centres[members], weight[members], count)
                regions[members] = count * regions[members] + labels
        return cls(grid, cells, regions, folds)

    def region(self, cells: np.ndarray) -> np.ndarray:
        """Of cells of this map's grid; `NO_FOLD` for one that held no galaxy."""
        at = np.minimum(self.cells.searchsorted(cells), len(self.cells) - 1)
        return np.where(self.cells[at] == cells, self.regions[at], NO_FOLD)

    def fold(self, cells: np.ndarray) -> np.ndarray:
        return self.region(cells) // REGIONS_PER_FOLD

    def fold_at(self, coordinates: np.ndarray, *, sky: bool) -> np.ndarray:
        """Of [n, >= 2] places of any catalog: RA and Dec in degrees, or x and y in Mpc/h."""
        if sky != self.grid.sky:
            return np.full(len(coordinates), NO_FOLD)
        return self.fold(self.grid.of(coordinates))

    def split(self, fold: int) -> Split:
        fold_of_cell, region_in_fold = np.divmod(self.regions, REGIONS_PER_FOLD)
        held_out = fold_of_cell == fold
        first_tenth = region_in_fold < REGIONS_PER_TENTH
        return Split(
            training=self.cells[~held_out & ~first_tenth],
            validation=self.cells[~held_out & first_tenth],
            held_out=self.cells[held_out],
        )


def check_trainable(catalog: Columns, folds: int) -> None:
    """Refuse a catalog in which some fold would have no shape."""
    census = catalog.census
    # `bisect` gives each fold a cell with shapes, as long as there are enough of them.
    lines_of_sight = len(np.unique(census.cell[census.shapes > 0]))
    if lines_of_sight < folds:
        raise InputError(
            f"train.folds is {folds}, but the galaxies with shapes lie along only "
            f"{lines_of_sight} distinct line(s) of sight. Each fold needs shapes of its own."
        )
