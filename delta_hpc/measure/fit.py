"""The bias from w_gg, and then A_IA from the shapes at that bias.

The two are fitted in turn, and not at once. w_gg is far more precise than a linear bias is, and its
misfit would otherwise pull on A_IA through the covariance. The errors do use the whole covariance:
each jackknife sample goes through both fits, to first order.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc

from delta_hpc.constants import scientific
from delta_hpc.measure.estimators import deviations
from delta_hpc.measure.stored import Statistic
from delta_hpc.measure.theory import Model

# The inverse of a covariance of n values needs n regions and this many more.
SPARE_REGIONS = scientific(5)
_SINGULAR = 1e-10


class Unfit(Exception):
    """The data allow no fit. The message says why."""


class Estimate(NamedTuple):
    value: float
    deviations: np.ndarray  # [regions]

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.deviations))


def hartlap_factor(values: int, regions: int) -> float:
    """The inverse of a jackknife covariance is too large. Times this, it is right on average."""
    return (regions - values - 2) / (regions - 1)


class Points:
    """The values of some curves that a fit can use, with their covariance."""

    def __init__(self, samples: np.ndarray, wanted: np.ndarray, regions: int) -> None:
        """`samples` is [1 + regions, n], and `wanted` [n] says which of them may be used."""
        self.used = wanted & np.isfinite(samples).all(axis=0)
        self.count, self.regions = int(self.used.sum()), regions
        if not self.count:
            raise Unfit("no bin within the range of the fit has enough pairs")
        if regions < self.count + SPARE_REGIONS:
            raise Unfit(f"{regions} jackknife regions are too few for {self.count} values")
        self.values, self.deviations = samples[0, self.used], deviations(samples[:, self.used])
        covariance = self.deviations.T @ self.deviations
        error = np.sqrt(covariance.diagonal())
        if (
            not error.all()
            or np.linalg.eigvalsh(covariance / np.outer(error, error))[0] < _SINGULAR
        ):
            raise Unfit("the jackknife covariance has no inverse")
        self.inverse = np.linalg.inv(covariance)

    def response(self, slope: np.ndarray) -> np.ndarray:
        """[count]: how the best fit follows each value, for a model with this derivative."""
        weights = self.inverse @ slope[self.used]
        return weights / (weights @ slope[self.used])

    def own_deviations(self, slope: np.ndarray) -> np.ndarray:
        """[regions], of the best fit.

        Weights from a noisy covariance make the fit scatter more than the best weights would, yet
        less within the samples that they came from. The factor undoes both.
        """
        n, p = self.regions, self.count
        factor = (n - 1) * (n - 2) / ((n - p) * (n - p - 1))
        return np.sqrt(factor) * self.deviations @ self.response(slope)

    @property
    def sigma(self) -> float:
        """By how many errors the values lie above 0, in a mean that takes each at its own error."""
        weights = 1 / np.linalg.norm(self.deviations, axis=0)
        return float(self.values @ weights / np.linalg.norm(self.deviations @ weights))

    def goodness(self, model: np.ndarray, parameters: int) -> dict[str, float | int | None]:
        """Chi-squared with Hartlap's factor, and the chance of a larger one if the model holds."""
        residual = self.values - model[self.used]
        square = float(residual @ self.inverse @ residual)
        freedom, n = self.count - parameters, self.regions
        chance = None
        if freedom:  # with an estimated covariance, `square` follows Hotelling's distribution
            ratio = square * (n - freedom) / (freedom * (n - 1))
            chance = float(fdtrc(freedom, n - freedom, ratio))
        factor = hartlap_factor(self.count, n)
        return {"chi2": factor * square, "dof": freedom, "p_value": chance, "hartlap": factor}


def fit_bias(w_gg: Points, model: Model) -> Estimate:
    """Chi-squared is a quartic in the bias. Of its minima, this takes the best positive one."""
    residual = model.templates[Statistic.W_GG][:, w_gg.used].copy()
    residual[0] -= w_gg.values
    coefficients = np.zeros(5)
    for (i, j), product in np.ndenumerate(residual @ w_gg.inverse @ residual.T):
        coefficients[i + j] += product
    chi2: Any = np.polynomial.Polynomial(coefficients)
    roots = [float(root.real) for root in chi2.deriv().roots() if abs(root.imag) < 1e-9]
    minima = [root for root in roots if root > 0 and chi2.deriv(2)(root) > 0]
    if not minima:
        raise Unfit("w_gg shows no clustering")
    bias = min(minima, key=chi2)
    return Estimate(bias, w_gg.own_deviations(model.slope(Statistic.W_GG, bias)))


def fit_amplitude(points: Points, model: Model, statistic: Statistic, bias: Estimate) -> Estimate:
    template = model.at(statistic, bias.value)
    response = points.response(template)
    amplitude = float(response @ points.values)
    by_bias = -amplitude * response @ model.slope(statistic, bias.value)[points.used]
    return Estimate(amplitude, points.own_deviations(template) + by_bias * bias.deviations)
