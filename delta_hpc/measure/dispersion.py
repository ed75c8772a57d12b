"""The random velocities of a bin's pairs, from how they smear the same pairs' counts.

They lower the multipole, so leaving them out would lower A_IA. The counts have no shape noise, and
measure them at almost no cost to its error. Only the counts' *tilt* is used: their slope against
mu² over their mean. It hardly depends on how strongly the galaxies cluster.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from delta_hpc.constants import scientific
from delta_hpc.measure.estimators import deviations, errors
from delta_hpc.measure.fit import Estimate
from delta_hpc.measure.projection import middle_mu
from delta_hpc.ops.pair_grid import PairGrid

# The model is interpolated between these, and the fit stays within them.
TRIED_KM_S = scientific([0.0, 200.0, 400.0, 650.0, 1000.0, 1500.0])
# Pairs nearer to the line of sight barely count in the multipole. They are also the ones that
# share a halo, or that a survey loses because two fibres cannot be put so close.
LARGEST_MU = scientific(0.9)
# Beyond so many times the start of the fit, the tilt is mostly that of smooth flows.
SPAN = scientific(4.1)
BEYOND_SIGMA = scientific(3.0)
_STEP_KM_S = 1.0


class Dispersion(NamedTuple):
    # In (km/s)². A slight smearing grows with the square, so its errors hold even at 0.
    variance: Estimate
    too_large: bool  # clearly beyond all that were tried

    @property
    def km_s(self) -> float:
        return float(np.sqrt(self.variance.value))

    @property
    def error_km_s(self) -> float:
        """Up to the top of the variance's error bar."""
        return float(np.sqrt(self.variance.value + self.variance.error)) - self.km_s


def fit_dispersion(
    wedges: np.ndarray, fitted: np.ndarray, grid: PairGrid, model: Callable[[float], np.ndarray]
) -> Dispersion | None:
    """None if no ring has enough pairs.

    `wedges` is the counts' xi, [1 + regions, rings, MU_STEPS], and `fitted` [rings] says which may
    be used. `model` gives xi [rings, MU_STEPS] for a dispersion in km/s.
    """
    rings = np.flatnonzero(fitted & np.isfinite(wedges).all(axis=(0, 2)))
    if not len(rings):
        return None
    rings = rings[(rings == rings[0]) | (grid.edges[rings + 1] <= SPAN * grid.edges[rings[0]])]
    mu = middle_mu(grid)
    square = mu[mu < LARGEST_MU] ** 2

    def slope_and_mean(xi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        xi = xi[..., rings, : len(square)]
        return xi @ (square - square.mean()), xi.mean(axis=-1)

    slope, mean = slope_and_mean(wedges)
    tilts = np.divide(*slope_and_mean(np.array([model(each) for each in TRIED_KM_S])))
    tilt = CubicSpline(np.square(TRIED_KM_S), tilts)
    weights = 1 / errors(slope) ** 2
    variances = np.arange(0, TRIED_KM_S[-1] + _STEP_KM_S, _STEP_KM_S) ** 2
    best = variances[np.argmin((slope[0] - mean[0] * tilt(variances)) ** 2 @ weights)]
    change = mean[0] * tilt(best, 1)
    # [1 + regions]: how far each sample would move the fit, to first order.
    as_variance = (slope - mean * tilt(best)) @ (weights * change) / (weights @ change**2)
    variance = Estimate(float(best), deviations(as_variance))
    beyond = best == variances[-1] and as_variance[0] > BEYOND_SIGMA * variance.error
    return Dispersion(variance, bool(beyond))
