"""The nonlinear alignment (NLA) model, averaged over the same cells as the data.

With P the nonlinear matter power, mu the cosine to the line of sight and f the growth rate:

    P_gg = (b + f mu²)² P
    P_g+ = A_IA (C1 rho_crit Omega_m / D) (b + f mu²) (1 - mu²) P

Each is a polynomial in the bias b. So the model is kept as templates, one for each power of b.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.fft import fht
from scipy.interpolate import CubicSpline
from scipy.special import eval_legendre

from delta_hpc.constants import scientific
from delta_hpc.measure.power import Matter
from delta_hpc.measure.projection import Projector
from delta_hpc.measure.stored import Statistic
from delta_hpc.ops.pair_grid import PairGrid

C1_RHO_CRIT = scientific(0.0134)
WAVENUMBERS = np.geomspace(1e-6, 1e6, 4096)  # h/Mpc; their inverses are the radii
FARTHEST = 1000.0  # Mpc/h: where an integral along the whole line of sight ends
# Points of Gauss's rule in each cell.
_RADII, _DEPTHS, _ANGLES, _WHOLE_SIGHT = 6, 16, 3, 400
_VELOCITIES = np.linspace(-4, 4, 65)  # in units of their dispersion

# (r_p, Pi) -> [powers of b from the 0th, ...]
Correlation = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Kaiser:
    """The Fourier transforms of both spectra, from the Hankel transforms xi_l of the power."""

    def __init__(self, power: np.ndarray, growth_rate: float) -> None:
        k, r = WAVENUMBERS, 1 / WAVENUMBERS[::-1]
        damped = k**1.5 * power * np.exp(-((k / 1e4) ** 2))  # an abrupt end would ring
        transforms = [fht(damped, np.log(k[1] / k[0]), order + 0.5) for order in (0, 2, 4)]
        self._xi = CubicSpline(np.log(r), transforms / (2 * np.pi * r) ** 1.5, axis=1)
        self._f = growth_rate

    def gg(self, r_p: np.ndarray, pi: np.ndarray) -> np.ndarray:
        r, f = np.hypot(r_p, pi), self._f
        xi_0, xi_2, xi_4 = self._xi(np.log(r))
        second, fourth = -xi_2 * eval_legendre(2, pi / r), xi_4 * eval_legendre(4, pi / r)
        without_bias = f**2 * (xi_0 / 5 + 4 / 7 * second + 8 / 35 * fourth)
        return np.stack([without_bias, f * (2 / 3 * xi_0 + 4 / 3 * second), xi_0])

    def g_plus(self, r_p: np.ndarray, pi: np.ndarray) -> np.ndarray:
        r = np.hypot(r_p, pi)
        _, xi_2, xi_4 = self._xi(np.log(r))
        without_bias = self._f / 7 * (xi_2 - (7 * (pi / r) ** 2 - 1) * xi_4)
        return (r_p / r) ** 2 * np.stack([without_bias, xi_2])


def _smeared(correlation: Correlation, dispersion: float) -> Correlation:
    """By random velocities, which move a pair's Pi by `dispersion` Mpc/h rms."""
    if not dispersion:
        return correlation
    chance = np.exp(-(_VELOCITIES**2) / 2)
    shifts = dispersion * _VELOCITIES
    return lambda r_p, pi: (
        correlation(r_p[..., None], pi[..., None] + shifts) @ chance / chance.sum()
    )


