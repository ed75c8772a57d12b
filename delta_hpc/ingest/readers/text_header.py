"""Where a delimited text file names its columns, and where its rows begin."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from delta_hpc.errors import InputError
from delta_hpc.ingest import units
from delta_hpc.ingest.readers.common import NotATable, astropy_units
from delta_hpc.ingest.readers.names import MAX_COLUMNS, count_found

MAX_LINE_BYTES = 2**20
SPACES = " "  # as a delimiter: any run of spaces and tabs
_MAX_TITLE_LINES = 30
_MAX_COMMENTS = 100_000
_NUMBER = re.compile(r"[+-]?\.?\d[\d.:eEdD+-]*")
_RULE = re.compile(r":?[-=]+:?|\d*[NS]")  # under the names in VizieR's tables, Markdown and RDB


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    data_start: int  # in bytes
    line: str  # that holds the names
    units: dict[str, str] = field(default_factory=dict)


class _Line(NamedTuple):
    text: str
    end: int  # in bytes

    @property
    def is_comment(self) -> bool:
        return self.text.lstrip().startswith("#")

    @property
    def content(self) -> str:
        return self.text.lstrip().lstrip("#") if self.is_comment else self.text


def line_too_long(number: int) -> InputError:
    kind = NotATable if number == 1 else InputError  # JSON, for one, is a single line
    return kind(
        f"line {number:,} is longer than {MAX_LINE_BYTES // 2**20} MiB, which is the limit. "
        "Leave out the long column, or save the table as FITS or Parquet."
    )


@lru_cache(maxsize=16)  # the files of one survey have the same header
def split(line: str, delimiter: str) -> tuple[str, ...]:
    line = " ".join(line.split()) if delimiter == SPACES else line
    fields = line.split(delimiter)
    if '"' in line and len(fields) <= MAX_COLUMNS:
        line = re.sub(f'(^|[{delimiter}]) +"', r'\1"', line)
        try:
            row = pyarrow.csv.read_csv(
                pa.BufferReader(f"{line}\n".encode()),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=4 * MAX_LINE_BYTES),
                pyarrow.csv.ParseOptions(delimiter=delimiter),
            )
            fields = row.column_names
        except pa.ArrowInvalid:  # a quote is left open, which is reported when rows are read
            pass
    return tuple(text.strip() for text in fields)


def looks_like_row(fields: tuple[str, ...]) -> bool:
    return sum(1 for text in fields if _NUMBER.fullmatch(text)) >= 2


def _delimiters(line: str) -> list[str]:
    """The likely delimiters of a line, the likeliest first."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    present = sorted(
        (mark for mark in "\t,;|" if mark in unquoted), key=unquoted.count, reverse=True
    )
    return [*present, SPACES]


def _lines(path: Path, start: int = 0) -> Iterator[_Line]:
    """The lines that are not blank."""
    with path.open("rb") as stream:
        stream.seek(start)
        while raw := stream.readline(MAX_LINE_BYTES + 1):
            text = raw.decode("utf-8-sig", "replace").rstrip("\r\n")
            if "\0" in text or "\r" in text:
                raise NotATable(
                    "it is not FITS, Parquet, HDF5 or UTF-8 text with lines that end in LF or "
                    "CRLF. Save it as one of those."
                )
            if len(raw) > MAX_LINE_BYTES:
                raise line_too_long(line_number(path, stream.tell() - len(raw)))
            if text.strip(" ,;\t"):
                yield _Line(text, stream.tell())


def line_number(path: Path, offset_bytes: int) -> int:
    """Of the line that holds this byte, from 1."""
    number = 1
    with path.open("rb") as stream:
        while block := stream.read(min(2**24, offset_bytes - stream.tell())):
            number += block.count(b"\n")
    return number


