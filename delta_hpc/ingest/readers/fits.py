"""FITS tables. A span is a range of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fitsio
import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers.common import (
    Request,
    Span,
    find_column,
    find_table,
    require_columns,
    row_spans,
    to_arrow,
)

_ROW_KEY = "TARGETID"  # DESI spreads one row over several extensions, and repeats this in each
_READ_BYTES = 2**23


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """By descriptor, because cfitsio reads brackets in a name as a filter expression."""
    with path.open("rb") as stream, fitsio.FITS(f"/dev/fd/{stream.fileno()}") as file:
        yield file


def _tables(file: Any) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for hdu in file:
        if hdu.get_exttype() != "IMAGE_HDU":
            name = hdu.get_extname().strip()
            tables[name if name and name not in tables else str(hdu.get_extnum())] = hdu
    return tables


def _sources(file: Any, request: Request) -> list[Any]:
    """The extension that each column comes from."""
    tables = _tables(file)
    if request.table is not None:
        tables = {
            name: hdu
            for name, hdu in tables.items()
            if request.table.lower() in (name.lower(), str(hdu.get_extnum()))
        }
    if not tables:
        known = ", ".join(_tables(file)) or "none; it may be an image, or truncated"
        raise InputError(f"there is no table {request.table or ''}. Its tables: {known}.")
    names = {table: hdu.get_colnames() for table, hdu in tables.items()}
    if table := find_table(names, request):
        return [tables[table]] * len(request.columns)
    require_columns(request.columns, list(dict.fromkeys(n for ns in names.values() for n in ns)))
    homes = [next(t for t in names if find_column(c, names[t])) for c in request.columns]
    if len({tables[t].get_nrows() for t in homes}) > 1 or any(
        _ROW_KEY not in names[t] for t in homes
    ):
        raise InputError(
            f"the columns are spread over the tables {sorted(set(homes))}, which are not matched "
            f"row by row on {_ROW_KEY}. Use the columns of one."
        )
    return [tables[table] for table in homes]


def describe(path: Path) -> dict[str, list[str]]:
    with _open(path) as file:
        return {name: hdu.get_colnames() for name, hdu in _tables(file).items()}


def spans(path: Path, request: Request) -> list[Span]:
    with _open(path) as file:
        tables = _tables(file).values()
        for hdu in tables:
            end = hdu.get_offsets()["data_start"] + hdu.get_nrows() * hdu.read_header()["NAXIS1"]
            if path.stat().st_size < end:
                raise EOFError(f"it has {path.stat().st_size:,} bytes, and its table needs {end:,}")
        if tables and not any(hdu.get_nrows() for hdu in tables):
            return []
        return row_spans(_sources(file, request)[0].get_nrows(), request)


def _read_columns(hdu: Any, names: list[str], start: int, stop: int) -> dict[str, pa.Array]:
    header = hdu.read_header()
    # Whole rows, a few at a time: cfitsio takes a subset of the columns cell by cell.
    step = max(1, _READ_BYTES // header["NAXIS1"])
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for first in range(start, stop, step):
        rows = hdu.read_slice(first, min(first + step, stop), vstorage="object")
        for name in parts:
            parts[name].append(rows[name].copy())
    columns = {}
    for name, pieces in parts.items():
        number = hdu.get_colnames().index(name) + 1
        null = header.get(f"TNULL{number}")
        if null is not None and not isinstance(null, str):
            null = null * header.get(f"TSCAL{number}", 1) + header.get(f"TZERO{number}", 0)
        columns[name] = to_arrow(name, np.concatenate(pieces), null)
    return columns


def read(path: Path, request: Request, start: int, stop: int) -> Iterator[pa.Table]:
    with _open(path) as file:
        sources = _sources(file, request)
        extensions = {hdu.get_extnum(): hdu for hdu in sources}
        key = [_ROW_KEY] if len(extensions) > 1 else []
        columns: dict[str, pa.Array] = {}
        keys = []
        for hdu in extensions.values():
            wanted = [column for column, home in zip(request.columns, sources) if home is hdu]
            names = require_columns(wanted, hdu.get_colnames())
            values = _read_columns(hdu, names + key, start, stop)
            columns |= {column: values[name] for column, name in zip(wanted, names)}
            keys += [values[name] for name in key]
        if any(ids != keys[0] for ids in keys[1:]):
            raise InputError(f"its tables list {_ROW_KEY} in different orders. Use only one.")
        yield pa.table(columns)