def _gauss(low: np.ndarray, high: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights [..., count] that integrate from `low` to `high`."""
    points, weights = np.polynomial.legendre.leggauss(count)
    half = (high - low)[..., None] / 2
    return low[..., None] + half * (1 + points), half * weights


def _radii(edges: np.ndarray, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Radii [rings, _RADII], and each one's share of its ring's area or shell's volume."""
    log_r, weight = _gauss(np.log(edges[:-1]), np.log(edges[1:]), _RADII)
    weight = weight * np.exp(dimensions * log_r)
    return np.exp(log_r), weight / weight.sum(axis=1, keepdims=True)


def _along_sight(
    correlation: Correlation, r_p: np.ndarray, low: np.ndarray, high: np.ndarray, count: int
) -> np.ndarray:
    """The integral over Pi. It peaks within r_p of 0, so the points are even in asinh(Pi / r_p)."""
    u, weight = _gauss(np.arcsinh(low / r_p), np.arcsinh(high / r_p), count)
    r_p = r_p[..., None]
    return (correlation(r_p, r_p * np.sinh(u)) * r_p * np.cosh(u) * weight).sum(axis=-1)


def _in_cells(correlation: Correlation, grid: PairGrid) -> np.ndarray:
    """[powers, cells]: its means."""
    r_p, share = _radii(grid.edges, 2)
    pi = grid.pi_edges
    integrals = _along_sight(correlation, r_p[..., None], pi[:-1], pi[1:], _DEPTHS)
    cylinders = np.einsum("pris,ri->prs", integrals / np.diff(pi), share)
    r, share = _radii(grid.edges, 3)
    mu, weight = _gauss(grid.mu_edges[:-1], grid.mu_edges[1:], _ANGLES)
    r = r[..., None, None]
    values = correlation(r * np.sqrt(1 - mu**2), r * mu)
    spheres = np.einsum("prisa,ri,sa->prs", values, share, weight / weight.sum(axis=1)[:, None])
    return np.concatenate([part.reshape(len(part), -1) for part in (cylinders, spheres)], axis=1)


def _as_measured(correlation: Correlation, dispersion: float, projector: Projector) -> np.ndarray:
    """[powers, cells], less what a stand-in holds of it."""
    grid = projector.grid
    xi = _in_cells(_smeared(correlation, dispersion), grid)
    if not projector.stand_in_per_mpc:
        return xi

    def in_survey(r_p: np.ndarray, pi: np.ndarray) -> np.ndarray:
        middles = grid.pi_edges[1:] - grid.pi_edges[1] / 2
        return correlation(r_p, pi) * np.interp(pi, [0, *middles], [1, *projector.overlap])

    r_p = np.geomspace(grid.edges[0] / 100, grid.edges[-1], 100)
    whole = 2 * _along_sight(in_survey, r_p, np.zeros(1), np.full(1, FARTHEST), _WHOLE_SIGHT)
    projected = CubicSpline(np.log(r_p), whole, axis=1)
    held = _in_cells(lambda r_p, pi: projected(np.log(np.broadcast_arrays(r_p, pi)[0])), grid)
    return xi - projector.stand_in_per_mpc * held


class Model(NamedTuple):
    templates: dict[Statistic, np.ndarray]  # each [powers of b from the 0th, rings], for A_IA = 1

    def at(self, statistic: Statistic, bias: float) -> np.ndarray:
        templates = self.templates[statistic]
        return bias ** np.arange(len(templates)) @ templates

    def slope(self, statistic: Statistic, bias: float) -> np.ndarray:
        """Its derivative by the bias."""
        powers = np.arange(1, len(self.templates[statistic]))
        return (powers * bias ** (powers - 1)) @ self.templates[statistic][1:]


def nla_model(
    matter: Matter,
    of_shapes: Projector,
    of_galaxies: Projector,
    redshift_space: bool,
    dispersion_km_s: float,
) -> Model:
    """`matter` has its power at `WAVENUMBERS`."""
    kaiser = _Kaiser(matter.power, matter.growth_rate if redshift_space else 0.0)
    dispersion = dispersion_km_s * matter.mpc_per_km_s if redshift_space else 0.0
    strength = C1_RHO_CRIT * matter.omega_m / matter.growth
    plus = strength * _as_measured(kaiser.g_plus, dispersion, of_shapes)
    return Model(
        {
            Statistic.W_GG: of_galaxies.w(_as_measured(kaiser.gg, dispersion, of_galaxies)),
            Statistic.W_PLUS: of_shapes.w(plus),
            Statistic.XI_22: of_shapes.xi_22(plus),
        }
    )


def clustering_in_wedges(
    matter: Matter, projector: Projector, bias: float, dispersion_km_s: float
) -> np.ndarray:
    """[rings, MU_STEPS]: xi_gg in redshift space."""
    kaiser = _Kaiser(matter.power, matter.growth_rate)
    xi = _as_measured(kaiser.gg, dispersion_km_s * matter.mpc_per_km_s, projector)
    return projector.wedges(bias ** np.arange(len(xi)) @ xi)
