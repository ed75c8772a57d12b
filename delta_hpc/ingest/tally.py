"""Counts and ranges gathered from each batch, and judged once all files are read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# A few wild values are failed measurements. More than this share is a wrong column or unit.
WILD_SHARE = 0.2


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    ranges: dict[str, list[float]] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def total(cls, tallies: Iterable[dict[str, Any]]) -> "Tally":
        """From `vars` of each."""
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def count(self, name: str, rows: np.ndarray | int) -> None:
        self.counts[name] += rows if isinstance(rows, int) else int(np.count_nonzero(rows))

    def observe(self, name: str, values: np.ndarray) -> None:
        """Count the finite values, and widen their range."""
        finite = np.isfinite(values)
        if not finite.all():
            values = values[finite]
        if len(values):
            self.counts[name] += len(values)
            self._widen(name, float(values.min()), float(values.max()))

    def note(self, name: str, labels: list[str]) -> None:
        self.labels[name] = sorted({*self.labels.get(name, []), *labels})

    def _widen(self, name: str, low: float, high: float) -> None:
        known = self.ranges.get(name, [low, high])
        self.ranges[name] = [min(low, known[0]), max(high, known[1])]

    def add(self, other: dict[str, Any]) -> None:
        """Merge in `vars` of another tally."""
        self.counts.update(other["counts"])
        for name, (low, high) in other["ranges"].items():
            self._widen(name, low, high)
        for name, labels in other["labels"].items():
            self.note(name, labels)
        for name, total in other["sums"].items():
            self.sums[name] += total

    def under(self, prefix: str) -> dict[str, int]:
        """The non-zero counts whose names start with `prefix`."""
        return {
            name.removeprefix(prefix): count
            for name, count in self.counts.items()
            if name.startswith(prefix) and count
        }
