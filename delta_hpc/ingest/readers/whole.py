"""The formats of archives and of astronomy's own programs. astropy reads them, each file whole."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError
from delta_hpc.ingest.locate import cds_readme
from delta_hpc.ingest.readers import names
from delta_hpc.ingest.readers.common import Block, Description, Request, Span, to_arrow

MAX_WHOLE_BYTES = 2**27
START_BYTES = 2**18  # as much of a file as is searched for the mark of a format
_TYPICAL_ROW_BYTES = 100
# astropy's own guess is not used: it takes a file that it cannot parse for another format, and
# then returns fewer rows or other columns.
_MARKS = {
    "votable": rb"\A\s*<(?s:.{0,4000}?)\bVOTABLE\b",
    "tdat": rb"\A(?:[#/].*\n|\s*\n)*+<HEADER>",
    "ecsv": rb"\A# %ECSV.*\n(?:#.*\n)*?#.*\bsubtype:",  # with vectors; others are plain text
    "mrt": rb"(?im)^Byte-by-byte Description of file",
    "ipac": rb"\A(?:\\.*\n|\s*\n)*+(?:\|.*\|\s*\n){1,4}+[^|]",
    "daophot": rb"\A(?:#K .*\n)+(?:#.*\n)*?#N ",
    "sextractor": rb"\A#\s+1 +\w.*\n(?:#\s+\d+ +\w.*\n)++(?:\Z|(?:[^\n,]*?(?<!\S)[-+.\d]\S*+){2})",
    "aastex": rb"(?m)^\s*\\begin\{deluxetable",
    "latex": rb"(?m)^\s*\\begin\{tabular",
    "rst": rb"\A\s*=+(?: +=+)+ *\r?\n",
    "fixed_width_two_line": rb"\A(?:#.*\n|\s*\n)*+[^\t,;|\n]+\n *-+(?: +-+)+ *\r?\n(?=.*\d)",
}
_FIXED_WIDTH = ("ipac", "mrt", "cds", "fixed_width_two_line")
_WITHOUT_TYPES = ("sextractor", "aastex", "latex", "rst", "fixed_width_two_line")
# astropy needs ten times a file's size in memory, and holds Python's lock while it reads.
_ONE_AT_A_TIME = threading.Lock()


def _line_beside_the_rule(lines: list[str]) -> int | None:
    """The number of the first line with text outside the dashes, which astropy would cut off."""
    rule = next((line.rstrip() for line in lines if re.fullmatch(r" *-+( +-+)+\s*", line)), "")
    within = re.compile(rule.replace("-", "."))
    for number, line in enumerate(lines, 1):
        is_comment = line.lstrip().startswith("#")
        if not is_comment and not within.fullmatch(line.rstrip().ljust(len(rule))):
            return number
    return None


def format_of(start: bytes) -> str | None:
    """astropy's name for the format of a file that starts so; None for plain delimited text."""
    start = start.removeprefix(b"\xef\xbb\xbf")
    name = next((name for name, mark in _MARKS.items() if re.search(mark, start)), None)
    if name == "fixed_width_two_line":
        lines = start.decode(errors="replace").split("\n")
        if _line_beside_the_rule(lines):  # the rule is an ornament, and spaces part the fields
            return None
    return name


def _format(path: Path) -> str:
    with path.open("rb") as stream:
        name = format_of(stream.read(START_BYTES)) or "cds"
    size_bytes = path.stat().st_size
    if size_bytes > MAX_WHOLE_BYTES:
        raise InputError(
            f"a table in the format {name!r} can only be read whole. This one has "
            f"{size_bytes / 2**20:,.0f} MiB, and the limit is {MAX_WHOLE_BYTES // 2**20} MiB. "
            "Save it as FITS, Parquet or CSV, or split it into several files."
        )
    return name


