"""What each row adds to the calibration of the shapes, in the three forms of `shape.response`."""

import numpy as np

from delta_hpc.config import BiasTable, HscResponse, HscSelection, Shape
from delta_hpc.constants import scientific
from delta_hpc.errors import InputError
from delta_hpc.geometry import frames
from delta_hpc.ingest.binning import place_among
from delta_hpc.ingest.kept import Kept
from delta_hpc.ingest.tally import Tally

TERM = "calibration term "  # and one of the names below: a column of a batch
RESPONSE, TABLE_ENTRY = "response", "entry of the table"
VARIANCE, M, M_SELECTION, A_SELECTION = "variance", "m", "m of the selection", "a of the selection"
C, PSF = ("c1", "c2"), ("psf e1", "psf e2")
LARGEST_MEAN_SHAPE = 0.1

# HSC Y3 (Li et al. 2023, arXiv:2304.00703): the biases that a cut causes are these coefficients
# times the density of galaxies at the cut, which is counted in a strip of this width.
HSC_RESOLUTION_CUT = scientific({"at": 0.3, "strip": 0.01, "m": 0.01919, "a": 0.00627})
HSC_MAGNITUDE_CUT = scientific({"at": 25.5, "strip": 0.025, "m": -0.05854, "a": 0.00635})


def _column_or_number(rows: Kept, given: str | float | None) -> np.ndarray:
    return rows.measured(given) if isinstance(given, str) else np.full(len(rows), given or 0.0)


def _pair(names: tuple[str, str], values: np.ndarray, shape: Shape) -> dict[str, np.ndarray]:
    return dict(zip(names, frames.convert(values, shape.frame).T))


def _hsc_selection(rows: Kept, selection: HscSelection, shape: Shape) -> dict[str, np.ndarray]:
    low, high = HSC_RESOLUTION_CUT, HSC_MAGNITUDE_CUT
    # Heaviside keeps a missing value missing.
    within_low = low["at"] + low["strip"] - rows.measured(selection.resolution)
    within_high = rows.measured(selection.aperture_mag) - (high["at"] - high["strip"])
    at_low = np.heaviside(within_low, 0) / low["strip"]
    at_high = np.heaviside(within_high, 0) / high["strip"]
    xx, yy, xy = map(rows.measured, selection.psf_moments)
    size = np.where(xx + yy > 0, xx + yy, np.nan)
    return {
        M_SELECTION: low["m"] * at_low + high["m"] * at_high,
        A_SELECTION: low["a"] * at_low + high["a"] * at_high,
        **_pair(PSF, np.stack([xx - yy, 2 * xy], axis=1) / size[:, None], shape),
    }


def terms_of(rows: Kept, shape: Shape) -> dict[str, np.ndarray]:
    """By name; NaN where one is missing. Pairs are in the internal frame."""
    terms: dict[str, np.ndarray] = {}
    if shape.c1 is not None:
        c = np.stack([_column_or_number(rows, each) for each in (shape.c1, shape.c2)], axis=1)
        terms |= _pair(C, c, shape)
    match shape.response:
        case HscResponse() as hsc:
            terms |= {VARIANCE: rows.measured(hsc.rms_e) ** 2, M: rows.measured(hsc.m)}
            if hsc.selection:
                terms |= _hsc_selection(rows, hsc.selection, shape)
        case BiasTable() as table:
            entry = place_among(rows, table.by, table.edges)
            terms |= {RESPONSE: 1 + np.array([np.nan, *table.m])[entry], TABLE_ENTRY: entry}
        case str() | float() as given:
            terms[RESPONSE] = _column_or_number(rows, given)
    return terms


def count_shapes_by_entry(
    tally: Tally, entry: np.ndarray, e: np.ndarray, weight: np.ndarray
) -> None:
    """The sums behind `mean_shapes`, over the whole survey and not only its matched galaxies."""
    weight = weight.astype(np.float64)
    for name, values in ("1", weight), ("e1", weight * e[:, 0]), ("e2", weight * e[:, 1]):
        for number, total in enumerate(np.bincount(entry, values).tolist()):
            tally.sums[f"weighted {name} of entry {number}"] += total


def mean_shapes(tally: Tally, table: BiasTable) -> np.ndarray:
    """[entries + 1, 2]: the weighted mean e, by `TABLE_ENTRY`."""
    sums = np.array(
        [
            [tally.sums[f"weighted {name} of entry {number}"] for name in ("1", "e1", "e2")]
            for number in range(len(table.edges))
        ]
    )
    means = sums[:, 1:] / np.where(sums[:, :1] > 0, sums[:, :1], 1)
    if (largest := np.linalg.norm(means, axis=1).max()) > LARGEST_MEAN_SHAPE:
        raise InputError(
            f"shape.response.subtract_mean: the mean e of one range of {table.by!r} is "
            f"{largest:.2g}, far too large for an additive bias. The files likely hold too few "
            "rows to measure it. Give the whole survey, or set it to false and give c1 and c2."
        )
    return means
