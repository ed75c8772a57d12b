"""The rows of one block while they are cleaned."""

import numpy as np
import pyarrow as pa

from delta_hpc.ingest import missing, units, values
from delta_hpc.ingest.readers.common import Block
from delta_hpc.ingest.tally import Tally

DROPPED = "dropped: "  # and the reason


class Kept:
    """The rows that are still kept, with a count for each reason to drop one."""

    def __init__(
        self, block: Block, serials: np.ndarray, placeholders: dict[str, list[float]], tally: Tally
    ) -> None:
        self.block = block
        self.saved = {name: values.plain(block.table[name]) for name in block.table.column_names}
        self.cleaned: dict[str, np.ndarray | pa.Array] = {"serial": serials}
        self.placeholders = missing.Placeholders(placeholders, tally)
        self.tally = tally

    def __len__(self) -> int:
        return len(self.cleaned["serial"])

    def keep(self, tests: dict[str, np.ndarray]) -> None:
        """Drop the rows that fail a test, and count each under the first reason that applies."""
        kept = np.ones(len(self), bool)
        for reason, passed in tests.items():
            self.tally.count(DROPPED + reason, kept & ~passed)
            kept &= passed
        if not kept.all():
            mask = pa.array(kept)
            self.saved = {name: column.filter(mask) for name, column in self.saved.items()}
            self.cleaned = {name: np.asarray(column)[kept] for name, column in self.cleaned.items()}

    def numbers(self, column: str | None) -> np.ndarray:
        """Sentinels stay as they are."""
        return values.numbers(str(column), self.saved[str(column)])

    def measured(self, column: str | None) -> np.ndarray:
        """NaN for whatever is missing."""
        return missing.as_nan(self.numbers(column))

    def unit(self, column: str) -> str:
        """As the file spells it; empty if it states none."""
        return units.stated_unit(column, self.block.units.get(column, ""))
