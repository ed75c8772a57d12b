"""Randoms: unclustered, unlensed points that the survey selects as it selects galaxies."""

import math

import numpy as np

from delta_hpc.mocks.selection import Selection

MOST_TRIED_PER_FILE = 500_000


def tried_per_file(selection: Selection) -> list[int]:
    """How many points each file starts from, before the selection."""
    survey = selection.survey
    near, far = selection.distance_range()
    volume = selection.area_sr() * (far**3 - near**3) / 3
    tried = survey.randoms * survey.density * volume
    files = math.ceil(tried / MOST_TRIED_PER_FILE)
    return [round(tried / files) for _ in range(files)]


def make_randoms(selection: Selection, number: int, tried: int) -> dict[str, np.ndarray]:
    """The columns of one file. As in DESI, each file covers the whole survey."""
    rng = np.random.default_rng([selection.survey.seed, 4, number])
    near, far = selection.distance_range()
    distance = np.cbrt(rng.uniform(near**3, far**3, tried))
    # Sorted distances are much quicker to look up. The rows are shuffled again below.
    redshift = selection.measured_redshift(np.sort(distance), rng.normal(size=tried))
    ra_deg, dec_deg = selection.scatter(tried, rng)
    chance = selection.redshift_completeness(redshift) * selection.sky_completeness(ra_deg, dec_deg)
    kept = rng.permutation(np.flatnonzero(rng.random(tried) < chance))
    return {
        "RA": ra_deg[kept],
        "DEC": dec_deg[kept],
        "Z": redshift[kept],
        "WEIGHT": np.ones(len(kept), np.float32),
    }
