"""Finding galaxies by their IDs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.errors import InputError


def rows_with_ids(catalog: Columns, wanted: list[str], key: str) -> np.ndarray:
    """The sorted rows whose IDs, written as text, are `wanted` by the config's `key`."""
    found = []
    for chunk in range(catalog.chunks):
        ids = pa.array(catalog.chunk(Column.ID, chunk).tolist()).cast(pa.string())
        chosen = pc.is_in(ids, pa.array(wanted)).to_numpy(zero_copy_only=False)
        if Column.IS_TARGET in catalog:
            chosen = chosen & catalog.chunk(Column.IS_TARGET, chunk)
        found.append(catalog.rows_of_chunk(chunk)[chosen])
    rows = np.concatenate(found)
    if unknown := set(wanted) - set(map(str, catalog.take(Column.ID, rows).tolist())):
        raise InputError(f"{key}: no kept galaxy has the IDs {sorted(unknown)[:5]}.")
    return rows
