"""How the galaxies and their randoms are spread along the line of sight."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.measure.samples import Samples, tracer_weights

DEPTH_STEP = scientific(4.0)  # Mpc/h


def distances(points: Columns, rows: np.ndarray) -> np.ndarray:
    """From the observer. A box has no depth, so there all are 0."""
    if not points.space.sky:
        return np.zeros(len(rows))
    return np.linalg.norm(points.take(Column.POSITION, rows), axis=1)


def _histogram(points: Columns, steps: int = 1, only: Column | None = None) -> np.ndarray:
    """The weight in at least `steps` steps of distance."""
    total = np.zeros(steps)
    for rows in map(points.rows_of_chunk, range(points.chunks)):
        weight = tracer_weights(points, rows) * (points.take(only, rows) if only else 1)
        part = np.bincount((distances(points, rows) / DEPTH_STEP).astype(int), weight, len(total))
        total = np.pad(total, (0, len(part) - len(total))) + part
    return total


def _weight(points: Columns | None) -> float:
    if points is None:
        return 0.0
    chunks = map(points.rows_of_chunk, range(points.chunks))
    return float(sum(tracer_weights(points, rows).sum() for rows in chunks))


@dataclass(frozen=True)
class Depths:
    """It holds only what JSON does, so that one rank can find it for all."""

    galaxies: list[float]  # their weight in each step of distance
    # In each step: the share of a neighbour's weight that its stand-in puts into 1 Mpc/h there.
    stand_in_per_mpc: list[float]
    weight_of_randoms: float
    weight_of_probes: float

    @classmethod
    def of(cls, samples: Samples) -> Self:
        galaxies, randoms = _histogram(samples.catalog), samples.randoms
        stand_in = np.zeros(len(galaxies))
        if randoms is not None and randoms.attributes.stand_in_share:
            of_all = _histogram(randoms, len(galaxies))
            own = _histogram(randoms, len(of_all), only=Column.STAND_IN)
            # Only neighbours from a catalog without randoms have a stand-in.
            stand_in = own / np.maximum(of_all, 1e-300) * own / own.sum() / DEPTH_STEP
        return cls(galaxies.tolist(), stand_in.tolist(), _weight(randoms), _weight(samples.probes))

    @property
    def weight_of_galaxies(self) -> float:
        return sum(self.galaxies)

    @property
    def edges(self) -> np.ndarray:
        return DEPTH_STEP * np.arange(len(self.galaxies) + 1)

    @property
    def thickness(self) -> float:
        """In Mpc/h: that of an even slab whose galaxies are as often at the same distance."""
        return DEPTH_STEP * self.weight_of_galaxies**2 / float(np.square(self.galaxies).sum())

    def step(self, distance: np.ndarray) -> np.ndarray:
        return np.minimum(distance / DEPTH_STEP, len(self.galaxies) - 1).astype(int)

    def quantile(self, share: np.ndarray | float) -> np.ndarray:
        """The distance within which this share of the galaxies' weight lies, to a whole step."""
        within = np.cumsum(self.galaxies) / self.weight_of_galaxies
        return DEPTH_STEP * (within.searchsorted(share) + 1)
