"""Columns on disk, as a zarr group. One task writes each chunk.

A chunk's file is its bytes followed by their CRC32C, which is checked when the chunk is first read.
"""

import math
import mmap
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import ZARR_METADATA, Attributes, Column, Index
from delta_hpc.errors import InputError
from delta_hpc.files import atomic

CACHE_BYTES = 2**27
CACHE_CHUNKS = 128  # each mapped chunk holds a file descriptor
CHECKSUM_BYTES = 4


class RowType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _encode(path: str, files: dict[str, Any], shape: tuple[int, ...], dtype: Any, rows: int) -> Any:
    """An array with chunks of `rows`, whose files go into `files`.

    zarr does not wait for the disk, so it only encodes, and `_write_files` writes.
    """
    return zarr.create_array(
        MemoryStore(files),
        name=path,
        shape=shape,
        dtype=dtype,
        chunks=(max(1, min(rows, shape[0])), *shape[1:]),
        compressors=Crc32cCodec(),
        chunk_key_encoding={"name": "v2", "separator": "."},
        # A chunk of zeros is written too, so that a missing file always means damage.
        config={"write_empty_chunks": True},
    )


def _write_files(store: Path, files: dict[str, Any], folder: str) -> None:
    (store / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if Path(name).parent == Path(folder):
            with atomic(store / name) as scratch:
                scratch.write_bytes(content.as_numpy_array())


def write_attributes(store: Path, attributes: Attributes) -> None:
    files: dict[str, Any] = {}
    zarr.create_group(MemoryStore(files), attributes=attributes.to_json())
    _write_files(store, files, ".")


def write_index(store: Path, index: Index, values: np.ndarray) -> None:
    files: dict[str, Any] = {}
    _encode(index, files, values.shape, values.dtype, len(values))[...] = values
    _write_files(store, files, index)


def create(store: Path, attributes: Attributes, columns: Mapping[Column, RowType]) -> None:
    """Start a store. One that an interrupted run had started keeps its chunks."""
    for column, row in columns.items():
        files: dict[str, Any] = {}
        _encode(column, files, (attributes.rows, *row.shape), row.dtype, attributes.chunk_rows)
        _write_files(store, files, column)
    write_attributes(store, attributes)


class Store(Columns):
    def __init__(self, path: Path) -> None:
        self.path = path
        attributes = Attributes.read(path)
        names = [metadata.parent.name for metadata in path.glob(f"*/{ZARR_METADATA}")]
        arrays = {name: zarr.open_array(path / name, mode="r") for name in names}
        super().__init__(arrays, attributes)
        self._cache: OrderedDict[tuple[Column, int], np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._verified: set[tuple[str, int]] = set()

    def _file(self, name: Column | Index, chunk: int) -> Path:
        return self.path / name / (str(chunk) + ".0" * (self.arrays[name].ndim - 1))

    def _holds_text(self, name: Column | Index) -> bool:
        return self.arrays[name].dtype.kind == "T"

    def _load(self, name: Column | Index, chunk: int) -> np.ndarray:
        """Numbers are mapped, not read: a tile's margin needs a few rows from many chunks."""
        array = self.arrays[name]
        path = self._file(name, chunk)
        try:
            with path.open("rb") as file:  # zarr would return zeros for a missing file
                if self._holds_text(name):
                    return array.blocks[chunk]
                raw = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
            content, checksum = np.split(raw, [-CHECKSUM_BYTES])
            if (name, chunk) not in self._verified:
                if google_crc32c.value(content) != int.from_bytes(checksum, "little"):
                    raise ValueError("its checksum is wrong")
                self._verified.add((name, chunk))
            rows = content.view(array.dtype).reshape(array.chunks)
            return rows[: array.shape[0] - chunk * len(rows)]
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Delete {self.path.parent} and run again."
            ) from error

    def chunk(self, column: Column, chunk: int) -> np.ndarray:
        with self._lock:
            if (column, chunk) in self._cache:
                self._cache.move_to_end((column, chunk))
                return self._cache[column, chunk]
        values = self._load(column, chunk)
        with self._lock:
            if self._cache.setdefault((column, chunk), values) is values:
                self._cached_bytes += values.nbytes
            while self._cached_bytes > CACHE_BYTES or len(self._cache) > CACHE_CHUNKS:
                _, oldest = self._cache.popitem(last=False)
                self._cached_bytes -= oldest.nbytes
        return values

    def index(self, index: Index) -> np.ndarray:
        return self._load(index, 0)

    def has_chunk(self, column: Column, chunk: int) -> bool:
        """Whether the chunk is there and whole."""
        try:
            self._load(column, chunk)
        except InputError:
            return False
        return True

    def write_chunk(self, column: Column, chunk: int, values: np.ndarray) -> None:
        """The chunk appears only once it is whole and on the disk."""
        array = self.arrays[column]
        padded = np.zeros(array.chunks, array.dtype)  # zarr's last chunk is as long as the others
        padded[: len(values)] = values
        with atomic(self._file(column, chunk)) as scratch, scratch.open("wb") as file:
            if self._holds_text(column):
                files: dict[str, Any] = {}
                _encode(column, files, padded.shape, padded.dtype, len(padded))[...] = padded
                file.write(files[f"{column}/0"].as_numpy_array())
            else:
                content = padded.reshape(-1).view(np.uint8)
                file.write(content.data)
                file.write(google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little"))
