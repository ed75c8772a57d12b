"""The tracers in a box, read from the chunks whose bounding boxes reach it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numba import njit

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column

BATCH_ROWS = 2**19


class Nearby(NamedTuple):
    rows: np.ndarray
    position: np.ndarray  # as stored
    image: np.ndarray  # moved by whole periods, into the region asked for


@njit(cache=True, nogil=True)
def _inside(position: np.ndarray, low: np.ndarray, high: np.ndarray, pile: int) -> np.ndarray:
    found = np.empty(len(position), np.int64)
    count = repeats = 0
    for i in range(len(position)):
        inside, repeated = True, i > 0
        for axis in range(3):
            inside &= (low[axis] <= position[i, axis]) & (position[i, axis] <= high[axis])
            repeated &= position[i, axis] == position[max(i - 1, 0), axis]
        repeats = repeats + 1 if repeated else 0
        found[count] = i
        count += inside & (repeats < pile)
    return found[:count]


def gather(
    tracers: Columns, low: np.ndarray, high: np.ndarray, pile: int = 2**62
) -> Iterator[Nearby]:
    """Every tracer, and periodic image, between the corners `low` and `high`, a batch at a time.

    Of consecutive rows at one position, only the first `pile` of each chunk are included.
    """
    bounds, period = tracers.bounds, tracers.space.period
    laps = [
        range(int(a // period), int(b // period) + 1) if period else [0] for a, b in zip(low, high)
    ]
    waiting: list[Nearby] = []
    for lap in itertools.product(*laps):
        shift = period * np.array(lap, np.float64)
        near = ((bounds[:, 0] <= high - shift) & (bounds[:, 1] >= low - shift)).all(axis=1)
        for chunk in np.flatnonzero(near).tolist():
            position = tracers.chunk(Column.POSITION, chunk)
            local = _inside(position, low - shift, high - shift, pile)
            if len(local):
                position = position.take(local, axis=0)
                image = position + shift if any(lap) else position
                waiting.append(Nearby(local + chunk * tracers.chunk_rows, position, image))
            if sum(len(found.rows) for found in waiting) > BATCH_ROWS:
                yield Nearby(*map(np.concatenate, zip(*waiting)))
                waiting = []
    if waiting:
        yield Nearby(*map(np.concatenate, zip(*waiting)))
