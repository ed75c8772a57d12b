"""Sums over the tracers around some targets: finding the pairs, a cell at a time.

The graph sums them in soft shells, and the correlation functions in the sharp cells of a grid.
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
from delta_hpc.geometry.space import Space
from delta_hpc.graph.nearby import gather
from delta_hpc.graph.shells import KNOTS, SHELLS, rings, spheres
from delta_hpc.ops import numba_shells
from delta_hpc.ops.pair_grid import PairGrid, plain_grid_sums
from delta_hpc.ops.shell_table import Shells, plain_shell_sums

CELLS_TO_REACH = 2
COLUMNS = (2 * CELLS_TO_REACH + 1) ** 2
# A cell with more galaxies is summed in this many clumps, so a pile-up costs linear time.
MOST_PER_CELL = scientific(8192)

# (*CellPairs, Shells) -> [n, 3, shells]
ShellKernel = Callable[..., np.ndarray]
# (*CellPairs, PairGrid) -> [n, 3, cells]
GridKernel = Callable[..., np.ndarray]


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
    """[m, 4] points with a weight as they are, but in crowded cells the centres of runs of them."""
    starts = _starts(cells)
    counts = np.diff(starts)
    if counts.max() <= MOST_PER_CELL:
        return points, cells
    place = np.arange(len(cells)) - np.repeat(starts[:-1], counts)
    first = np.flatnonzero(place % np.repeat(-(-counts // MOST_PER_CELL), counts) == 0)
    clumps = np.add.reduceat(points, first)
    clumps[:, :3] /= np.diff(first, append=len(cells))[:, None]
    return clumps, cells[first]


class CellPairs(NamedTuple):
    """Targets and tracers sorted by cell, with the tracers that are near each cell of targets."""

    targets: np.ndarray  # [n, 3]
    axes: np.ndarray  # [n or 1, 3, 3]
    target_starts: np.ndarray  # [cells + 1]
    tracers: np.ndarray  # [m, 4]: a position and a weight
    spans: np.ndarray  # [cells, COLUMNS, 2]: runs of tracers


def cell_pairs(
    position: np.ndarray,
    tracers: Columns,
    reach: float,
    weighted: bool = False,
    exact: bool = False,
) -> Iterator[tuple[np.ndarray, CellPairs]]:
    """The order of targets at [n, 3] `position`, and batches of pairs within `reach` Mpc/h.

    With `exact`, the tracers of a crowded cell are not joined into clumps.
    """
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
    axes = np.ascontiguousarray(tracers.space.axes(targets), np.float32)
    for nearby in gather(tracers, low, high):
        tracer_order, tracer_cells = by_cell(nearby.image)
        points = np.ones((len(tracer_order), 4))
        points[:, :3] = nearby.image.take(tracer_order, axis=0)
        if weighted and Column.TRACER_WEIGHT in tracers:
            points[:, 3] = tracers.take(Column.TRACER_WEIGHT, nearby.rows)[tracer_order]
        if not exact:
            points, tracer_cells = _clumped(points, tracer_cells)
        spans = _spans(cells[starts[:-1]], tracer_cells, nz, ny * nz)
        yield order, CellPairs(targets, axes, starts, points, spans)


def shell_sums(
    position: np.ndarray,
    tracers: Columns,
    shells: Shells,
    weighted: bool,
    kernel: ShellKernel = numba_shells.shell_sums,
) -> np.ndarray:
    """[n, 3, shells]: counts, and both parts of the quadrupoles, around [n, 3] places.

    `weighted` uses the tracers' weights, if they have any.
    """
    out = np.zeros((len(position), WIDE_TERMS, len(shells.table)), np.float32)
    if out.size:
        for order, pairs in cell_pairs(position, tracers, shells.reach, weighted):
            out[order] += kernel(*pairs, shells)
    return out


def grid_sums(
    position: np.ndarray,
    tracers: Columns,
    grid: PairGrid,
    kernel: GridKernel = numba_shells.grid_sums,
) -> np.ndarray:
    """[n, 3, cells]: `shell_sums` for the cells of a grid, weighted, and of every single pair."""
    out = np.zeros((len(position), WIDE_TERMS, grid.cells), np.float32)
    if out.size:
        for order, pairs in cell_pairs(position, tracers, grid.reach, weighted=True, exact=True):
            out[order] += kernel(*pairs, grid)
    return out


def _small_patch() -> tuple[Columns, np.ndarray, np.ndarray, np.ndarray]:
    """A catalog to try a kernel on, its positions and weights, and each galaxy's offsets."""
    rng = np.random.default_rng(0)
    position = 2000 + 60 * rng.random((200, 3)) ** 2
    weight = rng.random(len(position), np.float32)
    catalog = in_memory(Space(sky=True), position=position, tracer_weight=weight)
    axes = catalog.space.axes(position)
    offsets = np.array([(position - place) @ own.T for place, own in zip(position, axes)])
    return catalog, position, weight, offsets


def _check(found: np.ndarray, expected: list[np.ndarray], device: str, stage: str) -> None:
    if not np.allclose(found, expected, rtol=1e-3, atol=1e-3):
        raise DeltaError(
            f"The shell sums on {device} differ from the plain ones, so that kernel is not "
            f"used. Run the {stage} stage with compute.device=cpu, and report `delta-hpc doctor`."
        )


def shell_kernel(device: str) -> ShellKernel:
    """The device's kernel. A GPU's must first agree with the plain sums on a small patch of sky."""
    if device == "cpu":
        return numba_shells.shell_sums
    from delta_hpc.ops import triton_shells

    kernel = partial(triton_shells.shell_sums, device)
    catalog, position, weight, offsets = _small_patch()
    for shells in spheres(KNOTS[-1]), rings(KNOTS[-1], np.linspace(10, 40, SHELLS), peak=2):
        expected = [plain_shell_sums(own, weight, shells) for own in offsets]
        _check(shell_sums(position, catalog, shells, True, kernel), expected, device, "graph")
    return kernel


def grid_kernel(device: str) -> GridKernel:
    """`shell_kernel`, for the cells of a grid."""
    if device == "cpu":
        return numba_shells.grid_sums
    from delta_hpc.ops import triton_shells

    kernel = partial(triton_shells.grid_sums, device)
    catalog, position, weight, offsets = _small_patch()
    # No pair of the patch lies within rounding of one of these edges.
    grid = PairGrid(np.array([2.0, 7.0, 19.0]), pi_max=23.0, sky=True)
    distances = np.linalg.norm(position, axis=1)
    expected = [plain_grid_sums(own, weight, far, grid) for own, far in zip(offsets, distances)]
    _check(grid_sums(position, catalog, grid, kernel), expected, device, "measure")
    return kernel
