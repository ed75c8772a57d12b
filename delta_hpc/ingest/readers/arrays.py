"""Tables in a tree of arrays, as HDF5 and zarr hold them. A span is a range of rows.

A table is an array of records, or a group with an array for each column.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers import names
from delta_hpc.ingest.readers.common import (
    Block,
    Description,
    Request,
    Span,
    astropy_units,
    row_spans,
    to_arrow,
)

_ASTROPY_HEADER = ".__table_column_meta__"  # a table's name with this ending holds its units
_UNIT_KEYS = ("unit", "units")
_NETCDF_KEYS = ("_FillValue", "missing_value", "scale_factor", "add_offset")
# xarray and netCDF name an array's dimensions in one of these.
_XARRAY_MARK = "_ARRAY_DIMENSIONS"
_NETCDF_MARKS = (_XARRAY_MARK, "DIMENSION_LIST", "_FillValue", "missing_value", "add_offset")
_EXPANSION_FACTORS = (0.02, 1.1)  # from redshift 49 to a snapshot that overshoots today
_MOST_COMPONENTS, _FEWEST_TRANSPOSED = 3, 10
_READ_BYTES = 2**25


class _Column(NamedTuple):
    array: str  # its path
    rows: int
    field: str | None = None  # where the array holds records
    row_length: int = 1

    @property
    def looks_transposed(self) -> bool:
        """As (3, N) does, where each galaxy has a column and not a row."""
        return self.rows <= _MOST_COMPONENTS and self.row_length >= _FEWEST_TRANSPOSED


Tables = dict[str, dict[str, _Column]]


def find_tables(arrays: Iterable[tuple[str, Any]]) -> Tables:
    """From the path and the object of each array in a file."""
    tables: Tables = {}
    for path, array in arrays:
        shape = array.shape
        if not shape or path.endswith(_ASTROPY_HEADER):
            continue
        if fields := array.dtype.names:
            tables[f"/{path}"] = {field: _Column(path, shape[0], field) for field in fields}
        else:
            group, _, name = path.rpartition("/")
            column = _Column(path, shape[0], row_length=math.prod(shape[1:]))
            tables.setdefault(f"/{group}", {})[name] = column
    return tables


def _is_packed(array: Any, scale_factor: np.ndarray) -> bool:
    """netCDF's scale factor multiplies values. A simulator's is its snapshot's 1 / (1 + z)."""
    if scale_factor.dtype.kind not in "iuf" or len(scale_factor) != 1:
        return False
    if any(key in array.attrs for key in _NETCDF_MARKS):
        return True
    earliest, latest = _EXPANSION_FACTORS
    return array.dtype.kind in "iu" and not earliest <= scale_factor[0] <= latest


def _attributes(array: Any) -> dict[str, np.ndarray]:
    """Those that say what the values mean. h5py cannot read every kind of attribute."""
    attributes = array.attrs
    if len(attributes) == 0:  # h5py is slow to list even none
        return {}
    meaningful = [key for key in attributes if key.lower() in _UNIT_KEYS or key in _NETCDF_KEYS]
    found = {key: np.ravel(attributes[key]) for key in meaningful}
    if "scale_factor" in found and not _is_packed(array, found["scale_factor"]):
        del found["scale_factor"]
    # In zarr's format 2, xarray keeps _FillValue as the array's own fill value.
    if _XARRAY_MARK in attributes and getattr(array, "fill_value", None):  # 0 is zarr's default
        found.setdefault("_FillValue", np.ravel(array.fill_value))
    return found


def _unit(root: Any, column: _Column, attributes: dict[str, np.ndarray]) -> str:
    fields: tuple[str | None, ...] = (None,)
    if column.field:
        header = root.get(column.array + _ASTROPY_HEADER)
        if header is not None:
            return astropy_units(b"\n".join(header[:])).get(column.field, "")
        fields = root[column.array].dtype.names
    for key, texts in attributes.items():
        if key.lower() in _UNIT_KEYS and len(texts) == len(fields):  # one for each field
            text = texts[fields.index(column.field)]
            return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return ""


