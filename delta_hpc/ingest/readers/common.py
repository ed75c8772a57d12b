"""What the readers share: what is asked of a file, and what comes back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import yaml

from delta_hpc.errors import InputError


class NotATable(InputError):
    """The file holds no table, in any format that can be read."""


@dataclass(frozen=True)
class Request:
    columns: tuple[str, ...]
    table: str | None = None
    batch_rows: int = 2**19


class Span(NamedTuple):
    """A stretch of one file. `start` and `stop` are in rows, row groups or bytes."""

    start: int
    stop: int
    expected_rows: int
    layout: Any = None  # what the reader learnt from the header, so as not to read it again


@dataclass(frozen=True)
class Block:
    """Rows as they were saved, with nulls for masked values, under the request's names."""

    table: pa.Table
    units: dict[str, str] = field(default_factory=dict)  # as the file spells them
    from_text: bool = False  # the file has no types, so digits may be integers
    commented_rows: int = 0  # left out of `table`, because their lines begin with #


Description = dict[str, dict[str, str]]  # table -> column -> its unit, or ""


def row_spans(rows: int, request: Request, layout: Any = None) -> Iterator[Span]:
    for start in range(0, rows, request.batch_rows):
        stop = min(start + request.batch_rows, rows)
        yield Span(start, stop, stop - start, layout)


def to_arrow(name: str, values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    """One value a row, null where `missing`."""
    if values.dtype.kind in "cV":
        raise InputError(f"the column {name!r} holds {values.dtype}, not one real number a row.")
    if values.dtype.kind == "T":
        values = values.astype(object)
    if values.dtype.kind == "f" and values.dtype.itemsize > 8:
        values = values.astype(np.float64)
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    array = pa.array(values, mask=None if missing is None else np.ascontiguousarray(missing))
    try:
        return array.cast(pa.string()) if pa.types.is_binary(array.type) else array
    except pa.ArrowInvalid as error:
        raise InputError(f"the column {name!r} is not UTF-8 text. Save it as UTF-8.") from error


@lru_cache(maxsize=16)
def astropy_units(header: bytes) -> dict[str, str]:
    """The units in the YAML header that astropy writes into ECSV, Parquet and HDF5 files."""
    try:
        # The base loader gives only text, lists and dicts, whatever the tags ask for.
        columns = yaml.load(header, getattr(yaml, "CBaseLoader", yaml.BaseLoader))["datatype"]
        return {column["name"]: column["unit"] for column in columns if "unit" in column}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(
            f"astropy's description of its columns is damaged ({error!r}). Save it again."
        ) from error
