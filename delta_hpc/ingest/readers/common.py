"""What the readers share: finding columns and tables by name."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError

MAX_COLUMNS = 10_000

Span = tuple[int, int, int]  # start, stop, expected rows


@dataclass(frozen=True)
class Request:
    columns: tuple[str, ...]
    table: str | None = None
    batch_rows: int = 2**19


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The exact name, or else the one that differs only in case."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"it has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if name.lower() == wanted.lower()]
    if len(matches) > 1:
        raise InputError(f"the column {wanted!r} could be any of {matches}. Make the name unique.")
    return matches[0] if matches else None


def require_columns(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    found = []
    for column in wanted:
        name = find_column(column, names)
        if name is None:
            lowered = {name.lower(): name for name in names}
            close = [lowered[name] for name in difflib.get_close_matches(column.lower(), lowered)]
            shown = ", ".join(repr(name[:40]) for name in close or names[:30])
            raise InputError(
                f"there is no column {column!r}. "
                f"{'The closest are' if close else 'Its columns include'}: {shown}."
            )
        found.append(name)
    return found


def find_table(tables: dict[str, list[str]], request: Request) -> str | None:
    """The one table that has every column, if there is one."""
    complete = [
        table
        for table, names in tables.items()
        if all(find_column(column, names) for column in request.columns)
    ]
    if len(complete) > 1:
        raise InputError(f"the tables {complete} all have these columns. Name one with `table`.")
    return complete[0] if complete else None


def row_spans(rows: int, request: Request) -> list[Span]:
    edges = [*range(0, rows, request.batch_rows), rows]
    return [(start, stop, stop - start) for start, stop in pairwise(edges)]


def to_arrow(name: str, values: np.ndarray, null: object = None) -> pa.Array:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim > 1 or values.dtype.kind in "cV":
        raise InputError(f"the column {name!r} holds more than one number in each row.")
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    array = pa.array(values, mask=None if null is None else values == null)
    return array.cast(pa.string()) if pa.types.is_binary(array.type) else array
