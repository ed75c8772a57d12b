"""What stands in for the randoms of a catalog that has none: its galaxies, at other distances.

Copy m of a galaxy keeps its direction and weight, and lies at Q(frac(7.3 distance + m / 3)), with Q
the quantile function of the catalog's weighted distances. That is a shuffle which depends on no
order, ID or direction, so the copies turn exactly with the sky.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from delta_hpc.cluster.tasks import Pool
from delta_hpc.constants import scientific
from delta_hpc.geometry.distances import comoving_distance
from delta_hpc.geometry.space import unit_vectors
from delta_hpc.ingest import runs
from delta_hpc.ingest.batches import DEC, RA, REDSHIFT
from delta_hpc.ingest.galaxies import Galaxies
from delta_hpc.ingest.random_stores import Points, RunWriter
from delta_hpc.ingest.tracer_weights import weights_of

STAND_IN_COPIES = scientific(2)
SPARE_STAND_IN_COPIES = scientific(1)
SHUFFLE_TURNS_PER_MPC_OVER_H = scientific(7.3)
DISTANCE_STEP_MPC_OVER_H = scientific(0.125)
# The histogram counts in whole parts of a weight, so that its sums are exact in any order.
PARTS_OF_A_WEIGHT = scientific(1_048_576)


@dataclass(frozen=True)
class _Copier:
    galaxies: Galaxies
    distances: np.ndarray
    writer: RunWriter

    def histogram(self, batch: int) -> list[float]:
        """The weight at each multiple of the step. A galaxy is shared between the nearest two."""
        table = self.galaxies.kept.load(batch)
        distance = comoving_distance(runs.column(table, REDSHIFT), self.distances)
        parts = weights_of(table) * self.galaxies.weight_scale * PARTS_OF_A_WEIGHT
        beyond, below = np.modf(distance / DISTANCE_STEP_MPC_OVER_H)
        nodes = np.concatenate([below, below + 1]).astype(np.int64)
        shares = np.rint(np.concatenate([parts * (1 - beyond), parts * beyond]))
        return np.bincount(nodes, shares).tolist()

    def copy_batch(self, histogram: np.ndarray, batch: int) -> list[dict[str, Any]]:
        table = self.galaxies.kept.load(batch)
        direction = unit_vectors(runs.column(table, RA), runs.column(table, DEC))
        distance = comoving_distance(runs.column(table, REDSHIFT), self.distances)
        copies = STAND_IN_COPIES + SPARE_STAND_IN_COPIES
        turns = SHUFFLE_TURNS_PER_MPC_OVER_H * distance + np.arange(copies)[:, None] / copies
        position = direction * _quantile(histogram, turns % 1)[:, :, None]
        return self.writer.write(
            batch,
            [
                Points(part.reshape(-1, 3), np.tile(weights_of(table), len(part)))
                for part in np.split(position, [STAND_IN_COPIES])
            ],
        )


def _quantile(histogram: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The distance below which `share` of the weight lies. A node's weight fills its own step."""
    edges = np.maximum(np.arange(len(histogram) + 1) - 0.5, 0) * DISTANCE_STEP_MPC_OVER_H
    return np.interp(share, np.append(0, histogram.cumsum()) / histogram.sum(), edges)


def write_runs(
    pool: Pool, galaxies: Galaxies, distances: np.ndarray, writer: RunWriter
) -> list[dict[str, Any]]:
    copier = _Copier(galaxies, distances, writer)
    batches = range(len(galaxies.kept))
    parts = pool.map(f"counting distances of {galaxies.key}", copier.histogram, batches)
    histogram = np.zeros(max(map(len, parts)))
    for part in parts:
        histogram[: len(part)] += part
    if not histogram.any():
        return []
    written = pool.map(f"shuffling {galaxies.key}", partial(copier.copy_batch, histogram), batches)
    return [run for task in written for run in task]
