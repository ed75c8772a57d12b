"""FITS, Parquet, HDF5 and text tables, read in pieces as Arrow tables.

Each format's module has `describe`, `spans` and `read`.
"""

import gzip
import importlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pyarrow as pa

from delta_hpc.errors import NO_ROOM, InputError
from delta_hpc.ingest.readers.common import Request

_MAGIC = {b"SIMPLE  =": "fits", b"PAR1": "parquet", b"\x89HDF": "hdf5"}


@dataclass(frozen=True)
class Piece:
    """A part of a file, in its reader's units. Without a span, the whole file as a stream."""

    path: Path
    span: tuple[int, int] | None
    expected_rows: int


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, EOFError, zlib.error, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None) in NO_ROOM:  # while unpacking: not the file's fault
            raise
        detail = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path} cannot be read: {detail}. If it is truncated or damaged, fetch it again."
        ) from error


def _format(path: Path) -> tuple[ModuleType, bool]:
    """The file's reader, and whether it is gzipped."""
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    with gzip.open(path) if zipped else path.open("rb") as stream:
        start = stream.read(16)
    name = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), "text")
    return importlib.import_module(f"{__name__}.{name}"), zipped


@contextmanager
def _opened(path: Path, scratch: Path | None) -> Iterator[tuple[ModuleType, Path]]:
    """A gzipped file is unpacked to disk: the FITS library would unpack it into memory."""
    with _blaming(path):
        reader, zipped = _format(path)
        if not zipped:
            yield reader, path
            return
        with tempfile.NamedTemporaryFile(dir=scratch) as copy, gzip.open(path) as stream:
            shutil.copyfileobj(stream, copy, 2**22)
            copy.flush()
            yield reader, Path(copy.name)


def describe(path: Path) -> dict[str, list[str]]:
    """The column names of each table in the file."""
    with _opened(path, None) as (reader, plain):
        return reader.describe(plain)


def plan(path: Path, request: Request) -> list[Piece]:
    """Cut a file into pieces, checking that it has the columns. An empty file has none."""
    with _blaming(path):
        size_bytes = path.stat().st_size
        if size_bytes == 0:
            return []
        reader, zipped = _format(path)
        if zipped:
            return [Piece(path, None, size_bytes // 20)]
        return [Piece(path, (a, b), rows) for a, b, rows in reader.spans(path, request)]


@contextmanager
def read(piece: Piece, request: Request, scratch: Path | None) -> Iterator[Iterator[pa.Table]]:
    """Yield the piece's batches, with the columns named as in `request`.

    An `InputError` raised while they are in use is given the file's name.
    """
    with _opened(piece.path, scratch) as (reader, plain):
        spans = [piece.span] if piece.span else [s[:2] for s in reader.spans(plain, request)]
        yield (batch for span in spans for batch in reader.read(plain, request, *span))
