"""Parquet files. A span is a range of row groups."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers import names
from delta_hpc.ingest.readers.common import Block, Description, Request, Span, astropy_units

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_VOTABLE_KEY = b"IVOA.VOTable-Parquet.content"
_NESTED_BATCH_ROWS = 2**14  # a row's vector may be long, and is read whole


def _partition(path: Path, schema: pa.Schema) -> dict[str, str | None]:
    """The columns that a Hive dataset keeps in its folders' names, such as `field=1`."""
    pairs = [folder.split("=", 1) for folder in path.parts[:-1] if "=" in folder]
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, value in pairs
        if names.find_column(unquote(key), schema.names) is None
    }


def _units(schema: pa.Schema) -> dict[str, str]:
    metadata, units = schema.metadata or {}, {}
    for field in schema:
        about = field.metadata or {}
        units[field.name] = about.get(b"unit", about.get(b"units", b"")).decode(errors="replace")
    if _VOTABLE_KEY in metadata:
        try:
            described = ElementTree.fromstring(metadata[_VOTABLE_KEY]).iterfind(".//{*}FIELD")
        except ElementTree.ParseError as error:
            raise InputError(f"the VOTable that describes it is damaged ({error}).") from error
        units |= {name: field.get("unit", "") for name, field in zip(schema.names, described)}
    if b"table_meta_yaml" in metadata:
        units |= astropy_units(metadata[b"table_meta_yaml"])
    return units


def describe(path: Path, request: Request) -> Description:
    schema = pq.read_schema(path)
    units = _units(schema)
    return {"": {name: units.get(name, "") for name in [*schema.names, *_partition(path, schema)]}}


def spans(path: Path, request: Request) -> Iterator[Span]:
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows == 0:
            return
        schema = file.schema_arrow
        names.require_places(request.columns, (*schema.names, *_partition(path, schema)))
        first = rows = 0
        for group in range(file.num_row_groups):
            group_rows = file.metadata.row_group(group).num_rows
            if rows and rows + group_rows > request.batch_rows:
                yield Span(first, group, rows)
                first, rows = group, 0
            rows += group_rows
        yield Span(first, file.num_row_groups, rows)


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        schema = file.schema_arrow
        partition = _partition(path, schema)
        places = names.require_places(request.columns, (*schema.names, *partition))
        stated = _units(schema)
        units = {name: stated.get(place.column, "") for name, place in places.items()}
        needed = {c for place in places.values() for c in place.columns} - set(partition)
        batch_rows = request.batch_rows
        if any(schema.field(column).type.num_fields for column in needed):
            batch_rows = min(batch_rows, _NESTED_BATCH_ROWS)
        groups = range(span.start, span.stop)
        for batch in file.iter_batches(batch_rows, groups, sorted(needed), use_threads=False):
            columns = {}
            for name, place in places.items():
                if place.column in partition:
                    value = pa.scalar(partition[place.column], pa.string())
                    columns[name] = pa.repeat(value, len(batch))
                    continue
                array, *mask = (
                    names.arrow_element(name, batch[c], place.steps) for c in place.columns
                )
                columns[name] = names.masked(array, mask[0]) if mask else array
            yield Block(pa.table(columns), units)
