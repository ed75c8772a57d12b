"""Randoms for a box that has none. They are drawn when they are read, and never stored."""

import math
from functools import cache

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Attributes, Column, Index

LATTICE_SIDE = scientific(32)  # at the most, in points along each side of a chunk


def box_corners(catalog: Columns) -> np.ndarray:
    """[2, 3]: the low and the high corner of a periodic box, or else of the galaxies."""
    if period := catalog.space.period:
        return np.array([[0.0] * 3, [period] * 3])
    return np.array([catalog.bounds[:, 0].min(axis=0), catalog.bounds[:, 1].max(axis=0)])


class EvenRandoms(Columns):
    """At least `count` points that fill a catalog's box, each chunk a block of it.

    Each point lies anywhere in its own cell of a lattice. Pairs with other points are then right on
    average, as for independent draws, and less noisy.
    """

    def __init__(self, catalog: Columns, count: int, seed: int) -> None:
        low, high = box_corners(catalog)
        blocks = np.ones(3, int)
        while blocks.prod() * LATTICE_SIDE**3 < count:
            blocks[np.argmax((high - low) / blocks)] += 1
        self._side = math.ceil((count / blocks.prod()) ** (1 / 3))
        self._seed = seed
        size = (high - low) / blocks
        corners = low + size * np.indices(tuple(blocks)).reshape(3, -1).T
        super().__init__(
            {
                Column.POSITION: np.empty((0, 3)),
                Index.BOUNDS: np.stack([corners, corners + size], 1),
            },
            Attributes(len(corners) * self._side**3, self._side**3, catalog.space),
        )

    def chunk(self, column: Column, chunk: int) -> np.ndarray:
        low, high = self.bounds[chunk]
        lattice = _in_z_order(self._side)
        jitter = np.random.default_rng([self._seed, chunk]).random(lattice.shape)
        return low + (lattice + jitter) * ((high - low) / self._side)


@cache
def _in_z_order(side: int) -> np.ndarray:
    """[side³, 3] lattice points. The kernels are fastest if consecutive points lie together."""
    points = np.indices((side,) * 3).reshape(3, -1)
    bits = [(axis >> bit) & 1 for bit in range(side.bit_length()) for axis in points]
    return points.T[np.lexsort(bits)]
