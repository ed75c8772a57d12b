"""HDF5 files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers import arrays
from delta_hpc.ingest.readers.common import Block, Description, Request, Span


@contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, locking=False) as file:
            yield file
    except InputError:
        raise
    except (RuntimeError, KeyError, ValueError, TypeError) as error:  # how h5py reports damage
        raise OSError(error) from error


class _Datasets:
    """A file's datasets by path, each opened once."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.opened: dict[str, h5py.Dataset] = {}

    def __getitem__(self, path: str) -> h5py.Dataset:
        if path not in self.opened:
            dataset = h5py.h5d.open(self.file.id, path.encode())
            self.opened[path] = h5py.Dataset(dataset, readonly=True)
        return self.opened[path]

    def get(self, path: str) -> h5py.Dataset | None:
        return self[path] if path in self.file else None

    def tables(self) -> arrays.Tables:
        paths: list[bytes] = []
        h5py.h5o.visit(self.file.id, paths.append)
        nodes = ((path.decode(), h5py.h5o.open(self.file.id, path)) for path in paths)
        return arrays.find_tables(n for n in nodes if isinstance(n[1], h5py.h5d.DatasetID))


def _refuse_pandas(file: h5py.File, tables: arrays.Tables) -> None:
    """pandas packs columns into blocks, and pickles their names or their text."""
    for table, columns in tables.items():
        if {"block0_values", "values_block_0"} & set(columns):
            group = file[table] if "block0_values" in columns else file[table].parent
            raise InputError(
                "it is in pandas' own HDF5 format, which cannot be read. Convert it with "
                f"`pandas.read_hdf(FILE, {group.name!r}).to_parquet('catalog.parquet')`."
            )


def describe(path: Path, request: Request) -> Description:
    with _open(path) as file:
        datasets = _Datasets(file)
        tables = datasets.tables()
        _refuse_pandas(file, tables)
        return arrays.describe(datasets, tables)


def spans(path: Path, request: Request) -> Iterator[Span]:
    with _open(path) as file:
        tables = _Datasets(file).tables()
        try:
            yield from arrays.spans(tables, request)
        except InputError:
            _refuse_pandas(file, tables)
            raise


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    with _open(path) as file:
        block = arrays.read(_Datasets(file), span)
    yield block
