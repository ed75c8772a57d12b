"""Taking the survey's selection out of what a model sees.

Near an edge, a hole or a stripe of low completeness, more neighbours lie on one side, which looks
like a tide. The randoms show by how much: their mean direction u is what any neighbour at that
distance has on average. Every neighbour's direction has u subtracted, in the shells and among the
k nearest alike. The result has a mean of 0 however many neighbours there are, so no function of
the counts can bring the selection back.
"""

import numpy as np
from numba import njit

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import WIDE_COUNT, WIDE_QUADRUPOLE, WIDE_TERMS
from delta_hpc.geometry.space import Space
from delta_hpc.graph import shells
from delta_hpc.graph.close_shells import CLOSE_KNOTS, shell_count
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.shells import KNOTS, MEAN_SQUARES, SHELLS
from delta_hpc.graph.wide import ShellKernel, shell_sums
from delta_hpc.ops import numba_shells
from delta_hpc.ops.shell_table import Shells

# Velocities smear neighbours along the line of sight by about this, in Mpc/h. A ring of radius r
# ends at RING_DEPTH sqrt(SMEAR² + r²), or at the last knot.
SMEAR = scientific(8.0)
RING_DEPTH = scientific(1.3)
# The selection changes slowly with distance, so the randoms' rings are all as deep as the deepest,
# and flatter. They then hold several times as many randoms, and add less noise.
RANDOM_RING_PEAK = scientific(2.5)
# A shell's mean direction is pulled toward 0 as if it had so many more randoms without one.
DAMPING_RANDOMS = scientific(2.0)
# Over a sphere, the mean of sin⁴ of the angle to the line of sight.
_MEAN_SINE_4 = 8 / 15


def _limit(neighbourhood: Neighbourhood, space: Space) -> float:
    """No shell reaches past `max_distance`, or half a periodic box."""
    return min(neighbourhood.max_distance or np.inf, space.period / 2 or np.inf)


def _all_shells(
    position: np.ndarray,
    tracers: Columns,
    some: Shells,
    count: int,
    weighted: bool,
    kernel: ShellKernel,
) -> np.ndarray:
    """[n, 3, count], with 0 in the shells past `some`."""
    out = np.zeros((len(position), WIDE_TERMS, count), np.float32)
    out[:, :, : len(some.table)] = shell_sums(position, tracers, some, weighted, kernel)
    return out


def mean_direction(sums: np.ndarray) -> np.ndarray:
    """[n, 2, shells], from the sums [n, 3, shells] over randoms."""
    return sums[:, WIDE_QUADRUPOLE] / (sums[:, None, WIDE_COUNT] + np.float32(DAMPING_RANDOMS))


def less_selection(sums: np.ndarray, selection: np.ndarray | None) -> np.ndarray:
    """The tracers' sums [n, 3, shells], with the `mean_direction` of the randoms taken out."""
    if selection is None:
        return sums
    corrected = sums.copy()
    corrected[:, WIDE_QUADRUPOLE] -= sums[:, None, WIDE_COUNT] * selection
    return corrected


def selection_around(
    position: np.ndarray,
    randoms: Columns,
    neighbourhood: Neighbourhood,
    kernel: ShellKernel = numba_shells.shell_sums,
) -> np.ndarray:
    """`Column.SELECTION` at [n, 3] places."""
    limit = _limit(neighbourhood, randoms.space)
    some = shells.spheres(limit)
    if neighbourhood.rings:
        some = shells.rings(limit, np.full(SHELLS, KNOTS[-1]), RANDOM_RING_PEAK)
    return mean_direction(_all_shells(position, randoms, some, SHELLS, True, kernel))


def wide_quadrupoles(
    position: np.ndarray,
    tracers: Columns,
    neighbourhood: Neighbourhood,
    selection: np.ndarray | None = None,
    kernel: ShellKernel = numba_shells.shell_sums,
) -> np.ndarray:
    """`Column.WIDE` at [n, 3] places, given their `selection_around` if there are randoms."""
    limit = _limit(neighbourhood, tracers.space)

    def between(knots: np.ndarray) -> Shells:
        if not neighbourhood.rings:
            return shells.spheres(limit, knots)
        depths = np.minimum(RING_DEPTH * np.hypot(SMEAR, knots[1:-1]), KNOTS[-1])
        return shells.rings(limit, depths, knots=knots)

    some = between(KNOTS)
    if neighbourhood.close and len(some.table):
        some = some._replace(table=np.concatenate([between(CLOSE_KNOTS).table, some.table]))
    if neighbourhood.close and selection is not None:
        # Too few randoms are that close. A smooth selection's direction grows as r².
        scales = shells.mean_squares(CLOSE_KNOTS) / MEAN_SQUARES[0]
        selection = np.dstack([selection[:, :, :1] * scales.astype(np.float32), selection])
    count = shell_count(neighbourhood.close)
    sums = _all_shells(position, tracers, some, count, neighbourhood.selection, kernel)
    return less_selection(sums, selection)


@njit(cache=True, nogil=True, error_model="numpy")
def _subtract(
    spin2: np.ndarray, squares: np.ndarray, selection: np.ndarray, nodes: np.ndarray, rings: bool
) -> None:
    for i, slot in np.ndindex(spin2.shape[:2]):
        if spin2[i, slot, 0] == 0 and spin2[i, slot, 1] == 0:
            continue
        whole, across = squares[i, slot, 0], squares[i, slot, 1]
        # A smooth selection's mean direction grows as the transverse separation squared.
        square, scale = (across, 1.0) if rings else (whole, across / whole / _MEAN_SINE_4)
        outer = 0
        while outer < len(nodes) - 1 and nodes[outer] < square:
            outer += 1
        start = nodes[outer - 1] if outer else 0.0
        share = min((square - start) / (nodes[outer] - start), 1.0)
        for component in range(2):
            inside = selection[i, component, outer - 1] if outer else 0.0
            mean = inside + share * (selection[i, component, outer] - inside)
            spin2[i, slot, component] -= scale * mean


def subtract_from_edges(
    spin2: np.ndarray, squares: np.ndarray, selection: np.ndarray, rings: bool
) -> None:
    """Take the `selection` [n, 2, SHELLS] out of a tile's `spin2`, interpolated between shells."""
    _subtract(spin2, squares, selection, MEAN_SQUARES, rings)
