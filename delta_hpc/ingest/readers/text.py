"""Text tables. A span is a range of bytes, and owns the lines that start in it.

Every column is read as text, so that an ID never passes through a float.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers.common import Request, Span, require_columns

FROM_TEXT = {b"from": b"text"}  # schema metadata: digits in these columns may be integers
SPAN_BYTES = 2**25
MAX_LINE_BYTES = 2**20
_NUMBER = re.compile(r"[+-]?\.?\d[\d.:eE+-]*")
_NO_DATA = re.compile(rb"\n[ \t]*(#[^\n]*)?(?=\n)")


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    data_start: int


def _fields(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line.rstrip("\r\n")
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]


def _header(path: Path) -> _Header | None:
    """The first line with content, or, if that holds numbers, a comment above it."""
    comments: list[str] = []
    with path.open("rb") as stream:
        while raw := stream.readline(MAX_LINE_BYTES):
            line = raw.decode("utf-8-sig", "replace")
            if len(raw) == MAX_LINE_BYTES or "\0" in line or "\r" in line.rstrip("\r\n"):
                raise InputError(
                    "it is not FITS, Parquet, HDF5 or UTF-8 text with lines under 1 MiB that "
                    "end in LF or CRLF. Save it as one of those."
                )
            if line.lstrip().startswith("#"):
                comments = [line.lstrip().lstrip("#"), *comments[:100]]
            elif line.strip(" ,;\t\r\n"):
                delimiter = max("\t,;|", key=line.count)
                delimiter = delimiter if delimiter in line else " "
                fields = _fields(line, delimiter)
                if sum(bool(_NUMBER.fullmatch(field)) for field in fields) < 2:
                    return _Header(fields, delimiter, stream.tell())
                for comment in comments:
                    for names in _fields(comment, delimiter), _fields(comment, " "):
                        if len(names) == len(fields):
                            return _Header(names, delimiter, stream.tell() - len(raw))
                raise InputError(f"no line of column names comes before {line.strip()[:60]!r}.")
    return None


def describe(path: Path) -> dict[str, list[str]]:
    header = _header(path)
    return {"": header.names} if header else {}


def spans(path: Path, request: Request) -> list[Span]:
    header = _header(path)
    if header is None:
        return []
    require_columns(request.columns, header.names)
    size_bytes = path.stat().st_size
    edges = [*range(header.data_start, size_bytes, SPAN_BYTES), size_bytes]
    return [(a, b, (b - a) // (8 * len(header.names))) for a, b in pairwise(edges)]


def _single_spaces(text: bytes) -> bytes:
    codes = np.frombuffer(text.replace(b"\t", b" "), np.uint8)
    repeated = (codes[1:] == 32) & ((codes[:-1] == 32) | (codes[:-1] == 10))
    return b"\n" + codes[1:][~repeated].tobytes().replace(b" \n", b"\n")


def read(path: Path, request: Request, start: int, stop: int) -> Iterator[pa.Table]:
    header = _header(path)
    if header is None:
        return
    with path.open("rb") as stream:
        stream.seek(start - 1)
        stream.readline()
        if stream.tell() >= stop:
            return
        text = stream.read(stop - 1 - stream.tell()) + stream.readline()
    text = _NO_DATA.sub(b"", b"\n" + text.replace(b"\r\n", b"\n") + b"\n")
    if header.delimiter == " ":
        text = _single_spaces(text)
    numbers = [str(header.names.index(n)) for n in require_columns(request.columns, header.names)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(len(header.names))], use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=b'"' in text),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(numbers, pa.string()),
                include_columns=list(dict.fromkeys(numbers)),
            ),
        )
    except pa.ArrowInvalid as error:
        cause = re.sub(r"CSV parse error: (Row #\d+: )?", "", str(error))[:300]
        raise InputError(
            f"a line cannot be read with {header.delimiter!r} between fields ({cause}). "
            "If the file is truncated, fetch it again; otherwise mend that line."
        ) from error
    yield pa.table([table[n] for n in numbers], names=request.columns, metadata=FROM_TEXT)
