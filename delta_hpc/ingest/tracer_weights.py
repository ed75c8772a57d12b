"""The weight of a galaxy as a neighbour, or of a random point."""

import math

import numpy as np
import pyarrow as pa

from delta_hpc.constants import scientific
from delta_hpc.errors import InputError
from delta_hpc.ingest import missing, runs
from delta_hpc.ingest.kept import DROPPED, Kept
from delta_hpc.ingest.tally import WILD_SHARE, Tally

TRACER_WEIGHT = "tracer weight"  # the column of a batch, in the unit of the files
NO_WEIGHT = "tracer weight missing or negative"
# Times the median. Weights for completeness stay far below it, and a placeholder of 999 does not.
HEAVIEST_TRACER = scientific(300)
_OCTAVE = "tracer weights below 2 to the power "


def clean_tracer_weight(rows: Kept, column: str) -> None:
    """A row without a weight is dropped: any value that stood in for it would be a guess."""
    weight = rows.cleaned[TRACER_WEIGHT] = rows.numbers(column) + 0.0  # no -0
    usable = missing.is_number(weight) & (weight >= 0)
    rows.keep({NO_WEIGHT: usable})
    rows.tally.observe(TRACER_WEIGHT, weight[usable])
    _, powers = np.frexp(weight[usable & (weight > 0)])
    lowest = int(powers.min(initial=0))
    for power, count in enumerate(np.bincount(powers - lowest).tolist(), lowest):
        if count:
            rows.tally.count(f"{_OCTAVE}{power}", count)


def check_tracer_weight(column: str, tally: Tally) -> None:
    unusable, usable = tally.counts[DROPPED + NO_WEIGHT], tally.counts[TRACER_WEIGHT]
    if unusable > WILD_SHARE * (unusable + usable):
        raise InputError(
            f"catalog.weight: the column {column!r} is missing or negative in {unusable:,} of "
            f"{unusable + usable:,} rows. Check the column, or cut those rows with `where`."
        )
    if not usable:
        return
    octaves = sorted((int(power), count) for power, count in tally.under(_OCTAVE).items())
    if not octaves:
        raise InputError(f"catalog.weight: the column {column!r} is 0 in every row.")
    powers, counts = np.array(octaves).T
    median = 2 ** (powers[counts.cumsum().searchsorted(counts.sum() / 2)] - 0.5)
    largest = tally.ranges[TRACER_WEIGHT][1]
    if largest > HEAVIEST_TRACER * median:
        raise InputError(
            f"catalog.weight: a few rows swamp the weights in the column {column!r}. The largest "
            f"is {largest:g} and the median about {median:.1g}; the limit is {HEAVIEST_TRACER} "
            "times the median. Cut placeholders with `where`, or cap the weights."
        )


def weights_of(table: pa.Table) -> np.ndarray:
    if TRACER_WEIGHT in table.column_names:
        return runs.column(table, TRACER_WEIGHT)
    return np.ones(len(table))


def steady(value: float) -> float:
    """Rounded to single precision, so that the order of a sum cannot show in a store's bytes."""
    fraction, power = math.frexp(value)
    return math.ldexp(float(np.float32(fraction)), power)
