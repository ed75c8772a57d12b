"""Parquet files. A span is a range of row groups."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.ingest.readers.common import Request, Span, require_columns


def describe(path: Path) -> dict[str, list[str]]:
    return {"": pq.read_schema(path).names}


def spans(path: Path, request: Request) -> list[Span]:
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows == 0:
            return []
        require_columns(request.columns, file.schema_arrow.names)
        groups = range(file.num_row_groups)
        found: list[Span] = []
        for group, rows in enumerate(file.metadata.row_group(g).num_rows for g in groups):
            if found and found[-1][2] + rows <= request.batch_rows:
                found[-1] = found[-1][0], group + 1, found[-1][2] + rows
            else:
                found.append((group, group + 1, rows))
        return found


def read(path: Path, request: Request, start: int, stop: int) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        names = require_columns(request.columns, file.schema_arrow.names)
        groups, unique = range(start, stop), list(dict.fromkeys(names))
        for batch in file.iter_batches(request.batch_rows, groups, unique, use_threads=False):
            yield pa.table([batch[name] for name in names], names=request.columns)
