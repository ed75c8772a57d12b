"""IDs: one type for all files, and keys to sort them by."""

import numpy as np
import pyarrow as pa
from numba import njit

from delta_hpc.errors import InputError
from delta_hpc.ingest import runs


def common_type(names: list[str]) -> str:
    return next((name for name in ("string", "uint64") if name in names), "int64")


def cast(ids: pa.ChunkedArray, type_name: str) -> pa.Array:
    try:
        return ids.combine_chunks().cast(type_name)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"The files' IDs cannot all be read as {type_name} ({error}). Save them as one type."
        ) from error


def as_stored(ids: pa.ChunkedArray) -> np.ndarray:
    """A null becomes 0, or empty text."""
    if pa.types.is_string(ids.type):
        return ids.fill_null("").to_numpy().astype(np.dtypes.StringDType())
    return ids.fill_null(0).to_numpy()


def with_ids_as(table: pa.Table, type_name: str) -> pa.Table:
    """The rows that have an ID, with the IDs in one type."""
    table = table.filter(table["id"].is_valid())
    return runs.with_column(table, "id", cast(table["id"], type_name))


@njit(cache=True, nogil=True)
def _fnv(offsets: np.ndarray, characters: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        state = 0x4BF29CE484222325
        for at in range(offsets[i], offsets[i + 1]):
            state = (state ^ characters[at]) * 0x100000001B3
        hashes[i] = state
    return hashes


def keys(ids: pa.Array) -> np.ndarray:
    """Hashed keys of IDs without nulls. Equal keys do not prove equal IDs."""
    if not pa.types.is_string(ids.type):
        return runs.hashed(ids.to_numpy())
    if len(ids) == 0:
        return np.empty(0, np.int64)
    _, offsets, characters = ids.buffers()
    offsets = np.frombuffer(offsets, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    return runs.hashed(_fnv(offsets, np.frombuffer(characters, np.uint8)))
