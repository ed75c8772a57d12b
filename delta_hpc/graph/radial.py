"""The direction toward the tracers at 5 to 20 Mpc/h, with which alignments are compared."""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import WIDE_QUADRUPOLE
from delta_hpc.graph.selection import less_selection, mean_direction
from delta_hpc.graph.shells import cylinder
from delta_hpc.graph.wide import shell_sums

# Mpc/h: across the line of sight, and then along it.
RADIAL_RANGE = scientific([5.0, 20.0])
RADIAL_DEPTH = scientific(40.0)


def _sums(position: np.ndarray, points: Columns) -> np.ndarray:
    depth = min(RADIAL_DEPTH, points.space.period / 2 or np.inf)
    inner, outer = RADIAL_RANGE
    return shell_sums(position, points, cylinder(inner, outer, depth), weighted=True)


def selection_direction(position: np.ndarray, randoms: Columns | None) -> np.ndarray:
    """[n, 2]: the mean spin-2 direction from [n, 3] places to the randoms; 0 without any."""
    if randoms is None:
        return np.zeros((len(position), 2), np.float32)
    return mean_direction(_sums(position, randoms))[:, :, 0]


def toward_tracers(position: np.ndarray, tracers: Columns, selection: np.ndarray) -> np.ndarray:
    """[n, 2]: the sum of the spin-2 directions to the tracers, each less `selection_direction`."""
    return less_selection(_sums(position, tracers), selection[:, :, None])[:, WIDE_QUADRUPOLE, 0]
