"""Columns on disk, as a zarr group. One task writes each chunk."""

import mmap
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from delta_hpc.catalog.columns import Columns
from delta_hpc.errors import InputError
from delta_hpc.files import check_format

FORMAT = 1
CACHE_BYTES, CACHE_CHUNKS = 2**27, 128  # each mapped chunk holds a file descriptor
ArraySpec = tuple[tuple[int, ...], Any]  # the shape of one row, and the dtype

# A chunk of zeros is written too, so that a missing file always means damage.
_WRITE_ALL: Any = {"write_empty_chunks": True}


def _create(group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, rows: int) -> Any:
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(max(1, min(rows, shape[0])), *shape[1:]),
        compressors=Crc32cCodec(),
        chunk_key_encoding={"name": "v2", "separator": "."},
        overwrite=True,
        config=_WRITE_ALL,
    )


def create(path: Path, attrs: dict[str, Any], arrays: dict[str, ArraySpec]) -> None:
    """Start a store. One that an interrupted run had started keeps its chunks."""
    if (path / "zarr.json").exists() and "format" in zarr.open_group(path, mode="r").attrs:
        return
    group = zarr.open_group(path, mode="w")
    for name, (row_shape, dtype) in arrays.items():
        _create(group, name, (attrs["rows"], *row_shape), dtype, attrs["chunk_rows"])
    group.attrs.update(attrs | {"format": FORMAT})


class Store(Columns):
    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        self._group = zarr.open_group(path, mode="r+" if writable else "r")
        check_format(path, self._group.attrs.get("format"), FORMAT)
        names = [meta.parent.name for meta in path.glob("*/zarr.json")]
        super().__init__({name: self._group[name] for name in names}, dict(self._group.attrs))
        self._cache: OrderedDict[tuple[str, int], np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self._indexes: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        self._verified: set[tuple[str, int]] = set()

    def _file(self, name: str, chunk: int) -> Path:
        return self.path / name / (str(chunk) + ".0" * (self.arrays[name].ndim - 1))

    def has_chunk(self, name: str, chunk: int) -> bool:
        return self._file(name, chunk).exists()

    def _load(self, name: str, chunk: int) -> np.ndarray:
        """Numbers are mapped, not read: a halo needs a few rows from each of many chunks."""
        array, path = self.arrays[name], self._file(name, chunk)
        try:
            with path.open("rb") as file:  # zarr would return zeros for a missing file
                if array.dtype.kind == "T":
                    return array.blocks[chunk]
                raw = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
            if (name, chunk) not in self._verified:
                if google_crc32c.value(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
                    raise ValueError("its checksum is wrong")
                self._verified.add((name, chunk))
            rows = raw[:-4].view(array.dtype).reshape(array.chunks)
            return rows[: array.shape[0] - chunk * len(rows)]
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Delete {self.path.parent} and run again."
            ) from error

    def chunk(self, name: str, chunk: int) -> np.ndarray:
        with self._lock:
            if (name, chunk) in self._cache:
                self._cache.move_to_end((name, chunk))
                return self._cache[name, chunk]
        values = self._load(name, chunk)
        with self._lock:
            if self._cache.setdefault((name, chunk), values) is values:
                self._cached_bytes += values.nbytes
            while self._cached_bytes > CACHE_BYTES or len(self._cache) > CACHE_CHUNKS:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return values

    def index(self, name: str) -> np.ndarray:
        if name not in self._indexes:
            self._indexes[name] = self._load(name, 0)
        return self._indexes[name]

    def write_chunk(self, name: str, chunk: int, values: np.ndarray) -> None:
        self.arrays[name].with_config(_WRITE_ALL).blocks[chunk] = values

    def write_index(self, name: str, values: np.ndarray) -> None:
        _create(self._group, name, values.shape, values.dtype, len(values))[...] = values

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        self._group.attrs.update(attrs)
