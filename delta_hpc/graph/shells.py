"""The shells that carry the tidal field beyond the k nearest neighbours.

Each is a tent, linear in r², that rises from one knot to the next and falls to the one after. With
sharp edges instead, rounding could move a pair between shells, and the prediction would jump.
"""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.ops.shell_table import Shells

KNOTS = np.array(scientific([0, 1, 2, 4, 7, 12, 20, 30, 40]), float)  # Mpc/h
SHELLS = len(KNOTS) - 2
_SHARP = 1e4  # the inverse of the share of a cylinder's side over which it fades


def mean_squares(knots: np.ndarray) -> np.ndarray:
    """Each shell's mean squared radius, in (Mpc/h)²."""
    return np.convolve(knots**2, np.ones(3) / 3, "valid")


MEAN_SQUARES = mean_squares(KNOTS)


def _table(*columns: np.ndarray | float) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=-1, dtype=np.float32).reshape(-1, 6)


def _tents(limit: float, knots: np.ndarray) -> list[np.ndarray]:
    """Inner, rise, outer and fall, of those that end within `limit` Mpc/h."""
    squares = knots[: knots.searchsorted(limit, "right")] ** 2
    inner, middle, outer = squares[:-2], squares[1:-1], squares[2:]
    return [inner, 1 / (middle - inner), outer, 1 / (outer - middle)]


def spheres(limit: float, knots: np.ndarray = KNOTS) -> Shells:
    return Shells(_table(*_tents(limit, knots), 1, 0), spheres=True)


def rings(limit: float, depths: np.ndarray, peak: float = 1, knots: np.ndarray = KNOTS) -> Shells:
    """Each ends `depths` [shells] Mpc/h along the line of sight. A higher `peak` flattens it."""
    tents = _tents(limit, knots)
    depths = np.minimum(depths, limit)[: len(tents[0])]
    return Shells(_table(*tents, peak, peak / depths**2), spheres=False)


def cylinder(inner: float, outer: float, depth: float) -> Shells:
    """One ring in which every tracer counts alike. The lengths are in Mpc/h."""
    steep = _SHARP / outer**2
    return Shells(
        _table(inner**2, steep, outer**2, steep, _SHARP, _SHARP / depth**2), spheres=False
    )
