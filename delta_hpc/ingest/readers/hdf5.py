"""HDF5 tables: a dataset of records, or a group with a dataset for each column."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers.common import (
    Request,
    Span,
    find_table,
    require_columns,
    row_spans,
    to_arrow,
)


def _tables(file: h5py.File) -> dict[str, list[str]]:
    tables: dict[str, list[str]] = {}

    def visit(path: str, node: object) -> None:
        if isinstance(node, h5py.Dataset) and node.ndim:
            group, _, name = path.rpartition("/")
            if node.dtype.names:
                tables[f"/{path}"] = list(node.dtype.names)
            else:
                tables.setdefault(f"/{group}", []).append(name)

    file.visititems(visit)
    return tables


def _sources(file: h5py.File, request: Request) -> list[tuple[h5py.Dataset, str | None]]:
    """Each column's dataset, and its field if the dataset holds records."""
    tables = _tables(file)
    if request.table is not None:
        wanted = "/" + request.table.strip("/")
        if wanted not in tables:
            raise InputError(f"there is no table {wanted}. Its tables: {', '.join(tables)}.")
        tables = {wanted: tables[wanted]}
    table = find_table(tables, request)
    if table is None:
        require_columns(request.columns, sorted({n for names in tables.values() for n in names}))
        raise InputError(f"none of the tables {list(tables)} has all of {list(request.columns)}.")
    node, names = file[table], require_columns(request.columns, tables[table])
    if isinstance(node, h5py.Dataset):
        return [(node, name) for name in names]
    return [(node[name], None) for name in names]


def describe(path: Path) -> dict[str, list[str]]:
    with h5py.File(path, locking=False) as file:
        return _tables(file)


def spans(path: Path, request: Request) -> list[Span]:
    with h5py.File(path, locking=False) as file:
        if not _tables(file):
            return []
        lengths = [len(dataset) for dataset, _ in _sources(file, request)]
    if len(set(lengths)) > 1:
        raise InputError(f"its columns differ in length: {dict(zip(request.columns, lengths))}.")
    return row_spans(lengths[0], request)


def read(path: Path, request: Request, start: int, stop: int) -> Iterator[pa.Table]:
    columns = {}
    with h5py.File(path, locking=False) as file:
        for column, (dataset, field) in zip(request.columns, _sources(file, request)):
            values = (dataset.fields(field) if field else dataset)[start:stop]
            columns[column] = to_arrow(column, values)
            # astropy keeps a masked column's mask beside it
            if field and f"{field}.mask" in dataset.dtype.names:
                columns[column] = pc.if_else(
                    dataset.fields(f"{field}.mask")[start:stop], None, columns[column]
                )
    yield pa.table(columns)
