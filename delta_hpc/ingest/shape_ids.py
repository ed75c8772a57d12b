"""The ID that a matched shape has in its own survey.

The type that suits all the files is known only after the match, so until then an ID is text.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from delta_hpc.errors import InputError
from delta_hpc.ingest import ids, runs
from delta_hpc.ingest.scan import row_numbers

SHAPE_ID = "shape id"  # the column of a batch


def with_shape_ids(shapes: pa.Table) -> pa.Table:
    """Without `shapes.id`, the serial stands in until it can become a row number."""
    column = shapes["id" if "id" in shapes.column_names else "serial"]
    return shapes.append_column(SHAPE_ID, column)


def as_text(pairs: pa.Table) -> pa.Table:
    return runs.with_column(pairs, SHAPE_ID, pairs[SHAPE_ID].combine_chunks().cast(pa.string()))


@dataclass(frozen=True)
class ShapeIds:
    column: str | None  # `shapes.id`
    id_type: str
    first_rows: np.ndarray  # of each piece of the shape files

    def final(self, matched: pa.Table) -> pa.Table:
        if matched[SHAPE_ID].null_count:
            raise InputError(
                f"shapes.id: some matched shapes have no ID in the column {self.column!r}. Leave "
                "`id` out to get their row numbers, or cut them with shapes.where."
            )
        values = ids.cast(matched[SHAPE_ID], self.id_type)
        if not self.column:
            values = pa.array(row_numbers(values.to_numpy(), self.first_rows))
        return runs.with_column(matched, SHAPE_ID, values)
