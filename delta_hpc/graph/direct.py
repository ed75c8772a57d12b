"""A graph that is searched as it is read, for patches and for sheared positions."""

import numpy as np

from delta_hpc.catalog.columns import Columns
from delta_hpc.geometry.space import NO_SHEAR, Shear
from delta_hpc.graph.halos import edge_geometry
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.wide import wide_quadrupoles

MAX_SHEAR = 0.05


class DirectGraph(Columns):
    """Neighbours and quadrupoles as they would be under a constant `shear`, which may be changed.

    A shear of 0.05 reorders neighbours within 35% of the volume, so 2k + 8 candidates nearly
    always hold the new k nearest. They are found once, for all shears.
    """

    def __init__(self, catalog: Columns, around: Neighbourhood, shear: Shear = NO_SHEAR) -> None:
        super().__init__(dict.fromkeys(["neighbours"] + ["wide"] * around.wide), catalog.attrs)
        self.catalog, self.around, self.shear = catalog, around, shear
        self._known = np.empty(0, np.int64)
        self._candidates = np.empty((0, 2 * around.k + 8), np.int32)

    def _candidates_of(self, rows: np.ndarray) -> np.ndarray:
        new, limit = np.setdiff1d(rows, self._known), self.around.max_distance
        reach = limit and limit / (1 - MAX_SHEAR)
        found, _ = find_neighbours(self.catalog, new, self._candidates.shape[1], reach)
        at = self._known.searchsorted(new)
        self._known = np.insert(self._known, at, new)
        self._candidates = np.insert(self._candidates, at, found, axis=0)
        return self._candidates[self._known.searchsorted(rows)]

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        catalog, limit = self.catalog, self.around.max_distance
        if name == "wide":
            return wide_quadrupoles(catalog, rows, limit, self.shear)
        candidates = self._candidates_of(rows)
        others, places = np.unique(np.maximum(candidates, 0), return_inverse=True)
        position = catalog.take("position", np.concatenate([rows, others]))
        axes = catalog.space.axes(position[: len(rows)], self.shear)
        table = (len(rows) + places).astype(np.int32)
        squares = edge_geometry(position, table, axes, float(catalog.space.period), 0)[0][:, :, 0]
        candidates = np.where(squares <= (limit or np.inf) ** 2, candidates, -1)
        order = np.where(candidates < 0, np.inf, squares).argsort(axis=1, kind="stable")
        return np.take_along_axis(candidates, order[:, : self.around.k], axis=1)
