"""Columns that are read by chunk or by row number. This module needs NumPy alone."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from delta_hpc.data.schema import CHUNK_ROWS, Attributes, Census, Column, Index
from delta_hpc.geometry.space import Space


class Columns:
    """Arrays of one length. This class holds them in memory; `Store` holds them on disk."""

    def __init__(self, arrays: Mapping[Any, Any], attributes: Attributes) -> None:
        self.arrays = dict(arrays)
        self.attributes = attributes
        self.rows = attributes.rows
        self.space = attributes.space
        self.chunk_rows = attributes.chunk_rows
        self.chunks = -(-self.rows // self.chunk_rows)

    def __contains__(self, column: Column) -> bool:
        return column in self.arrays

    def rows_of_chunk(self, chunk: int) -> np.ndarray:
        return np.arange(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, self.rows))

    def chunk(self, column: Column, chunk: int) -> np.ndarray:
        return self.arrays[column][chunk * self.chunk_rows : (chunk + 1) * self.chunk_rows]

    def index(self, index: Index) -> np.ndarray:
        return self.arrays[index]

    @cached_property
    def bounds(self) -> np.ndarray:
        """[chunks, 2, 3]: the low and the high corner of each chunk, in Mpc/h."""
        return self.index(Index.BOUNDS)

    @cached_property
    def census(self) -> Census:
        return Census.from_array(self.index(Index.CENSUS))

    def take(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """A column at any int64 `rows`. Sorted rows are fastest: each chunk is then one copy."""
        array = self.arrays[column]
        out = np.empty((len(rows), *array.shape[1:]), array.dtype)
        chunks = rows // self.chunk_rows
        edges = np.flatnonzero(np.diff(chunks, prepend=-1, append=-1))
        if len(edges) > 4 * self.chunks + 1:
            order = np.argsort(rows)
            out[order] = self.take(column, rows[order])
            return out
        for start, stop in pairwise(edges):
            local = rows[start:stop] - chunks[start] * self.chunk_rows
            out[start:stop] = self.chunk(column, int(chunks[start])).take(local, axis=0)
        return out

    def coordinates(self, rows: np.ndarray) -> np.ndarray:
        """[n, 3] as the input gave them: RA and Dec in degrees and redshift, or x, y and z."""
        return self.take(Column.COORDINATES if self.space.sky else Column.POSITION, rows)


def bounding_box(position: np.ndarray) -> np.ndarray:
    """[2, 3]: the low and the high corner of [n, 3] positions."""
    return np.array([[axis.min() for axis in position.T], [axis.max() for axis in position.T]])


def in_memory(space: Space, chunk_rows: int = CHUNK_ROWS, **arrays: np.ndarray) -> Columns:
    """Columns from arrays that are named as in `Column`, with the indexes that they allow."""
    columns: dict[Column | Index, np.ndarray] = {
        Column(name): values for name, values in arrays.items()
    }
    rows = len(next(iter(columns.values())))

    def in_chunks(values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, range(chunk_rows, rows, chunk_rows)) if rows else []

    if Column.POSITION in columns:
        boxes = map(bounding_box, in_chunks(columns[Column.POSITION]))
        columns[Index.BOUNDS] = np.array(list(boxes)).reshape(-1, 2, 3)
    if Column.CELL in columns:
        chunks = zip(in_chunks(columns[Column.CELL]), in_chunks(columns[Column.WEIGHT]))
        counts = [Census.of_chunk(number, *chunk).to_array() for number, chunk in enumerate(chunks)]
        columns[Index.CENSUS] = np.concatenate(counts)
    return Columns(columns, Attributes(rows, chunk_rows, space))
