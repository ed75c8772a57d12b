"""Sorted runs on disk, the one out-of-core tool of ingestion.

Tasks write their rows ordered by an int64 `key`. A later task reads one range of keys from every
run, so no task sees more than its share.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from delta_hpc.files import atomic

KeyRange = tuple[int, int]  # both ends included
MAX_KEY = 2**63 - 1
_MOST_SAMPLED_KEYS = 2**22


def write(path: Path, table: pa.Table) -> None:
    with atomic(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read(path: Path) -> pa.Table:
    """Memory-mapped: only the rows that are used are loaded."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def column(table: pa.Table, name: str) -> np.ndarray:
    return table[name].to_numpy()


def matrix(table: pa.Table, *names: str) -> np.ndarray:
    return np.stack([column(table, name) for name in names], axis=1)


def with_column(table: pa.Table, name: str, values: np.ndarray | pa.Array) -> pa.Table:
    others = [other for other in table.column_names if other != name]
    return table.select(others).append_column(name, [values])


def write_sorted(path: Path, table: pa.Table, keys: np.ndarray) -> None:
    write(path, with_column(table, "key", keys).take(np.argsort(keys)))


def read_range(paths: Iterable[Path], keys: KeyRange) -> pa.Table:
    slices = []
    for table in map(read, paths):
        sorted_keys = column(table, "key")
        start, stop = sorted_keys.searchsorted(keys[0]), sorted_keys.searchsorted(keys[1], "right")
        slices.append(table.slice(start, stop - start))
    return pa.concat_tables(slices).combine_chunks()


def copy_range(paths: Iterable[Path], keys: KeyRange) -> pa.Table:
    """`read_range` for hundreds of runs: only one of them is mapped at a time."""
    tables = (read_range([path], keys) for path in paths)
    return pa.concat_tables(table.take(np.arange(len(table))) for table in tables).combine_chunks()


def even_ranges(count: int) -> list[KeyRange]:
    """Equal ranges of hashed keys."""
    return [
        (i * (MAX_KEY + 1) // count, (i + 1) * (MAX_KEY + 1) // count - 1) for i in range(count)
    ]


def hashed(integers: np.ndarray) -> np.ndarray:
    """Keys spread evenly over 63 bits. Two integers share each key."""
    mixed = integers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(1)).view(np.int64)


def order(keys: np.ndarray, table: pa.Table, tie_breaks: list[str]) -> np.ndarray:
    """The order by `keys`, then by the columns `tie_breaks`, which are read only for ties."""
    rows = np.argsort(keys)
    same = np.diff(keys[rows]) == 0
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
    if len(tied):
        ties = with_column(table.select(tie_breaks).take(rows[tied]), "key", keys[rows[tied]])
        ties = with_column(ties, "row", rows[tied])
        rows[tied] = column(ties.sort_by([(c, "ascending") for c in ["key", *tie_breaks]]), "row")
    return rows


def firsts(sorted_values: np.ndarray) -> np.ndarray:
    """True at the first of each run of equal values."""
    first = np.ones(len(sorted_values), bool)
    first[1:] = sorted_values[1:] != sorted_values[:-1]
    return first


def splitters(paths: Sequence[Path], count: int) -> list[int]:
    """Up to `count` ascending keys, the first 0, that cut the runs into about equal ranges."""
    rows = sum(len(read(path)) for path in paths)
    stride = max(1, rows // min(32 * count * len(paths), _MOST_SAMPLED_KEYS))
    sample = np.sort(np.concatenate([column(read(path), "key")[::stride].copy() for path in paths]))
    picked = sample[np.arange(1, count) * len(sample) // count] if len(sample) else sample
    return sorted({0, *map(int, picked)})
