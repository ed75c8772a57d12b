"""IDs: one type for all files, and each ID on one row."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from delta_hpc.config import Duplicates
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


@dataclass(frozen=True)
class DuplicateSearch:
    """Tasks that find the rows to drop because an earlier or better row has their ID."""

    work: Path
    parts: list[Path]
    type_name: str
    rule: Duplicates | None

    @property
    def by_id(self) -> list[Path]:
        return [self.work / f"by-id-{i}.arrow" for i in range(len(self.parts))]

    @property
    def losers(self) -> list[Path]:
        return [self.work / f"repeated-{i}.arrow" for i in range(len(self.parts))]

    def hash_part(self, i: int) -> None:
        table = runs.read(self.parts[i])
        wanted = [name for name in ("id", "serial", "preference") if name in table.column_names]
        table = with_ids_as(table.select(wanted), self.type_name)
        runs.write_sorted(self.by_id[i], table, keys(table["id"].combine_chunks()))

    def search_range(self, i: int) -> dict[str, Any]:
        table = runs.read_range(self.by_id, runs.even_ranges(len(self.parts))[i])
        hashes = np.sort(runs.column(table, "key"))
        table = table.filter(pc.is_in(table["key"], pa.array(hashes[~runs.firsts(hashes)])))
        keep = self.rule.keep if self.rule else "first"
        sorting = [("id", "ascending"), ("serial", "descending" if keep == "last" else "ascending")]
        if keep in ("highest", "lowest"):
            sorting.insert(1, ("preference", "descending" if keep == "highest" else "ascending"))
        table = table.sort_by(sorting)
        table = table.filter(~runs.firsts(runs.column(table, "id")))
        runs.write_sorted(self.losers[i], table.select(["serial"]), runs.column(table, "serial"))
        return {"rows": len(table), "examples": pc.unique(table["id"])[:3].to_pylist()}
