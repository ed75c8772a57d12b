"""The galaxy-shape correlation: the mean radial ellipticity against transverse separation."""

import numpy as np
from numba import njit

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.graph.wide import cell_pairs

EDGES = 10 ** np.array(scientific([-0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.25]))  # Mpc/h
DEPTH = scientific(20.0)  # Mpc/h: pairs are within this along the line of sight


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _annuli(
    targets: np.ndarray,
    axes: np.ndarray,
    starts: np.ndarray,
    tracers: np.ndarray,
    spans: np.ndarray,
    squared_edges: np.ndarray,
) -> np.ndarray:
    out = np.zeros((len(targets), len(squared_edges) - 1, 3))
    inner, outer = squared_edges[0], squared_edges[-1]
    for cell in range(len(spans)):
        n = (spans[cell, :, 1] - spans[cell, :, 0]).sum()
        near, filled = np.empty((4, n), np.float32), 0
        for start, stop in spans[cell]:
            for j in range(start, stop):
                for axis in range(3):
                    near[axis, filled] = tracers[j, axis] - targets[starts[cell], axis]
                near[3, filled] = tracers[j, 3]
                filled += 1
        dx, dy, inside = np.empty(n, np.float32), np.empty(n, np.float32), np.empty(n, np.bool_)
        chosen = np.empty(n + 1, np.int64)
        for i in range(starts[cell], starts[cell + 1]):
            a = axes[min(i, len(axes) - 1)].copy()
            x0, y0, z0 = (targets[i] - targets[starts[cell]]).astype(np.float32)
            for j in range(n):  # no branches, so that it is vectorised
                x, y, z = near[0, j] - x0, near[1, j] - y0, near[2, j] - z0
                dx[j] = a[0, 0] * x + a[0, 1] * y + a[0, 2] * z
                dy[j] = a[1, 0] * x + a[1, 1] * y + a[1, 2] * z
                square, along = dx[j] ** 2 + dy[j] ** 2, a[2, 0] * x + a[2, 1] * y + a[2, 2] * z
                inside[j] = (square >= inner) & (square < outer) & (abs(along) < DEPTH)
            count = 0
            for j in range(n):
                chosen[count] = j
                count += inside[j]
            for j in chosen[:count]:
                square, ring = dx[j] ** 2 + dy[j] ** 2, 0
                for edge in squared_edges[1:-1]:
                    ring += square >= edge
                out[i, ring, 0] += near[3, j]
                out[i, ring, 1] += near[3, j] * (dx[j] ** 2 - dy[j] ** 2) / square
                out[i, ring, 2] += near[3, j] * 2 * dx[j] * dy[j] / square
    return out


def annulus_sums(position: np.ndarray, tracers: Columns) -> np.ndarray:
    """[n, rings, 3]: the tracers in each ring around [n, 3] places, and their spin-2 directions."""
    out = np.zeros((len(position), len(EDGES) - 1, 3))
    if len(position):
        for order, pairs in cell_pairs(position, tracers, float(np.hypot(EDGES[-1], DEPTH))):
            out[order] += _annuli(*pairs, (EDGES**2).astype(np.float32))
    return out
