"""The pass over a source's files: jobs of about one batch each, read and cleaned."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from delta_hpc.config import Catalog, Shapes
from delta_hpc.errors import InputError
from delta_hpc.ingest import readers
from delta_hpc.ingest.clean import clean, needed_columns
from delta_hpc.ingest.readers import Piece
from delta_hpc.ingest.readers.common import Request
from delta_hpc.ingest.tally import Tally

# A row's serial is its piece's number, shifted by this, plus its place in the piece.
PIECE_SHIFT = 36
MAX_ROWS_READ = 50_000_000_000


@dataclass(frozen=True)
class Job:
    number: int
    pieces: list[tuple[int, Piece]]
    source: Catalog | Shapes
    request: Request

    def batches(self, tally: Tally, scratch: Path) -> Iterator[pa.Table]:
        """Cleaned rows in order of serial. Small files are joined."""
        waiting: list[pa.Table] = []
        for number, piece in self.pieces:
            rows = 0
            with readers.read(piece, self.request, scratch) as tables:
                for raw in tables:
                    table = clean(raw, self.source, (number << PIECE_SHIFT) + rows, tally)
                    rows += len(raw)
                    held = sum(map(len, waiting)) + len(table)
                    if waiting and (
                        held > self.request.batch_rows or table.schema != waiting[0].schema
                    ):
                        yield pa.concat_tables(waiting).combine_chunks()
                        waiting = []
                    waiting += [table] if len(table) else []
            tally.count(f"piece {number}", rows)
        if waiting:
            yield pa.concat_tables(waiting).combine_chunks()


def plan_jobs(
    source: Catalog | Shapes, files: list[Path], batch_rows: int
) -> tuple[list[Job], int]:
    """The jobs, and the number of empty files. Opens each file, so a missing column stops early."""
    request = Request(needed_columns(source), source.table, batch_rows)
    plans = [readers.plan(path, request) for path in files]
    pieces = [piece for plan in plans for piece in plan]
    if sum(piece.expected_rows for piece in pieces) > MAX_ROWS_READ:
        raise InputError(f"The files hold over {MAX_ROWS_READ:,} rows, which is the limit.")
    jobs: list[Job] = []
    rows = 0
    for number, piece in enumerate(pieces):
        rows += piece.expected_rows
        if not jobs or rows > batch_rows:
            jobs.append(Job(len(jobs), [], source, request))
            rows = piece.expected_rows
        jobs[-1].pieces.append((number, piece))
    return jobs, plans.count([])
