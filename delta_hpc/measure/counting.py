"""The one pass over all pairs: from a run of first points to what it adds to the `Counts`.

Around each first point, a cell's *expected* weight is that of the randoms, scaled to the galaxies.
Its *excess* is the galaxies' weight less that. A pair belongs to its first point's region and bin.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from delta_hpc.constants import scientific
from delta_hpc.data.bins import Bins
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import WIDE_COUNT, WIDE_QUADRUPOLE, Column
from delta_hpc.graph.wide import GridKernel, grid_sums
from delta_hpc.measure.depths import Depths, distances
from delta_hpc.measure.regions import Regions
from delta_hpc.measure.samples import Samples, tracer_weights
from delta_hpc.ops.pair_grid import PairGrid

TASK_ROWS = scientific(16_384)
SLABS = scientific(24)  # of equal weight along the line of sight, before the bins' edges cut them


class Term(IntEnum):
    """What is summed in each cell, over first points and their weights."""

    EXPECTED = 0
    EXCESS = 1
    # Only for shapes: the excess times e along the pair, and times e at 45 degrees to it.
    OBSERVED_PLUS = 2
    OBSERVED_CROSS = 3
    PREDICTED_PLUS = 4
    PREDICTED_CROSS = 5


class Total(IntEnum):
    """What is summed once for each first point."""

    POINTS = 0
    WEIGHT = 1
    E_SQUARED = 2  # times the weight
    PAIRS = 3  # the weight times all that its cylinders expect
    # Both times those pairs.
    DISTANCE = 4
    STAND_IN = 5  # `Depths.stand_in_per_mpc`


class Counts(NamedTuple):
    shape_pairs: np.ndarray  # [bins, regions, Term, cells]
    shape_totals: np.ndarray  # [bins, regions, Total]
    shapes_in_slabs: np.ndarray  # [bins, slabs, 1] their weight
    shapes_in_steps: np.ndarray  # [bins, steps of `Depths`, 1]
    galaxy_pairs: np.ndarray  # [slabs, regions, EXPECTED and EXCESS, cells of the cylinders]
    galaxy_totals: np.ndarray  # [slabs, regions, Total]
    probe_pairs: np.ndarray  # as `galaxy_pairs`, with the probes' weight scaled to the galaxies'


class Addition(NamedTuple):
    """To some entries of one of the `Counts`."""

    places: np.ndarray  # [m], counting through its first two axes
    values: np.ndarray  # [m, ...]


Additions = dict[str, Addition]  # by the name of the field


class Task(NamedTuple):
    of_probes: bool  # or else of galaxies
    start: int
    stop: int


class _Groups:
    """Weighted sums over the first points that share a place."""

    def __init__(self, place: np.ndarray, weight: np.ndarray) -> None:
        self._points = np.flatnonzero(weight > 0)
        self._weight = weight
        self.places, self._group = np.unique(place[self._points], return_inverse=True)
        self.sizes = np.bincount(self._group, minlength=len(self.places))

    def sum(self, values: np.ndarray, factor: np.ndarray | float = 1.0) -> np.ndarray:
        """[places, k], of [n, k] values, each row times its weight and its `factor`."""
        weight = (self._weight * factor)[self._points]
        shape = len(self.places), len(values)
        return csr_array((weight, (self._group, self._points)), shape) @ values

    def added(self, values: np.ndarray) -> Addition:
        return Addition(self.places, self.sum(values))

    def stacked(self, terms: list[np.ndarray]) -> Addition:
        return Addition(self.places, np.stack(terms, axis=1))


def slab_edges(depths: Depths, of_bins: np.ndarray) -> np.ndarray:
    """The distances between slabs. Among them are those `of_bins`, so no slab straddles a bin."""
    return np.union1d(depths.quantile(np.arange(1, SLABS) / SLABS), of_bins)


@dataclass(frozen=True)
class Counter:
    samples: Samples
    depths: Depths
    grid: PairGrid
    regions: Regions
    slab_edges: np.ndarray
    kernel: GridKernel

    @property
    def _cylinders(self) -> PairGrid:
        return self.grid._replace(spheres=False)

    def tasks(self) -> list[Task]:
        """Galaxies and probes take turns, so that equal shares of the list take equally long."""
        tasks = []
        for of_probes, points in (False, self.samples.catalog), (True, self.samples.probes):
            rows = points.rows if points else 0
            for start in range(0, rows, TASK_ROWS):
                tasks.append((start / rows, Task(of_probes, start, min(start + TASK_ROWS, rows))))
        return [task for _, task in sorted(tasks)]

    def zeros(self) -> Counts:
        bins, regions = Bins(self.samples.catalog).count, self.regions.count
        slabs = len(self.slab_edges) + 1
        of_points = slabs, regions, Term.EXCESS + 1, self._cylinders.cells
        return Counts(
            shape_pairs=np.zeros((bins, regions, len(Term), self.grid.cells)),
            shape_totals=np.zeros((bins, regions, len(Total))),
            shapes_in_slabs=np.zeros((bins, slabs, 1)),
            shapes_in_steps=np.zeros((bins, len(self.depths.galaxies), 1)),
            galaxy_pairs=np.zeros(of_points),
            galaxy_totals=np.zeros((slabs, regions, len(Total))),
            probe_pairs=np.zeros(of_points),
        )

    def _around(self, position: np.ndarray, grid: PairGrid) -> tuple[np.ndarray, np.ndarray]:
        """The expected weight [n, cells], and the excess [n, 3, cells] with its quadrupole."""
        catalog, randoms = self.samples.catalog, self.samples.randoms
        excess = grid_sums(position, catalog, grid, self.kernel)
        if randoms is None:
            density = self.depths.weight_of_galaxies / catalog.space.period**3
            expected = np.broadcast_to(density * grid.volumes, excess[:, WIDE_COUNT].shape)
            excess[:, WIDE_COUNT] -= expected
            return expected, excess
        of_randoms = grid_sums(position, randoms, grid, self.kernel)
        of_randoms *= self.depths.weight_of_galaxies / self.depths.weight_of_randoms
        excess -= of_randoms
        return of_randoms[:, WIDE_COUNT], excess

    def _slab(self, distance: np.ndarray) -> np.ndarray:
        return self.slab_edges.searchsorted(distance, "right")

    def _clustering(self, groups: _Groups, expected: np.ndarray, excess: np.ndarray) -> Addition:
        terms = expected, excess[:, WIDE_COUNT]
        return groups.stacked([groups.sum(term[:, : self._cylinders.cells]) for term in terms])

    def _totals(
        self, groups: _Groups, distance: np.ndarray, expected: np.ndarray, e: np.ndarray
    ) -> Addition:
        pairs = expected[:, : self._cylinders.cells].sum(axis=1, dtype=float)
        stand_in = np.take(self.depths.stand_in_per_mpc, self.depths.step(distance))
        terms = np.ones(len(pairs)), (e * e).sum(axis=1), pairs, pairs * distance, pairs * stand_in
        return Addition(groups.places, np.c_[groups.sizes, groups.sum(np.stack(terms, axis=1))])

    def _of_probes(self, probes: Columns, rows: np.ndarray) -> Additions:
        position = probes.take(Column.POSITION, rows)
        place = self._slab(distances(probes, rows)) * self.regions.count + self.regions.of(position)
        scale = self.depths.weight_of_galaxies / self.depths.weight_of_probes
        groups = _Groups(place, scale * tracer_weights(probes, rows))
        return {"probe_pairs": self._clustering(groups, *self._around(position, self._cylinders))}

    def _shapes(self, rows: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observed and the predicted e, each [n, 2], and 0 where there is none."""
        observed, predicted = np.zeros((2, len(rows), 2))
        if self.samples.has_shapes:
            observed[:] = self.samples.catalog.take(Column.E, rows)
        if self.samples.predicted and weight.any():
            predicted[weight > 0] = self.samples.predicted(rows[weight > 0])
        return observed, predicted

    def _of_galaxies(self, catalog: Columns, rows: np.ndarray) -> Additions:
        position, distance = catalog.take(Column.POSITION, rows), distances(catalog, rows)
        region, slab, bin = self.regions.of(position), self._slab(distance), Bins(catalog).of(rows)
        weight = self.samples.shape_weights(rows)
        observed, predicted = self._shapes(rows, weight)
        expected, excess = self._around(position, self.grid)

        shapes = _Groups(bin * self.regions.count + region, weight)
        terms = [shapes.sum(expected), shapes.sum(excess[:, WIDE_COUNT])]
        q1, q2 = (part.astype(float) for part in excess[:, WIDE_QUADRUPOLE].swapaxes(0, 1))
        for e1, e2 in observed.T, predicted.T:  # the two parts of e times the conjugate of q
            terms += [shapes.sum(q1, e1) + shapes.sum(q2, e2)]
            terms += [shapes.sum(q1, e2) - shapes.sum(q2, e1)]
        galaxies = _Groups(slab * self.regions.count + region, tracer_weights(catalog, rows))
        in_slabs = _Groups(bin * (len(self.slab_edges) + 1) + slab, weight)
        in_steps = _Groups(bin * len(self.depths.galaxies) + self.depths.step(distance), weight)
        ones = np.ones((len(rows), 1))
        return {
            "shape_pairs": shapes.stacked(terms),
            "shape_totals": self._totals(shapes, distance, expected, observed),
            "shapes_in_slabs": in_slabs.added(ones),
            "shapes_in_steps": in_steps.added(ones),
            "galaxy_pairs": self._clustering(galaxies, expected, excess),
            "galaxy_totals": self._totals(galaxies, distance, expected, observed),
        }

    def count(self, task: Task) -> Additions:
        rows = np.arange(task.start, task.stop)
        if task.of_probes and self.samples.probes:
            return self._of_probes(self.samples.probes, rows)
        return self._of_galaxies(self.samples.catalog, rows)


def add(counts: Counts, additions: Additions) -> None:
    for name, (places, values) in additions.items():
        total = getattr(counts, name)
        total.reshape(-1, *total.shape[2:])[places] += values
