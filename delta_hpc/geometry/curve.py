"""Positions along a 3D Hilbert curve: any run of it is a compact region."""

import numpy as np
from numba import njit

from delta_hpc.constants import scientific

CURVE_BITS = scientific(21)


def _state_machine() -> np.ndarray:
    """For each orientation of a cube and each octant: 8 * next orientation + the octant's rank.

    An orientation is the corner where the curve enters and the axis along which it leaves.
    """

    def turn(corner: int, by: int) -> int:
        return ((corner << by % 3) | (corner >> (3 - by % 3))) & 7

    entries, directions = (0, 0, 0, 3, 3, 6, 6, 5), (0, 1, 1, 2, 2, 1, 1, 0)
    table = np.empty(24 * 8, np.int64)
    for entry, axis, rank in np.ndindex(8, 3, 8):
        octant = turn(rank ^ (rank >> 1), axis + 1) ^ entry
        inner = 3 * (entry ^ turn(entries[rank], axis + 1)) + (axis + directions[rank] + 1) % 3
        table[8 * (3 * entry + axis) + octant] = 8 * inner + rank
    return table


_STATES = _state_machine()


@njit(cache=True, nogil=True)
def _keys(cells: np.ndarray) -> np.ndarray:
    keys = np.empty(len(cells), np.int64)
    for i in range(len(cells)):
        x, y, z = cells[i, 0], cells[i, 1], cells[i, 2]
        key = state = 0
        for bit in range(CURVE_BITS - 1, -1, -1):
            octant = (x >> bit & 1) | (y >> bit & 1) << 1 | (z >> bit & 1) << 2
            state = _STATES[np.uint64((state & ~7) + octant)]
            key = key << 3 | state & 7
        keys[i] = key
    return keys


def hilbert_keys(position: np.ndarray, corner: np.ndarray, side: float) -> np.ndarray:
    """Non-negative int64 keys of [n, 3] positions inside the cube from `corner`."""
    cells = ((position - corner) * (2**CURVE_BITS / side)).astype(np.int64, order="C")
    return _keys(np.clip(cells, 0, 2**CURVE_BITS - 1, out=cells))
