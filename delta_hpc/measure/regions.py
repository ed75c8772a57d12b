"""The jackknife's regions: compact pieces of the sky, or columns of a box."""

import numpy as np
from scipy.spatial import KDTree

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.folds import bisect

FEWEST_REGIONS = scientific(40)
MOST_REGIONS = scientific(200)
# Regions should be wider than the pairs that they hold, by this factor.
REGION_WIDTH = scientific(1.5)
# Regions are cut to equal shares of the shapes, but for this part, which goes to equal shares of
# the galaxies. Where only some of a footprint has shapes, the rest then has regions too.
SHARE_BY_GALAXIES = scientific(0.25)
_TRIAL_PAIRS = scientific(2000)


def suitable_count(catalog: Columns, distance: float, largest_r: float) -> int:
    """As many regions as fit the footprint at `distance`. Both lengths are in Mpc/h."""
    grid = catalog.attributes.cells
    cell_area = 4 * np.pi * distance**2 / 12 if grid.sky else grid.side**2
    area = len(np.unique(catalog.census.cell)) * cell_area / 4**grid.level
    return int(np.clip(area / (REGION_WIDTH * largest_r) ** 2, FEWEST_REGIONS, MOST_REGIONS))


class Regions:
    """A point belongs to the region of the nearest cell that holds a target."""

    def __init__(self, catalog: Columns, wanted: int) -> None:
        census = catalog.census
        cells, cell_of_entry = np.unique(census.cell, return_inverse=True)
        weight = SHARE_BY_GALAXIES * census.galaxies / census.galaxies.sum()
        if census.shapes.any():
            weight += (1 - SHARE_BY_GALAXIES) * census.shapes / census.shapes.sum()
        centres = catalog.attributes.cells.centres(cells)
        labels = bisect(centres, np.bincount(cell_of_entry, weight), wanted)
        used, self._region_of_cell = np.unique(labels, return_inverse=True)
        self.count = len(used)
        self._space, self._centres = catalog.space, KDTree(centres)
        # Cells at equal steps through the galaxies.
        within = np.bincount(cell_of_entry, census.galaxies).cumsum()
        self._typical = within.searchsorted(
            (np.arange(_TRIAL_PAIRS) + 0.5) / _TRIAL_PAIRS * within[-1]
        )

    def of(self, position: np.ndarray) -> np.ndarray:
        """[n], for [n, 3] positions."""
        if self._space.sky:
            across = position / np.linalg.norm(position, axis=1, keepdims=True)
        else:
            across = position * [1, 1, 0]
        return self._region_of_cell[self._centres.query(across)[1]]

    def share_within_one(self, r_p: np.ndarray, distance: float) -> np.ndarray:
        """Of the pairs at each `r_p`, those that lie in a single region. Lengths are in Mpc/h."""
        first = self._centres.data[self._typical] * (max(distance, 1) if self._space.sky else 1)
        axes = self._space.axes(first)
        angle = np.pi * (3 - 5**0.5) * np.arange(len(first))[:, None]  # evenly spread
        second = first + r_p[:, None, None] * (
            np.cos(angle) * axes[:, 0] + np.sin(angle) * axes[:, 1]
        )
        if self._space.period:
            second %= self._space.period
        own = self._region_of_cell[self._typical]
        return np.array([np.mean(self.of(each) == own) for each in second])
