"""Tables in any format, read in pieces as Arrow tables.

A file's format is told by its first bytes, never by its name. Each format's module has `describe`,
`spans` and `read`.
"""

import bz2
import gzip
import importlib
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa

from delta_hpc.errors import NO_ROOM, InputError
from delta_hpc.ingest.locate import cds_readme
from delta_hpc.ingest.readers import whole
from delta_hpc.ingest.readers.common import Block, Description, NotATable, Request, Span
from delta_hpc.ingest.readers.names import count_found
from delta_hpc.ingest.readers.text_header import unnamed_fields

_PACKED_ROW_BYTES = 20  # a guess, for sharing out the work
_READERS = {b"SIMPLE  =": "fits", b"PAR1": "parquet", b"\x89HDF": "hdf5"}
_UNREADABLE = {
    b"\x93NUMPY": "a NumPy array",
    b"ARROW1": "an Arrow or Feather file",
    b"SQLite format": "an SQLite database",
    b"#ASDF": "an ASDF file",
    b"CDF\x01": "a netCDF-3 file",
    b"\x80": "a pickle",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_WEB_PAGE = re.compile(rb"\s*<(?:!doctype html|html|table)", re.IGNORECASE)
_DAMAGE = (
    OSError,
    EOFError,
    UnicodeDecodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


@dataclass(frozen=True)
class Piece:
    """What one task reads of a file. Without a span, all of a compressed file."""

    path: Path
    expected_rows: int
    span: Span | None = None
    reader: str = ""


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # an open member outlives its archive
        members = archive.infolist()
        if len(members) != 1 or members[0].flag_bits & 1:  # the bit means encrypted
            raise NotATable(
                "it is a spreadsheet, or a zip archive that is not one open file. Unzip it, or "
                "save the table as CSV."
            )
        return archive.open(members[0])


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _open_zip,
}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except _DAMAGE as error:
        if getattr(error, "errno", None) in NO_ROOM:  # while unpacking: not the file's fault
            raise
        detail = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path} cannot be read: {detail}. If it is truncated or damaged, fetch it again."
        ) from error


def _by_start(table: dict[bytes, Any], start: bytes) -> Any:
    return next((value for magic, value in table.items() if start.startswith(magic)), None)


def _unpacker(path: Path) -> Callable[[Path], Any] | None:
    if path.is_dir():
        return None
    with path.open("rb") as stream:
        return _by_start(_UNPACKERS, stream.read(8))


def _module(reader: str) -> ModuleType:
    """Imported when first needed, since each format's library is slow to import."""
    return importlib.import_module(f"{__name__}.{reader}")


def _reader(path: Path) -> str:
    if path.is_dir():
        return "zarr_group"
    with path.open("rb") as stream:
        start = stream.read(16)
        if what := _by_start(_UNREADABLE, start):
            raise NotATable(f"it is {what}, which cannot be read. Save it as FITS, Parquet or CSV.")
        name = _by_start(_READERS, start)
        if name is None:
            start += stream.read(whole.START_BYTES - len(start))
            if _WEB_PAGE.match(start):
                raise NotATable(
                    "it is a web page, which cannot be read. If a download failed, fetch it "
                    "again; otherwise save its table as FITS, Parquet or CSV."
                )
            name = "whole" if whole.format_of(start) or cds_readme(path) else "text"
    return name


@contextmanager
def _unpacked(path: Path, scratch: Path | None) -> Iterator[Path]:
    """A compressed file is unpacked to disk: the libraries would unpack it into memory."""
    unpacker = _unpacker(path)
    if unpacker is None:
        yield path
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        copy = Path(folder) / path.stem
        with unpacker(path) as packed, copy.open("wb") as plain:
            shutil.copyfileobj(packed, plain, 2**22)
        if readme := cds_readme(path):
            shutil.copy(readme, folder)
        yield copy


def describe(path: Path, likely: tuple[str, ...]) -> Description:
    """Each table's columns and their units. `likely` names tell a text's header from its title."""
    with _blaming(path), _unpacked(path, None) as plain:
        return _module(_reader(plain)).describe(plain, Request(likely))


def has_most_columns(path: Path, request: Request) -> bool:
    """Whether a file that lies among a catalog's files is one of them."""
    try:
        tables = describe(path, request.columns)
    except NotATable:
        return False
    found = [count_found(request.columns, tuple(columns)) for columns in tables.values()]
    return max(found, default=0) > len(request.columns) / 2


def refuse_unnamed_parts(others: Iterable[Path], table: Path, likely: tuple[str, ...]) -> None:
    """Files with the rows of `table` but no names are its other parts, and must not be skipped."""
    for path in sorted(others):
        with _blaming(path), _unpacked(path, None) as plain:
            fields = unnamed_fields(plain) if plain.is_file() else 0
        if not fields:
            continue
        for columns in describe(table, likely).values():
            if fields in (len(columns), len([name for name in columns if name])):
                raise InputError(
                    f"{path} has rows of {fields} fields, as {table.name} does, but no line of "
                    "column names. If they are parts of one catalog, join them with `cat`; "
                    "otherwise name the catalog's files, and not their folder."
                )


def plan(path: Path, request: Request) -> list[Piece]:
    """Cut a file into pieces, checking that it has the columns. An empty file has none."""
    with _blaming(path):
        if path.is_file() and path.stat().st_size == 0:
            return []
        if _unpacker(path):
            return [Piece(path, path.stat().st_size // _PACKED_ROW_BYTES)]
        reader = _reader(path)
        spans = _module(reader).spans(path, request)
        return [Piece(path, span.expected_rows, span, reader) for span in spans]


def read(piece: Piece, request: Request, scratch: Path | None) -> Iterator[Block]:
    with _blaming(piece.path):
        if piece.span:
            yield from _module(piece.reader).read(piece.path, request, piece.span)
            return
        with _unpacked(piece.path, scratch) as plain:
            reader = _module(_reader(plain))
            for span in list(reader.spans(plain, request)):
                yield from reader.read(plain, request, span)


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file, unpacked if it is compressed."""
    with _blaming(path):
        unpacker = _unpacker(path)
        with unpacker(path) if unpacker else path.open("rb") as stream:
            return stream.read(count)
