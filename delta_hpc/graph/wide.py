"""Wide quadrupoles: the tidal field beyond the k nearest neighbours.

For each galaxy and shell s: the count sum_j t_s(r), and the quadrupole
sum_j t_s(r) (dx + i dy)² / r², on the galaxy's own sky axes. t_s is a tent, linear in r², that
rises from one knot to the next and falls to the one after. With sharp edges instead, rounding
could move a pair between shells, and the prediction would jump.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns, bounding_box, in_memory
from delta_hpc.data.schema import WIDE_TERMS, Column
from delta_hpc.errors import DeltaError
from delta_hpc.geometry.space import NO_SHEAR, Shear, Space
from delta_hpc.graph.nearby import gather
from delta_hpc.ops import numba_shells

KNOTS = np.array(scientific([0, 1, 2, 4, 7, 12, 20, 30, 40]), float)  # Mpc/h
SHELLS = len(KNOTS) - 2
CELLS_TO_REACH = 2
COLUMNS = (2 * CELLS_TO_REACH + 1) ** 2
# A cell with more galaxies is summed in this many clumps, so a pile-up costs linear time.
MOST_PER_CELL = scientific(8192)

# (*CellPairs, squared knots) -> [n, 3, shells]
ShellKernel = Callable[..., np.ndarray]


@njit(cache=True, nogil=True)
def _spans(cells: np.ndarray, tracer_cells: np.ndarray, row: int, plane: int) -> np.ndarray:
    """For each target cell, the run of sorted tracers in each column of cells around it."""
    spans = np.empty((len(cells), COLUMNS, 2), np.int64)
    side = 2 * CELLS_TO_REACH + 1
    for column in range(COLUMNS):
        shift = (column // side - CELLS_TO_REACH) * plane + (column % side - CELLS_TO_REACH) * row
        for end, along in enumerate((-CELLS_TO_REACH, CELLS_TO_REACH + 1)):
            at = 0
            for c, cell in enumerate(cells):
                while at < len(tracer_cells) and tracer_cells[at] < cell + shift + along:
                    at += 1
                spans[c, column, end] = at
    return spans


def _starts(sorted_cells: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(sorted_cells, prepend=-1, append=-1))


def _clumped(points: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points with a weight: one each, but in crowded cells the centres of runs of them."""
    starts = _starts(cells)
    counts = np.diff(starts)
    if counts.max() <= MOST_PER_CELL:
        return np.column_stack([points, np.ones(len(points))]), cells
    place = np.arange(len(cells)) - np.repeat(starts[:-1], counts)
    first = np.flatnonzero(place % np.repeat(-(-counts // MOST_PER_CELL), counts) == 0)
    weight = np.diff(first, append=len(cells))
    return np.column_stack([np.add.reduceat(points, first) / weight[:, None], weight]), cells[first]


class CellPairs(NamedTuple):
    """Targets and tracers sorted by cell, with the tracers that are near each cell of targets."""

    targets: np.ndarray  # [n, 3]
    axes: np.ndarray  # [n or 1, 3, 3]
    target_starts: np.ndarray  # [cells + 1]
    tracers: np.ndarray  # [m, 4]: a position and a weight
    spans: np.ndarray  # [cells, COLUMNS, 2]: runs of tracers


def cell_pairs(
    position: np.ndarray, tracers: Columns, reach: float, shear: Shear = NO_SHEAR
) -> Iterator[tuple[np.ndarray, CellPairs]]:
    """The order of targets at [n, 3] `position`, and batches of pairs within `reach` Mpc/h."""
    cell_size = reach / CELLS_TO_REACH
    low, high = bounding_box(position) + reach * np.array([[-1], [1]])
    corner = np.floor(low / cell_size).astype(np.int64) - 1
    _, ny, nz = np.floor(high / cell_size).astype(np.int64) + 2 - corner

    def by_cell(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, z = (np.floor(p / cell_size).astype(np.int64) - c for p, c in zip(points.T, corner))
        # The row number in the low bits makes the fast, unstable sort reproducible.
        keys = np.sort(((x * ny + y) * nz + z) * len(points) + np.arange(len(points)))
        cells, order = np.divmod(keys, len(points))
        return order, cells

    order, cells = by_cell(position)
    targets, starts = position.take(order, axis=0), _starts(cells)
    axes = np.ascontiguousarray(tracers.space.axes(targets, shear), np.float32)
    for nearby in gather(tracers, low, high):
        tracer_order, tracer_cells = by_cell(nearby.image)
        points, tracer_cells = _clumped(nearby.image.take(tracer_order, axis=0), tracer_cells)
        spans = _spans(cells[starts[:-1]], tracer_cells, nz, ny * nz)
        yield order, CellPairs(targets, axes, starts, points, spans)


def wide_quadrupoles(
    targets: Columns,
    rows: np.ndarray,
    max_distance: float | None,
    shear: Shear = NO_SHEAR,
    kernel: ShellKernel = numba_shells.shell_sums,
    tracers: Columns | None = None,
) -> np.ndarray:
    """[n, 3, SHELLS]: counts, and both parts of the quadrupoles, of `tracers` or of the others.

    A shell that reaches past `max_distance` Mpc/h, or half a periodic box, stays 0.
    """
    out = np.zeros((len(rows), WIDE_TERMS, SHELLS), np.float32)
    limit = min(max_distance or np.inf, targets.space.period / 2 or np.inf)
    knots = KNOTS[: KNOTS.searchsorted(limit, "right")]
    shells = len(knots) - 2
    if shells > 0 and len(rows):
        position = targets.take(Column.POSITION, rows)
        reach = knots[-1] / (1 - np.hypot(*shear))
        for order, pairs in cell_pairs(position, tracers or targets, reach, shear):
            out[order, :, :shells] += kernel(*pairs, (knots**2).astype(np.float32))
    return out


def shell_kernel(device: str) -> ShellKernel:
    """The device's kernel. A GPU's must first agree with the CPU's on a small patch of sky."""
    if device == "cpu":
        return numba_shells.shell_sums
    from delta_hpc.ops import triton_shells

    kernel = partial(triton_shells.shell_sums, device)
    position = 2000 + 60 * np.random.default_rng(0).random((200, 3)) ** 2
    catalog, rows = in_memory(Space(sky=True), position=position), np.arange(len(position))
    found = wide_quadrupoles(catalog, rows, None, kernel=kernel)
    if not np.allclose(found, wide_quadrupoles(catalog, rows, None), rtol=1e-3, atol=1e-3):
        raise DeltaError(
            f"The wide quadrupoles on {device} differ from the CPU's, so that kernel is not used. "
            "Run the graph stage with compute.device=cpu, and report `delta-hpc doctor`'s output."
        )
    return kernel
