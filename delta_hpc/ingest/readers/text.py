"""Delimited text. A span is a range of bytes, and owns the lines that start in it.

Every column is read as text, so that an ID never passes through a float.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers import names
from delta_hpc.ingest.readers.common import Block, Description, Request, Span
from delta_hpc.ingest.readers.text_header import (
    MAX_LINE_BYTES,
    SPACES,
    Header,
    find_header,
    line_number,
    line_too_long,
    looks_like_row,
    split,
)

SPAN_BYTES = 2**25
_TYPICAL_FIELD_BYTES = 8
_BLANK_OR_COMMENT = re.compile(rb"\n[ \t]*(#[^\n]*)?(?=\n)")
_SPACE, _TAB, _NEWLINE, _QUOTE = b' \t\n"'


def describe(path: Path, request: Request) -> Description:
    header = find_header(path, request.columns)
    return {"": {name: header.units.get(name, "") for name in header.names}} if header else {}


def spans(path: Path, request: Request) -> Iterator[Span]:
    header = find_header(path, request.columns)
    if header is None:
        return
    names.require_places(request.columns, header.names)
    size_bytes = path.stat().st_size
    for start in range(header.data_start, size_bytes, SPAN_BYTES):
        stop = min(start + SPAN_BYTES, size_bytes)
        yield Span(
            start, stop, (stop - start) // (_TYPICAL_FIELD_BYTES * len(header.names)), header
        )


def _own_lines(path: Path, span: Span) -> bytes:
    """The lines that start in the span, with a newline before the first and after the last."""
    with path.open("rb") as stream:
        stream.seek(span.start - 1)
        stream.readline(MAX_LINE_BYTES)  # the span before this one checks its length
        first = stream.tell()
        if first >= span.stop:
            return b"\n"
        text = stream.read(span.stop - 1 - first) + stream.readline(MAX_LINE_BYTES + 1)
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        last_newline = text.rfind(b"\n", start, start + MAX_LINE_BYTES)
        if last_newline < 0:
            raise line_too_long(line_number(path, first + start))
        start = last_newline + 1
    return b"\n" + text.replace(b"\r\n", b"\n") + b"\n"


def _without_comments(text: bytes, header: Header) -> tuple[bytes, int]:
    """The text without blank lines and comments, and how many of those look like rows."""
    commented_rows = 0

    def remove(found: re.Match[bytes]) -> bytes:
        nonlocal commented_rows
        if found[1]:
            line = found[1].decode(errors="replace")
            readings = [split(line, header.delimiter), split(line.lstrip("#"), header.delimiter)]
            if readings[1] != header.names and sorted(readings[1]) == sorted(header.names):
                raise InputError(
                    f"the line {line[:80]!r} names the columns again, in another order. If files "
                    "were joined, give them separately."
                )
            if any(len(row) == len(header.names) and looks_like_row(row) for row in readings):
                commented_rows += 1
        return b""

    text = _BLANK_OR_COMMENT.sub(remove, text)
    # Files that were joined with `cat` repeat their names.
    return text.replace(f"\n{header.line}\n".encode(), b"\n"), commented_rows


def _single_spaces(text: bytes) -> bytes:
    """One space between fields, and none at the ends of a line. Quoted text stays as it is."""
    codes = np.frombuffer(text, np.uint8)
    # The masks are as large as the text, so they are changed in place.
    blank = codes == _SPACE
    if b"\t" in text:
        blank |= codes == _TAB
    if b'"' in text:
        quoted = np.logical_xor.accumulate(codes == _QUOTE)
        if not quoted[codes == _NEWLINE].any():
            blank[quoted] = False
    if b"\t" in text:
        codes = np.where(blank, np.uint8(_SPACE), codes)
    after_blank = codes == _NEWLINE
    after_blank |= blank
    blank[1:] &= after_blank[:-1]
    del after_blank
    if blank.any():
        text = codes[np.logical_not(blank, out=blank)].tobytes()
    elif b"\t" in text:
        text = codes.tobytes()
    return text.replace(b" \n", b"\n")


def _at_line(path: Path, span: Span, line: bytes) -> str:
    """Words for a line of this span. It is found by its content, since blanks were taken out."""
    content = b"".join(line.split())
    shown = line.decode(errors="replace").strip()[:80]
    with path.open("rb") as stream:
        stream.seek(span.start)
        while stream.tell() < span.stop and (raw := stream.readline(MAX_LINE_BYTES)):
            if b"".join(raw.split()).startswith(content):
                return f"line {line_number(path, stream.tell() - 1):,} ({shown!r})"
    return f"the line {shown!r}"


def _check_quotes(path: Path, span: Span, text: bytes) -> None:
    """Refuse a quote that makes one field of several rows. A note over a few lines is fine."""
    header: Header = span.layout
    delimiter = header.delimiter.encode()
    for field in re.finditer(rb'(?<=[\n%s])"(?:[^"]++|"")*+"?' % delimiter, text):
        if b"\n" not in field[0]:
            continue
        start = text.rfind(b"\n", 0, field.start()) + 1
        lines = text[start : text.find(b"\n", field.end() - 1)].split(b"\n")
        rows = [line for line in lines if line.count(delimiter) >= len(header.names) - 1]
        if len(rows) > 1:
            raise InputError(
                f"{_at_line(path, span, lines[0])} opens a quote that it does not close, which "
                "would swallow the rows after it. Remove the quote, or close it."
            )


def _parse(path: Path, span: Span, text: bytes, wanted: list[str]) -> pa.Table:
    """The `wanted` columns, which are named by their numbers."""
    header: Header = span.layout
    has_quotes = b'"' in text
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(len(header.names))],
                use_threads=False,
                block_size=2 * MAX_LINE_BYTES,
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )
    except pa.ArrowInvalid as error:
        _check_quotes(path, span, text)
        if "UTF8" in str(error):
            raise InputError("it is not UTF-8 text. Save it as UTF-8.") from error
        ragged = re.search(r"got (\d+): (.*)", str(error))
        if ragged is None:
            raise
        line = ragged[2].removesuffix(" ...").encode()
        raise InputError(
            f"{_at_line(path, span, line)} has {ragged[1]} fields with {header.delimiter!r} "
            f"between them, but there are {len(header.names)} columns. If the file is truncated, "
            "fetch it again; otherwise mend that line."
        ) from error
    if has_quotes and len(table) != text.count(b"\n") - 1:
        _check_quotes(path, span, text)
    return table


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    header: Header = span.layout
    text, commented_rows = _without_comments(_own_lines(path, span), header)
    if header.delimiter == SPACES:
        text = _single_spaces(text)
    elif b'"' in text and f"{header.delimiter} " in header.line:
        # Arrow sees a quote only right after the delimiter.
        text = re.sub(rb'(?<=[\n%s]) +"' % header.delimiter.encode(), b'"', text)
    places = names.require_places(request.columns, header.names)
    numbers = {c: str(header.names.index(c)) for place in places.values() for c in place.columns}
    table = _parse(path, span, text, list(numbers.values()))
    del text
    columns = {}
    for name, place in places.items():
        names.element_index(name, place.steps, shape=())
        columns[name] = table[numbers[place.column]]
        if place.mask:
            mask = pc.utf8_trim_whitespace(table[numbers[place.mask]])
            columns[name] = names.masked(columns[name], mask)
    units = {name: header.units.get(place.column, "") for name, place in places.items()}
    yield Block(pa.table(columns), units, from_text=True, commented_rows=commented_rows)
