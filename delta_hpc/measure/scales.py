"""The separations that are measured and fitted, where the config leaves them open."""

import numpy as np

from delta_hpc.config import Measure
from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.errors import InputError
from delta_hpc.measure.depths import Depths
from delta_hpc.measure.even_randoms import box_corners
from delta_hpc.ops.pair_grid import PairGrid

# Five bins for each factor of ten, with an edge where the fit starts. All are in Mpc/h.
RP_EDGES = scientific([0.6, 0.95, 1.5, 2.4, 3.8, 6.0, 9.5, 15.0, 24.0, 38.0, 60.0])
PI_MAX = scientific(60.0)
FIT_RANGE = scientific([6.0, 60.0])
# A thin survey has few pairs that are as deep as itself, and its stand-in removes most of the
# signal. So the default pi_max is at most this share of its thickness.
PI_MAX_OF_THICKNESS = scientific(0.25)
_ROUNDING = 1e-3  # an edge may pass the range of the fit by this share


def check_scales(settings: Measure, catalog: Columns) -> None:
    half = catalog.space.period / 2 or np.inf
    given = {"rp_edges": max(settings.rp_edges or [0]), "pi_max": settings.pi_max or 0}
    for key, length in given.items():
        if length > half:
            raise InputError(
                f"measure.{key} reaches {length:g} Mpc/h, but half the periodic box is {half:g}. "
                "Pairs farther apart would be counted twice."
            )
    edges = _edges(settings, catalog)
    if len(edges) < 2:
        raise InputError(f"A box of {2 * half:g} Mpc/h needs its own measure.rp_edges.")
    if settings.fit_range and not fitted_rings(settings, edges).any():
        raise InputError(
            f"measure.fit_range is {settings.fit_range}, but no whole bin lies within it. "
            f"The edges are {edges.tolist()}."
        )


def _edges(settings: Measure, catalog: Columns) -> np.ndarray:
    if settings.rp_edges:
        return np.array(settings.rp_edges)
    return np.array([edge for edge in RP_EDGES if edge <= (catalog.space.period / 2 or np.inf)])


def pair_grid(settings: Measure, catalog: Columns, depths: Depths) -> PairGrid:
    space = catalog.space
    thickness = depths.thickness if space.sky else np.ptp(box_corners(catalog)[:, 2])
    deepest = space.period / 2 or max(1.0, float(np.floor(PI_MAX_OF_THICKNESS * thickness)))
    return PairGrid(_edges(settings, catalog), settings.pi_max or min(PI_MAX, deepest), space.sky)


def fitted_rings(settings: Measure, edges: np.ndarray) -> np.ndarray:
    """[rings]: whether each lies wholly within the range of the fit."""
    low, high = settings.fit_range or FIT_RANGE
    return (edges[:-1] >= low * (1 - _ROUNDING)) & (edges[1:] <= high * (1 + _ROUNDING))


def fitted_range(settings: Measure, edges: np.ndarray) -> list[float] | None:
    """From the first fitted ring to the last, which may be far less than was asked for."""
    rings = np.flatnonzero(fitted_rings(settings, edges))
    return edges[[rings[0], rings[-1] + 1]].tolist() if len(rings) else None
