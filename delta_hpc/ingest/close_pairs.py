"""What close pairs say of a catalog: whether its redshifts are precise, and its galaxies distinct.

A few patches of the store are sorted along a curve that fills the sky, and each galaxy is paired
with the next few. That finds most close pairs, needs no tree, and ignores the redshifts.
"""

from typing import Any, NamedTuple

import numpy as np

from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.geometry.cells import FINEST_LEVEL
from delta_hpc.geometry.space import unit_vectors

SAMPLE_ROWS = 60_000
_PATCHES = 6
_NEXT_GALAXIES = 8
_PILE = 8
PAIR_SEPARATION = 3.0  # across the line of sight, in Mpc/h
# Of |Δz| / (1 + z). Galaxies of one group lie within the peak, even with a grism's errors of 1e-3.
# Photometric errors of 0.02 spread them over the peak and its flank alike.
PEAK = 0.004
FLANK = [0.008, 0.02]
# Pairs per unit of Δz, in the peak over the flank. Spectroscopic galaxies have 2.5 to 6, and
# photometric ones 1.0 to 1.2.
LOWEST_CONTRAST = 1.4
CONTRAST_SIGMAS = 3.0
# Two rows are one galaxy if they differ by no more than text or single precision rounds off.
_SAME_DEG, _SAME_REDSHIFT, _SAME_MPC_OVER_H = 6e-5, 6e-5, 2e-4


class NearRepeats(NamedTuple):
    share: float
    examples: list[list[float]]


def _sample_rows(store: Columns) -> np.ndarray:
    """All the targets within a few patches, which are spread through the catalog."""
    census = store.census
    targets = census.galaxies.sum()
    cells, entry = np.unique(census.cell, return_inverse=True)
    galaxies = np.bincount(entry, census.galaxies)
    before = galaxies.cumsum() - galaxies
    chosen = np.full(len(cells), targets <= SAMPLE_ROWS)
    for start in np.arange(_PATCHES) * targets / _PATCHES:
        first = before.searchsorted(start, "right") - 1
        chosen[first : before.searchsorted(before[first] + SAMPLE_ROWS / _PATCHES)] = True
    rows = [
        store.rows_of_chunk(chunk)[np.isin(store.chunk(Column.CELL, chunk), cells[chosen])]
        for chunk in map(int, np.unique(census.chunk[chosen[entry]]))
    ]
    if Column.IS_TARGET in store:
        rows = [part[store.take(Column.IS_TARGET, part)] for part in rows]
    return np.concatenate(rows)[: 16 * SAMPLE_ROWS]  # one cell may hold most of a catalog


def _near_repeats(coordinates: np.ndarray, sky: bool) -> NearRepeats:
    limits = [_SAME_DEG, _SAME_DEG, _SAME_REDSHIFT] if sky else [_SAME_MPC_OVER_H] * 3

    def same(step: int) -> np.ndarray:
        """[n - step, 3]: which coordinates a row shares with the one `step` before it."""
        return np.abs(coordinates[step:] - coordinates[:-step]) <= limits

    repeated = np.zeros(len(coordinates), bool)
    for step in 1, 2:
        repeated[step:] |= same(step).all(axis=1)
    # Among many galaxies on one line of sight, some agree in distance by chance.
    piles = np.flatnonzero(same(_PILE)[:, :2].all(axis=1))
    repeated[piles[:, None] + np.arange(_PILE + 1)] = False
    return NearRepeats(float(repeated.mean()), coordinates[repeated][:3].tolist())


def _undo_rounding(redshift: np.ndarray) -> np.ndarray:
    """Photometric redshifts often lie on a grid, and would then agree exactly by chance."""
    steps = np.diff(np.unique(redshift))
    if len(steps) == 0:
        return redshift
    return redshift + np.median(steps) * np.random.default_rng(0).uniform(-0.5, 0.5, len(redshift))


def _redshift_peak(coordinates: np.ndarray, distance: np.ndarray) -> dict[str, Any] | None:
    """The contrast of the peak at Δz = 0, and its error. None where pairs cannot tell."""
    ra, dec, redshift = coordinates.T
    low, high = np.quantile(redshift, [0.1, 0.9])
    if high - low < 2 * FLANK[1] * (1 + low):  # so thin a shell has a peak by itself
        return None
    direction = np.ascontiguousarray(unit_vectors(ra, dec).T)
    stretch = np.log1p(np.maximum(_undo_rounding(redshift), 0))  # its steps are Δz / (1 + z)
    in_peak = in_flank = 0
    for step in range(1, _NEXT_GALAXIES + 1):
        angle = np.sqrt(np.square(direction[:, step:] - direction[:, :-step]).sum(axis=0))
        close = angle * (distance[step:] + distance[:-step]) / 2 < PAIR_SEPARATION
        apart = np.abs(stretch[step:] - stretch[:-step])[close]
        in_peak += int(np.count_nonzero(apart < PEAK))
        in_flank += int(np.count_nonzero((apart >= FLANK[0]) & (apart < FLANK[1])))
    if in_peak == 0 or in_flank == 0:
        return None
    contrast = (in_peak / PEAK) / (in_flank / (FLANK[1] - FLANK[0]))
    error = contrast * (1 / in_peak + 1 / in_flank) ** 0.5
    return {
        "contrast": round(contrast, 3),
        "error": round(error, 3),
        "absent": contrast + CONTRAST_SIGMAS * error < LOWEST_CONTRAST,
    }


def inspect(store: Columns) -> tuple[NearRepeats, dict[str, Any] | None]:
    """The galaxies that nearly repeat another, and on the sky the peak in redshift difference."""
    rows = _sample_rows(store)
    coordinates = store.coordinates(rows)
    order = np.argsort(store.attributes.cells.at(FINEST_LEVEL).of(coordinates), kind="stable")
    near_repeats = _near_repeats(coordinates[order], store.space.sky)
    if not store.space.sky:
        return near_repeats, None
    distance = np.linalg.norm(store.take(Column.POSITION, rows), axis=1)
    return near_repeats, _redshift_peak(coordinates[order], distance[order])