def _may_be_names(fields: tuple[str, ...], wanted: tuple[str, ...]) -> bool:
    """Some names may be numbers, as the bands 3.6 and 4.5 are, if others are the wanted ones."""
    known = {text.lower() for text in fields} & {name.lower() for name in wanted}
    return len(known) >= 2 or not looks_like_row(fields)


def _from_comments(comments: list[_Line], row: _Line, wanted: tuple[str, ...]) -> Iterator[Header]:
    """Each comment that has a name for every field of the first row, the nearest first."""
    for delimiter in _delimiters(row.text):
        count = len(split(row.text, delimiter))
        for comment in reversed(comments):
            content = re.sub(r"^\s*\w+: ", "", comment.content)  # as in "columns: ra dec"
            for between in dict.fromkeys([delimiter, SPACES, ","]):
                names = split(content, between)
                if len(names) == count and _may_be_names(names, wanted):
                    yield Header(names, delimiter, comment.end, comment.text)


def _candidates(path: Path, wanted: tuple[str, ...]) -> Iterator[Header]:
    """The lines that may hold the names: titles and comments stand among them."""
    comments: list[_Line] = []
    others: list[_Line] = []
    for line in islice(_lines(path), _MAX_COMMENTS):
        if line.is_comment:
            comments.append(line)
            continue
        delimiters = _delimiters(line.text)
        if _may_be_names(split(line.text, delimiters[0]), wanted):
            for delimiter in delimiters:
                names = split(line.text, delimiter)
                above = [split(other.text, delimiter) for other in others]
                if not any(len(row) == len(names) and looks_like_row(row) for row in above):
                    yield Header(names, delimiter, line.end, line.text)
        if not others:
            yield from _from_comments(comments, line, wanted)
        others.append(line)
        if len(others) > _MAX_TITLE_LINES:
            return


def _with_units(path: Path, header: Header) -> Header:
    """Take in a line of units and a rule of dashes, where they follow the names."""
    if header.data_start > len(header.line.encode()) + 1:  # there are lines above it
        above: list[str] = []
        for line in _lines(path):
            if not line.is_comment or not (above or line.text.startswith("# %ECSV")):
                break
            above.append(line.text[2:])
        if above:
            return replace(header, units=astropy_units("\n".join(above[1:]).encode()))
    for line in islice(_lines(path, header.data_start), 2):
        fields = split(line.content, header.delimiter)
        if line.is_comment and len(fields) != len(header.names):
            fields = split(line.content, SPACES)
        if len(fields) != len(header.names) or any(map(_NUMBER.fullmatch, fields)):
            break
        if any(map(units.is_unit, fields)):
            header = replace(header, units=dict(zip(header.names, fields)), data_start=line.end)
        elif all(_RULE.fullmatch(text) for text, name in zip(fields, header.names) if name):
            return replace(header, data_start=line.end)
    return header


def unnamed_fields(path: Path) -> int:
    """The number of fields, if the file begins with a row and not with names; otherwise 0."""
    try:
        first = next(_lines(path), None)
    except InputError:
        return 0
    if first is None or first.is_comment:
        return 0
    fields = split(first.text, _delimiters(first.text)[0])
    return len(fields) if looks_like_row(fields) else 0


def find_header(path: Path, wanted: tuple[str, ...]) -> Header | None:
    """The line that names most of the `wanted` columns. None if the file has no rows or names."""
    best, most = None, -1
    for candidate in _candidates(path, wanted):
        found = count_found(wanted, candidate.names)
        if found > most:
            best, most = candidate, found
        if found == len(wanted):
            break
    if most < len(wanted):
        rows = (line for line in _lines(path) if not line.is_comment)
        first = next(rows, None)
        if first is None:
            return None
        if best is None or (most == 0 and looks_like_row(split(first.text, best.delimiter))):
            raise NotATable(
                f"no line of column names comes before {first.text.strip()[:60]!r}. "
                "Add one, with a name for each field."
            )
    return _with_units(path, best) if best else None
