"""A graph that is searched as it is read, for small patches and for sheared positions."""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.geometry.space import NO_SHEAR, Shear
from delta_hpc.graph.margins import edge_geometry
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.wide import wide_quadrupoles

MAX_SHEAR = scientific(0.05)


class DirectGraph(Columns):
    """Neighbours and quadrupoles as they would be under a constant `shear`, which may be changed.

    A shear of 0.05 reorders neighbours within 35% of the volume, so 2k + 8 candidates nearly
    always hold the new k nearest. They are found once, for all shears.
    """

    def __init__(
        self,
        targets: Columns,
        neighbourhood: Neighbourhood,
        shear: Shear = NO_SHEAR,
        tracers: Columns | None = None,
    ) -> None:
        columns = [Column.NEIGHBOURS, Column.WIDE] if neighbourhood.wide else [Column.NEIGHBOURS]
        super().__init__(dict.fromkeys(columns), targets.attributes)
        self.targets = targets
        self.tracers = tracers or targets
        self.neighbourhood = neighbourhood
        self.shear = shear
        self._known = np.empty(0, np.int64)
        self._candidates = np.empty((0, 2 * neighbourhood.k + 8), np.int32)

    def _candidates_of(self, rows: np.ndarray) -> np.ndarray:
        new = np.setdiff1d(rows, self._known)
        limit = self.neighbourhood.max_distance
        reach = None if limit is None else limit / (1 - MAX_SHEAR)
        count = self._candidates.shape[1]
        found, _ = find_neighbours(self.targets, new, count, reach, tracers=self.tracers)
        at = self._known.searchsorted(new)
        self._known = np.insert(self._known, at, new)
        self._candidates = np.insert(self._candidates, at, found, axis=0)
        return self._candidates[self._known.searchsorted(rows)]

    def _sheared_squares(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """[n, candidates]: squared separations in (Mpc/h)²."""
        others, places = np.unique(np.maximum(candidates, 0), return_inverse=True)
        own = self.targets.take(Column.POSITION, rows)
        position = np.concatenate([own, self.tracers.take(Column.POSITION, others.astype(int))])
        table = (len(rows) + places).astype(np.int32)
        axes = self.space.axes(own, self.shear)
        squares, _ = edge_geometry(position, table, axes, float(self.space.period), 0)
        return squares[:, :, 0]

    def take(self, column: Column, rows: np.ndarray) -> np.ndarray:
        limit = self.neighbourhood.max_distance
        if column == Column.WIDE:
            return wide_quadrupoles(self.targets, rows, limit, self.shear, tracers=self.tracers)
        candidates = self._candidates_of(rows)
        squares = self._sheared_squares(rows, candidates)
        candidates = np.where(squares <= (limit or np.inf) ** 2, candidates, -1)
        order = np.where(candidates < 0, np.inf, squares).argsort(axis=1, kind="stable")
        return np.take_along_axis(candidates, order[:, : self.neighbourhood.k], axis=1)
