"""Exact nearest neighbours, block by block.

Neighbours are ordered by their float64 squared distance, then by row. Both depend on the store
alone, so neither the block size nor the candidate search can change the table.
"""

import numpy as np
from numba import njit

from delta_hpc.catalog.columns import Columns, chunk_bounds
from delta_hpc.graph.candidates import Finder, TreeFinder
from delta_hpc.graph.margins import Sources, gather

_MOST_PAIRS = 2**21  # candidates held at once


@njit(cache=True, nogil=True, inline="always")
def nearest_image(offset: float, period: float) -> float:
    if period > 0 and abs(offset) > period / 2:
        return offset - np.copysign(period, offset)
    return offset


@njit(cache=True, nogil=True)
def _rank(
    which: np.ndarray,
    rows: np.ndarray,
    position: np.ndarray,
    candidates: np.ndarray,
    source_rows: np.ndarray,
    source_position: np.ndarray,
    period: float,
    table: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Insert candidates into the sorted lists of the queries `which`, each row once."""
    k = table.shape[1]
    for n, i in enumerate(which):
        filled = k
        while filled and table[i, filled - 1] < 0:
            filled -= 1
        for c in candidates[n]:
            if c < 0 or c >= len(source_rows) or source_rows[c] == rows[i]:
                continue
            row, square = source_rows[c], 0.0
            for axis in range(3):
                square += nearest_image(source_position[c, axis] - position[i, axis], period) ** 2
            if square > squares[i, k - 1]:
                continue
            at = filled
            while at and (square, row) < (squares[i, at - 1], np.int64(table[i, at - 1])):
                at -= 1
            if at == k or (at and table[i, at - 1] == row):
                continue
            filled = min(filled + 1, k)
            for slot in range(filled - 1, at, -1):
                table[i, slot], squares[i, slot] = table[i, slot - 1], squares[i, slot - 1]
            table[i, at], squares[i, at] = row, square


class _Block:
    def __init__(self, catalog: Columns, rows: np.ndarray, k: int, max_distance: float) -> None:
        self.catalog, self.rows, self.k, self.max_distance = catalog, rows, k, max_distance
        self.position = catalog.take("position", rows)
        self.table = np.full((len(rows), k), -1, np.int32)
        # An empty slot holds the limit, so the last slot always bounds what can still get in.
        self.squares = np.full((len(rows), k), float(max_distance) ** 2)

    def absorb(
        self, which: np.ndarray, sources: Sources, centre: np.ndarray, finder: Finder
    ) -> None:
        """Fetch more candidates until none that is left out could displace a neighbour."""
        query = finder.index(sources.image - centre, self.max_distance)
        m, period = self.k + 1 + finder.spare, float(self.catalog.space.period)
        while len(which):
            unproved = []
            for some in np.array_split(which, -(-len(which) * m // _MOST_PAIRS)):
                found, floor = query(self.position.take(some, axis=0) - centre, m)
                _rank(
                    some,
                    self.rows,
                    self.position,
                    found,
                    *sources[:2],
                    period,
                    self.table,
                    self.squares,
                )
                unproved.append(some[floor <= self.squares[some, -1]])
            if m >= len(sources.rows):
                return
            which, m = np.concatenate(unproved), min(4 * m, len(sources.rows))

    def search(self, finder: Finder) -> None:
        """Widen the margin until each galaxy's farthest neighbour is nearer than its edge."""
        bounds, period = self.catalog.index("bounds"), self.catalog.space.period
        everything = period / 2 or float((bounds[:, 1].max(0) - bounds[:, 0].min(0)).max())
        widest = min(self.max_distance, everything)
        which = np.arange(len(self.rows))
        extent = np.ptp(chunk_bounds(self.position), axis=0).max()
        margin = max(1.2 * extent * (self.k / max(len(self.rows), 8 * self.k)) ** (1 / 3), 1e-3)
        while len(which):
            margin = widest if margin > 0.7 * widest else margin
            position = self.position.take(which, axis=0)
            low, high = chunk_bounds(position) + (margin + 1e-6) * np.array([[-1], [1]])
            for sources in gather(self.catalog, low, high, pile=self.k + 1):
                self.absorb(which, sources, (low + high) / 2, finder)
            if margin == widest:
                return
            beyond = self.squares[which, -1] > margin**2
            which, position = which[beyond], position[beyond]
            room = np.minimum(position - low, high - position).min(axis=1, initial=np.inf)
            which = which[self.squares[which, -1] > (room - 1e-6) ** 2]
            needed = np.sqrt(self.squares[which, -1].max(initial=0))
            margin = min(4 * margin, needed + 1e-6)


def find_neighbours(
    catalog: Columns,
    rows: np.ndarray,
    k: int,
    max_distance: float | None,
    finder: Finder | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The [n, k] table of `rows`, nearest first and -1 where there is none, and a density.

    The density, in (h/Mpc)³, is that of the sphere that was needed to find the neighbours.
    """
    finder = finder or TreeFinder()
    table, density = np.empty((len(rows), k), np.int32), np.empty(len(rows), np.float32)
    for start in range(0, len(rows), finder.block_rows):
        span = slice(start, start + finder.block_rows)
        block = _Block(catalog, rows[span], k, max_distance or np.inf)
        block.search(finder)
        volume = 4 / 3 * np.pi * np.clip(block.squares[:, -1], 1e-4, 1e10) ** 1.5
        table[span], density[span] = block.table, ((block.table >= 0).sum(axis=1) + 1) / volume
    return table, density
