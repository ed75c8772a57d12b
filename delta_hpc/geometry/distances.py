"""Comoving distances in Mpc/h."""

from functools import cache
from typing import Any

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.errors import InputError

MAX_REDSHIFT = scientific(20.0)
HUBBLE_DISTANCE = scientific(2997.92458)  # Mpc/h
_LOG_GRID = np.linspace(0, np.log1p(MAX_REDSHIFT), 8193)


def background(cosmology: str | float) -> Any:
    """astropy's model, for a name or a flat model's Omega_m."""
    from astropy.cosmology import FlatLambdaCDM, realizations

    if not isinstance(cosmology, str):
        return FlatLambdaCDM(H0=100, Om0=cosmology)
    if cosmology.lower() == "desi":  # AbacusSummit c000
        omega_m = (0.02237 + 0.12) / 0.6736**2
        return FlatLambdaCDM(H0=67.36, Om0=omega_m, Tcmb0=2.7255, Neff=3.046, m_nu=[0, 0, 0.06])
    names = {name.lower(): name for name in realizations.available}
    if cosmology.lower() not in names:
        raise InputError(
            f"cosmology: {cosmology!r} is not known. Use desi, {', '.join(names.values())} "
            "or {omega_m: 0.3}."
        )
    return getattr(realizations, names[cosmology.lower()])


@cache
def distance_table(cosmology: str | float) -> np.ndarray:
    """Distances on a fixed grid in log(1 + z), for a name or a flat model's Omega_m."""
    middle = (_LOG_GRID[1:] + _LOG_GRID[:-1]) / 2
    steps = np.exp(middle) * background(cosmology).inv_efunc(np.expm1(middle)) * _LOG_GRID[1]
    return HUBBLE_DISTANCE * np.concatenate([[0], np.cumsum(steps)])


def comoving_distance(redshift: np.ndarray, table: np.ndarray) -> np.ndarray:
    """
    >>> comoving_distance(np.array([0.5, 1.0]), distance_table("desi")).round()
    array([1315., 2292.])
    """
    # The grid is even, so indexing replaces np.interp's search.
    steps = np.log1p(redshift) / _LOG_GRID[1]
    below = np.minimum(steps.astype(np.intp), len(table) - 2)
    return table[below] + (steps - below) * np.diff(table)[below]


def redshift_at(distance: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.expm1(np.interp(distance, table, _LOG_GRID))
