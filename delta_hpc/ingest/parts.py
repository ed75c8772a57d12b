"""The cleaned catalog as it lies in the work folder, before it is sorted."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from delta_hpc.ingest import runs


@dataclass(frozen=True)
class Parts:
    paths: list[Path]
    serials: list[runs.KeyRange]
    id_type: str
    repeated: list[Path] = field(default_factory=list)  # runs of the serials to leave out

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, part: int) -> pa.Table:
        table = runs.read(self.paths[part])
        if not self.repeated:
            return table
        repeated = runs.column(runs.read_range(self.repeated, self.serials[part]), "serial")
        return table.filter(np.isin(runs.column(table, "serial"), repeated, invert=True))