def _read_votable(content: bytes) -> dict[str, Any]:
    from astropy.io import votable

    if re.search(rb"<(?:\w+:)?STREAM[^>]*\bhref", content):  # astropy would fetch it
        raise InputError("this VOTable only links to its rows. Download the table itself.")
    tables = list(votable.parse(io.BytesIO(content), verify="ignore").iter_tables())
    labels = [table.name for table in tables]
    return {
        table.name if table.name and labels.count(table.name) == 1 else str(number): table.to_table(
            use_names_over_ids=True
        )
        for number, table in enumerate(tables, 1)
    }


def _read_text(path: Path, name: str) -> dict[str, Any]:
    from astropy.io import ascii
    from astropy.table import represent_mixins_as_columns

    options: dict[str, Any] = {"format": name, "guess": False}
    if name in _WITHOUT_TYPES:
        options["converters"] = {"*": str}  # or the ID 007 would become 7
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = text.rstrip("\n").split("\n")
    # In columns of fixed width, a row that is cut short would pass for one with blanks.
    unfinished = (
        not text.endswith("\n") and len(lines) > 1 and len(lines[-1]) < len(lines[-2].rstrip())
    )
    if name in _FIXED_WIDTH and unfinished:
        raise EOFError("its last line is short, and does not end")
    if name == "fixed_width_two_line" and (number := _line_beside_the_rule(lines)):
        raise InputError(
            f"line {number:,} does not keep to the columns that the rule of dashes marks. Remove "
            "the rule, and the fields are read between spaces."
        )
    if len(re.findall(r"(?m)^\s*\\begin\{(?:tabular|deluxetable)", text)) > 1:
        raise InputError("it holds several LaTeX tables. Save each in a file of its own.")
    del text
    if name == "cds":  # astropy finds the file's section of the ReadMe by its name
        return {"": ascii.read(str(path), readme=str(cds_readme(path)), **options)}
    return {"": represent_mixins_as_columns(ascii.read(lines, **options))}


def _tables(path: Path, name: str) -> dict[str, Any]:
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of units that astropy does not know, and the like
        try:
            return _read_votable(path.read_bytes()) if name == "votable" else _read_text(path, name)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # astropy's readers raise errors of many kinds
            detail = " ".join(str(error).split())[:300]
            raise InputError(
                f"astropy cannot read it in the format {name!r}: {detail}. If it is truncated, "
                "fetch it again; otherwise save it as FITS, Parquet or CSV."
            ) from error


def describe(path: Path, request: Request) -> Description:
    return {
        label: {name: str(table[name].unit or "") for name in table.colnames}
        for label, table in _tables(path, _format(path)).items()
    }


def spans(path: Path, request: Request) -> Iterator[Span]:
    yield Span(0, 1, path.stat().st_size // _TYPICAL_ROW_BYTES, _format(path))


def _chosen(tables: dict[str, Any], request: Request) -> Any:
    if request.table in tables:
        return tables[request.table]
    if not tables or (request.table and len(tables) > 1):
        raise InputError(f"there is no table {request.table or ''}. Its tables: {list(tables)}.")
    complete = names.complete_tables({k: t.colnames for k, t in tables.items()}, request.columns)
    if len(complete) > 1:
        raise names.several_tables(complete)
    return tables[complete[0]] if complete else next(iter(tables.values()))


def _element(name: str, column: Any, steps: tuple[int | str, ...]) -> pa.Array:
    values, missing = np.asarray(np.ma.getdata(column)), np.ma.getmaskarray(column)
    if values.dtype.kind == "O":  # text or arrays of variable length
        cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in values]
        return names.arrow_element(name, pa.array(cells, mask=missing), steps)
    return to_arrow(
        name, names.numpy_element(name, values, steps), names.numpy_element(name, missing, steps)
    )


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    table = _chosen(_tables(path, span.layout), request)
    columns, units = {}, {}
    for name, place in names.require_places(request.columns, tuple(table.colnames)).items():
        array, *mask = (_element(name, table[column], place.steps) for column in place.columns)
        columns[name] = names.masked(array, mask[0]) if mask else array
        units[name] = str(table[place.column].unit or "")
    yield Block(pa.table(columns), units, from_text=span.layout in _WITHOUT_TYPES)
