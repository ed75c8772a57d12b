"""FITS tables. A span is a range of rows.

cfitsio reads the headers. The rows are read as bytes, a few at a time, and only the columns that
are needed are decoded, by the rules of section 7 of the FITS standard.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import fitsio
import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError
from delta_hpc.ingest import values
from delta_hpc.ingest.readers import names
from delta_hpc.ingest.readers.common import Block, Description, Request, Span, row_spans, to_arrow

_ROW_KEY = "TARGETID"  # DESI spreads one row over several extensions, and repeats this in each
_READ_BYTES = 2**23
_FORM = re.compile(r"\s*(\d*)([LXBIJKAEDCMPQ])")
_TYPES = {
    "L": "S1",
    "X": "u1",
    "A": "S1",  # truth values, bits, characters
    "B": "u1",
    "I": ">i2",
    "J": ">i4",
    "K": ">i8",
    "E": ">f4",
    "D": ">f8",
    "C": ">c8",
    "M": ">c16",
    "P": "V8",
    "Q": "V16",  # pointers to arrays of variable length
}


class _Column(NamedTuple):
    name: str
    code: str  # a key of _TYPES, or "text" in an ASCII table
    repeat: int
    offset_bytes: int
    dimensions: str
    scale: float
    zero: float
    null: int | str | None
    unit: str

    def stored(self, rows: np.ndarray) -> np.ndarray:
        """[n, ...]: this column within [n, row bytes], before any scaling."""
        cells = rows[:, self.offset_bytes : self.offset_bytes + _width(self.code, self.repeat)]
        # TDIM lists the fastest axis first.
        shape = [int(length) for length in re.findall(r"\d+", self.dimensions)][::-1]
        if self.code in ("A", "text"):
            if self.repeat == 0:
                return np.zeros(len(rows), "S1")
            cells = cells.view(f"S{shape.pop() if shape else self.repeat}")
        elif self.code == "X":
            cells = np.unpackbits(cells, axis=1, count=self.repeat).view(bool)
        else:
            cells = cells.view(_TYPES[self.code])
        if shape and np.prod(shape) <= cells.shape[1]:
            return cells[:, : np.prod(shape)].reshape(len(rows), *shape)
        return cells[:, 0] if cells.shape[1] == 1 else cells


@dataclass(frozen=True)
class _Table:
    number: int
    name: str
    rows: int
    row_bytes: int
    data_start: int
    header: dict[str, Any]

    @property
    def column_names(self) -> tuple[str, ...]:
        numbers = range(1, self.header["TFIELDS"] + 1)
        return tuple(str(self.header.get(f"TTYPE{n}", f"col{n}")).strip() for n in numbers)

    def columns(self, wanted: set[str]) -> dict[str, _Column]:
        header, numbers = self.header, range(1, self.header["TFIELDS"] + 1)
        forms = [header[f"TFORM{n}"].upper() for n in numbers]
        if header["XTENSION"].strip() == "TABLE":
            kinds = [("text", int(re.findall(r"\d+", form)[0])) for form in forms]
            offsets = [header[f"TBCOL{n}"] - 1 for n in numbers]
        else:
            parsed = [_FORM.findall(form)[0] for form in forms]
            kinds = [(code, int(repeat or 1)) for repeat, code in parsed]
            offsets = list(accumulate((_width(*kind) for kind in kinds), initial=0))
        return {
            name: _Column(
                name,
                *kind,
                offset_bytes=offset,
                dimensions=header.get(f"TDIM{n}") or "",
                scale=_number(header, f"TSCAL{n}", 1),
                zero=_number(header, f"TZERO{n}", 0),
                null=header.get(f"TNULL{n}"),
                unit=str(header.get(f"TUNIT{n}") or "").strip(),
            )
            for n, name, kind, offset in zip(numbers, self.column_names, kinds, offsets)
            if name in wanted
        }


class _Source(NamedTuple):
    """What is read from one extension."""

    number: int
    data_start: int
    row_bytes: int
    places: dict[str, names.Place]
    columns: dict[str, _Column]


def _width(code: str, repeat: int) -> int:
    if code == "X":
        return -(-repeat // 8)
    return repeat if code == "text" else repeat * np.dtype(_TYPES[code]).itemsize


def _number(header: dict[str, Any], key: str, default: int) -> float:
    value = header.get(key)
    if value is None or value == "":
        return default
    try:
        return value if isinstance(value, int) else float(str(value).upper().replace("D", "E"))
    except ValueError as error:
        raise InputError(f"its header gives {key} = {value!r}, which is not a number.") from error


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """By descriptor, because cfitsio reads brackets in a name as a filter expression."""
    with path.open("rb") as stream, fitsio.FITS(f"/dev/fd/{stream.fileno()}") as file:
        yield file


def _tables(path: Path) -> list[_Table]:
    tables = []
    size_bytes, end = path.stat().st_size, 0
    with _open(path) as file:
        for hdu in file:
            offsets = hdu.get_offsets()
            end = offsets["data_end"]
            if hdu.get_exttype() == "IMAGE_HDU":
                continue
            header = {card["name"]: card["value"] for card in hdu.read_header_list()}
            name = str(header.get("EXTNAME") or "").strip()
            rows, row_bytes, start = header["NAXIS2"], header["NAXIS1"], offsets["data_start"]
            if size_bytes < start + rows * row_bytes:
                raise EOFError(
                    f"it has {size_bytes:,} bytes, and its table needs {start + rows * row_bytes:,}"
                )
            tables.append(_Table(hdu.get_extnum(), name, rows, row_bytes, start, header))
    if size_bytes > end:  # cfitsio passes over an extension whose header is cut short
        with path.open("rb") as stream:
            stream.seek(end)
            if stream.read(8) == b"XTENSION":
                raise EOFError("the header of its last extension is incomplete")
    return tables


def _labelled(tables: list[_Table]) -> dict[str, _Table]:
    """By name, or by number where the name is missing or shared."""
    all_names = [table.name for table in tables]
    return {t.name if t.name and all_names.count(t.name) == 1 else str(t.number): t for t in tables}


def _source(table: _Table, wanted: tuple[str, ...]) -> _Source:
    if table.header.get("ZTABLE"):
        raise InputError(
            "it is a tile-compressed FITS table, which cannot be read. Unpack it first with "
            "`funpack FILE`, which comes with CFITSIO."
        )
    places = names.require_places(wanted, table.column_names)
    columns = table.columns({column for place in places.values() for column in place.columns})
    return _Source(table.number, table.data_start, table.row_bytes, places, columns)


def _side_by_side(tables: dict[str, _Table], request: Request) -> tuple[int, list[_Source]]:
    """The number of rows, and the sources, where no one extension has all the columns."""
    every_name = dict.fromkeys(name for table in tables.values() for name in table.column_names)
    wanted: dict[str, list[str]] = {}
    for column in request.columns:
        homes = [label for label, t in tables.items() if names.find_place(column, t.column_names)]
        if not homes:
            names.require_places((column,), tuple(every_name))
        wanted.setdefault(homes[0], []).append(column)
    lengths = {tables[label].rows for label in wanted}
    if len(lengths) > 1 or any(_ROW_KEY not in tables[label].column_names for label in wanted):
        raise InputError(
            f"the columns are spread over the tables {sorted(wanted)}, which are not matched "
            f"row by row on {_ROW_KEY}. Use the columns of one."
        )
    sources = [_source(tables[label], (*columns, _ROW_KEY)) for label, columns in wanted.items()]
    return lengths.pop(), sources


def describe(path: Path, request: Request) -> Description:
    return {
        label: {name: c.unit for name, c in table.columns(set(table.column_names)).items()}
        for label, table in _labelled(_tables(path)).items()
    }


def spans(path: Path, request: Request) -> Iterator[Span]:
    tables = every_table = _labelled(_tables(path))
    if tables and not any(table.rows for table in tables.values()):
        return
    if request.table is not None:
        asked = request.table.lower()
        tables = {
            label: t for label, t in tables.items() if asked in (t.name.lower(), str(t.number))
        }
    if not tables:
        known = ", ".join(every_table) or "none; it may be an image, or truncated"
        raise InputError(f"there is no table {request.table or ''}. Its tables: {known}.")
    column_names = {label: table.column_names for label, table in tables.items()}
    complete = names.complete_tables(column_names, request.columns)
    if not complete:
        rows, sources = _side_by_side(tables, request)
        yield from row_spans(rows, request, sources)
        return
    # Extensions of one name are one catalog: SExtractor writes one for each detector.
    name = tables[complete[0]].name
    if len(complete) > 1 and (not name or any(tables[label].name != name for label in complete)):
        raise names.several_tables(complete)
    for label, table in tables.items():
        if label in complete or (name and table.name == name and table.rows):
            yield from row_spans(table.rows, request, [_source(table, request.columns)])


def _decoded(name: str, column: _Column, stored: np.ndarray) -> pa.Array:
    """The physical values: stored * TSCAL + TZERO, and null where stored equals TNULL."""
    scaled = column.scale != 1 or column.zero != 0
    if column.code == "L":
        return to_arrow(name, stored == b"T", stored == b"")
    if stored.dtype.kind == "S":
        missing = None
        if column.code == "text" and column.null is not None:
            missing = np.strings.strip(stored) == str(column.null).strip().encode()
        text = to_arrow(name, stored, missing)
        if not scaled:
            return text
        stored = values.numbers(name, values.plain(text))
    integers = stored.dtype.kind in "iu"
    missing = stored == column.null if integers and isinstance(column.null, int) else None
    if not scaled:
        return to_arrow(name, stored, missing)
    size_bytes = stored.dtype.itemsize
    if stored.dtype.kind == "i" and column.scale == 1 and column.zero == 2 ** (8 * size_bytes - 1):
        # The standard's way to store unsigned integers. A float would lose the digits of an ID.
        unsigned = stored.astype(f"u{size_bytes}") + int(column.zero)
        if missing is not None:
            missing |= unsigned == column.null  # astropy writes TNULL with the offset added
        return to_arrow(name, unsigned, missing)
    if integers and column.scale == 1 and column.zero % 1 == 0 and abs(column.zero) < 2**62:
        return to_arrow(name, stored.astype(np.int64) + int(column.zero), missing)
    return to_arrow(name, stored.astype(np.float64) * column.scale + column.zero, missing)


def _variable_length(path: Path, source: _Source, name: str, span: Span) -> pa.Array:
    """Such arrays lie after the table, and cfitsio fetches them."""
    place = source.places[name]
    column = source.columns[place.column]
    if column.scale != 1 or column.zero != 0 or column.null is not None:
        raise InputError(
            f"the column {name!r} holds scaled or masked arrays of variable length, which cannot "
            "be read. Save the element that you need as a column of its own."
        )
    with _open(path) as file:
        rows = np.arange(span.start, span.stop)
        cells = file[source.number].read_column(place.column, rows=rows, vstorage="object")
    array = pa.array([cell if isinstance(cell, str) else cell.tolist() for cell in cells])
    return names.arrow_element(name, array, place.steps)


def _read_source(path: Path, source: _Source, span: Span) -> dict[str, pa.Array]:
    found, fixed = {}, {}
    for name, place in source.places.items():
        if source.columns[place.column].code in ("P", "Q"):
            found[name] = _variable_length(path, source, name, span)
        else:
            fixed[name] = place
    stored: dict[tuple[str, str], list[np.ndarray]] = {
        (name, column): [] for name, place in fixed.items() for column in place.columns
    }
    step = max(1, _READ_BYTES // source.row_bytes)
    with path.open("rb") as stream:
        stream.seek(source.data_start + span.start * source.row_bytes)
        for first in range(span.start, span.stop, step):
            rows = np.empty((min(step, span.stop - first), source.row_bytes), np.uint8)
            if stream.readinto(rows.data) < rows.nbytes:
                raise EOFError("it ends within its table")
            for (name, column), pieces in stored.items():
                cells = source.columns[column].stored(rows)
                element = names.numpy_element(name, cells, fixed[name].steps)
                pieces.append(element.astype(element.dtype.newbyteorder("=")))
    for name, place in fixed.items():
        array, *mask = (
            _decoded(name, source.columns[column], np.concatenate(stored.pop((name, column))))
            for column in place.columns
        )
        found[name] = names.masked(array, mask[0]) if mask else array
    return found


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    columns: dict[str, pa.Array] = {}
    units: dict[str, str] = {}
    for source in span.layout:
        found = _read_source(path, source, span)
        if _ROW_KEY in columns and found[_ROW_KEY] != columns[_ROW_KEY]:
            raise InputError(f"its tables list {_ROW_KEY} in different orders. Use only one.")
        columns |= found
        units |= {name: source.columns[place.column].unit for name, place in source.places.items()}
    in_ascii = any(column.code == "text" for column in span.layout[0].columns.values())
    yield Block(pa.table({name: columns[name] for name in request.columns}), units, in_ascii)
