"""The one meaning of "missing": null, masked, blank, NaN, infinite, huge or a sentinel."""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.ingest.tally import Tally

BLANK_WORDS = scientific(
    ["", "--", "---", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "nan", "NaN"]
)
# These are missing where a number should stand. In a column of text, "-" may be a class.
NO_NUMBER = scientific(r"(?i)^(-+|\.+|\*+|\?|indef|none|null|n/?a|\\n)$")
SENTINELS = scientific(
    [
        -99,
        -99.9,
        -99.99,
        -99.999,
        -999,
        -999.9,
        -9999,
        -99999,
        -999999,
        999,
        999.9,
        9999,
        99999,
        999999,
    ]
)
HUGE = scientific(1e19)
# A sentinel lies apart from a column's other values if the gap is this many of their mean gaps.
PLACEHOLDER_GAPS = scientific(20)

_SENTINELS = np.array(SENTINELS, np.float32)
# Few values lie beyond these, so only those are compared with each sentinel.
_LOWEST_POSITIVE, _HIGHEST_NEGATIVE = 998, -98
_SEEN, _ORDINARY = "sentinels in ", "ordinary values in "


def is_sentinel(values: np.ndarray) -> np.ndarray:
    """The -99 or 9999 that surveys write for 'none', in single or double precision."""
    found = np.zeros(len(values), bool)
    large = np.flatnonzero((values >= _LOWEST_POSITIVE) | (values <= _HIGHEST_NEGATIVE))
    with np.errstate(over="ignore"):
        found[large] = np.isin(values[large].astype(np.float32), _SENTINELS)
    return found


def is_number(values: np.ndarray) -> np.ndarray:
    """False for NaN, infinities and the 1e20 or 3e38 that stand for them."""
    with np.errstate(over="ignore"):  # in half precision, HUGE is infinite
        return np.abs(values) < HUGE


def as_nan(values: np.ndarray) -> np.ndarray:
    """NaN wherever a value is missing."""
    large = np.flatnonzero((values >= _LOWEST_POSITIVE) | (values <= _HIGHEST_NEGATIVE))
    suspects = values[large]
    absent = large[is_sentinel(suspects) | ~is_number(suspects)]
    if len(absent) == 0:
        return values
    values = values.copy()
    values[absent] = np.nan
    return values


class Placeholders:
    """The sentinels of columns in which 999 may well be a value: coordinates, counts and flags.

    There a sentinel is missing only if it lies apart from all the other values. That is known
    once every file has been read, and the files are then read again.
    """

    def __init__(self, known: dict[str, list[float]], tally: Tally) -> None:
        self.known = known
        self.tally = tally

    def find(self, column: str, values: np.ndarray, present: np.ndarray) -> np.ndarray:
        """True where the value is known to be a placeholder."""
        suspect = is_sentinel(values) & present
        ordinary = present & ~suspect
        self.tally.observe(_ORDINARY + column, values if ordinary.all() else values[ordinary])
        if not suspect.any():
            return suspect
        suspects = values[suspect].astype(np.float32)
        self.tally.note(_SEEN + column, [str(value) for value in np.unique(suspects)])
        suspect[suspect] = np.isin(suspects, np.array(self.known.get(column, []), np.float32))
        return suspect


def placeholders(tally: Tally) -> dict[str, list[float]]:
    """By column, the sentinels that lie apart from its other values."""
    found = {}
    for name, seen in tally.labels.items():
        if not name.startswith(_SEEN):
            continue
        column = name.removeprefix(_SEEN)
        if _ORDINARY + column not in tally.ranges:
            continue
        low, high = tally.ranges[_ORDINARY + column]
        mean_gap = (high - low) / tally.counts[_ORDINARY + column]
        margin = max(1.0, 0.01 * (high - low), min(PLACEHOLDER_GAPS * mean_gap, high - low))
        if apart := [v for v in map(float, seen) if not low - margin <= v <= high + margin]:
            found[column] = apart
    return found