def describe(root: Any, tables: Tables) -> Description:
    return {
        table: {
            name: _unit(root, column, _attributes(root[column.array]))
            for name, column in columns.items()
        }
        for table, columns in tables.items()
    }


def _common_length(columns: list[_Column]) -> int:
    plain_lengths = {column.rows for column in columns if not column.looks_transposed}
    for column in columns:
        if column.looks_transposed and column.rows not in plain_lengths:
            raise InputError(
                f"the array {column.array!r} has {column.rows} rows of {column.row_length:,} "
                "values, but each galaxy must have a row. Save its transpose."
            )
    lengths = {column.array: column.rows for column in columns}
    if len(set(lengths.values())) > 1:
        raise InputError(f"its columns differ in length: {dict(sorted(lengths.items()))}.")
    return columns[0].rows


def spans(tables: Tables, request: Request) -> Iterator[Span]:
    if not tables:
        return
    if request.table is not None:
        wanted = "/" + request.table.strip("/")
        if wanted not in tables:
            raise InputError(f"there is no table {wanted}. Its tables: {', '.join(tables)}.")
        tables = {wanted: tables[wanted]}
    complete = names.complete_tables({t: list(c) for t, c in tables.items()}, request.columns)
    if len(complete) > 1:
        raise names.several_tables(complete)
    if not complete:
        every_name = sorted({name for columns in tables.values() for name in columns})
        names.require_places(request.columns, tuple(every_name))
        raise InputError(f"none of the tables {list(tables)} has all of {list(request.columns)}.")
    table = tables[complete[0]]
    places = names.require_places(request.columns, tuple(table))
    columns = {name: table[name] for place in places.values() for name in place.columns}
    yield from row_spans(_common_length(list(columns.values())), request, (places, columns))


def _decoded(name: str, attributes: dict[str, np.ndarray], stored: np.ndarray) -> pa.Array:
    """By the attributes that netCDF and xarray write."""
    if stored.dtype.kind not in "iuf":
        return to_arrow(name, stored)
    # zarr spells a fill value of NaN as text. NaN is missing anyway.
    given = {key: numbers for key, numbers in attributes.items() if numbers.dtype.kind in "iuf"}
    fills = [fill for key in ("_FillValue", "missing_value") for fill in given.get(key, [])]
    missing = np.isin(stored, np.array(fills).astype(stored.dtype)) if fills else None
    if "scale_factor" in given or "add_offset" in given:
        stored = stored.astype(np.float64) * given.get("scale_factor", 1) + given.get(
            "add_offset", 0
        )
    return to_arrow(name, stored, missing)


def read(root: Any, span: Span) -> Block:
    places, columns = span.layout
    arrays = {path: root[path] for path in {column.array for column in columns.values()}}
    stored: dict[tuple[str, str], list[np.ndarray]] = {
        (name, column): [] for name, place in places.items() for column in place.columns
    }
    for path, array in arrays.items():
        row_bytes = array.dtype.itemsize * math.prod(array.shape[1:])
        step = max(1, _READ_BYTES // max(1, row_bytes))
        for first in range(span.start, span.stop, step):
            rows = array[first : min(first + step, span.stop)]
            for (name, column), pieces in stored.items():
                if columns[column].array == path:
                    cells = rows[columns[column].field] if columns[column].field else rows
                    pieces.append(names.numpy_element(name, cells, places[name].steps).copy())
    attributes = {path: _attributes(array) for path, array in arrays.items()}
    found = {}
    units = {}
    for name, place in places.items():
        values, *mask = (
            _decoded(name, attributes[columns[c].array], np.concatenate(stored.pop((name, c))))
            for c in place.columns
        )
        found[name] = names.masked(values, mask[0]) if mask else values
        column = columns[place.column]
        units[name] = _unit(root, column, attributes[column.array])
    return Block(pa.table(found), units)
