"""Columns that are read by chunk or by row number. This module needs NumPy alone."""

from itertools import pairwise
from typing import Any

import numpy as np

from delta_hpc.geometry.space import Space

CHUNK_ROWS = 2**16


class Columns:
    """Arrays of one length. This class holds them in memory; `Store` holds them on disk."""

    def __init__(self, arrays: dict[str, Any], attrs: dict[str, Any]) -> None:
        self.arrays, self.attrs = arrays, attrs
        self.rows: int = attrs["rows"]
        self.chunk_rows: int = attrs["chunk_rows"]
        self.chunks = -(-self.rows // self.chunk_rows)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @property
    def space(self) -> Space:
        return Space(**self.attrs["space"])

    def chunk_span(self, chunk: int) -> np.ndarray:
        return np.arange(chunk * self.chunk_rows, min((chunk + 1) * self.chunk_rows, self.rows))

    def chunk(self, name: str, chunk: int) -> np.ndarray:
        return self.arrays[name][chunk * self.chunk_rows : (chunk + 1) * self.chunk_rows]

    def index(self, name: str) -> np.ndarray:
        """A small array that describes the chunks."""
        return self.arrays[name]

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Any rows. Sorted runs are fastest, since each stretch in one chunk is one copy."""
        array = self.arrays[name]
        out = np.empty((len(rows), *array.shape[1:]), array.dtype)
        chunks = rows // self.chunk_rows
        edges = np.flatnonzero(np.diff(chunks, prepend=-1, append=-1))
        if len(edges) > 4 * self.chunks + 1:
            order = np.argsort(rows)
            out[order] = self.take(name, rows[order])
            return out
        for start, stop in pairwise(edges):
            local = rows[start:stop] - chunks[start] * self.chunk_rows
            out[start:stop] = self.chunk(name, int(chunks[start])).take(local, axis=0)
        return out


def chunk_bounds(position: np.ndarray) -> np.ndarray:
    """[2, 3]: the corners of the bounding box."""
    return np.array([[axis.min() for axis in position.T], [axis.max() for axis in position.T]])


def in_memory(space: Space, chunk_rows: int = CHUNK_ROWS, **arrays: np.ndarray) -> Columns:
    rows = len(next(iter(arrays.values())))
    if "position" in arrays:
        chunks = np.split(arrays["position"], range(chunk_rows, rows, chunk_rows))
        arrays["bounds"] = np.array([chunk_bounds(chunk) for chunk in chunks])
    return Columns(arrays, {"rows": rows, "chunk_rows": chunk_rows, "space": vars(space)})
