"""Lensing by the mock's own matter, to first order in the deflection.

The matter's potential Phi solves ∇²Phi = contrast. A source at distance chi_s in direction n has
the lensing potential

    psi(n) ∝ sum over nearer distances chi of (chi_s - chi) / (chi_s chi) Phi(chi n).

Its gradient on the sky is the deflection, and its second derivatives are the shear and the
convergence. Phi is a cubic spline, so all three are exact derivatives of one function. Each ray
is summed by itself: there is no map of the sky whose size would grow with the survey.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy import fft

from delta_hpc.geometry.space import Space

# In Mpc/h. The matter is smooth enough that finer steps along a ray change little.
LONGEST_STEP = 16.0
FEWEST_STEPS = 16
TRIAL_RAYS = 4096

Four = tuple[float, float, float, float]


@dataclass(frozen=True)
class Lensing:
    """What lensing does to n sources. Complex numbers are in the frame `north-east`."""

    deflection_rad: np.ndarray  # north + i east, from the true to the observed direction
    shear: np.ndarray
    convergence: np.ndarray

    def where(self, kept: np.ndarray) -> "Lensing":
        return Lensing(self.deflection_rad[kept], self.shear[kept], self.convergence[kept])


class Lens:
    """The matter of a periodic grid, whose point [i, j, k] lies at (i, j, k) * `cell` Mpc/h.

    Its strength is scaled so that, over the whole sky, each component of the shear has the rms
    `shear_rms` at the distance `far`.
    """

    def __init__(self, contrast: np.ndarray, cell: float, shear_rms: float, far: float) -> None:
        self._cell, self._step = cell, min(LONGEST_STEP, far / FEWEST_STEPS)
        self._strength = self.largest_deflection_rad = 0.0
        if shear_rms == 0:
            return
        # The spline reads one point before a position and two after it.
        self._potential = np.pad(_potential(contrast), (1, 2), mode="wrap")
        directions = np.random.default_rng(0).normal(size=(TRIAL_RAYS, 3))
        sources = far * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        trial = self._trace(sources, strength=1.0)
        self._strength = shear_rms / np.sqrt(np.mean(np.abs(trial.shear) ** 2) / 2)
        # The trial rays reach about four standard deviations, and half as much again is safe.
        self.largest_deflection_rad = 1.5 * self._strength * np.abs(trial.deflection_rad).max()

    def at(self, position: np.ndarray) -> Lensing:
        """For sources at the true positions [n, 3], in Mpc/h from the observer."""
        if self._strength == 0:
            zeros = np.zeros(len(position), complex)
            return Lensing(zeros, zeros, zeros.real)
        return self._trace(position, self._strength)

    def _trace(self, position: np.ndarray, strength: float) -> Lensing:
        first, second = _sum_along_rays(
            self._potential, position / self._cell, self._step / self._cell
        )
        axes = Space(sky=True).axes(position)
        north, east, outward = strength * np.einsum("nax,nx->an", axes, first)
        across = strength * axes[:, :2] @ second @ axes[:, :2].transpose(0, 2, 1)
        north_north, north_east, east_east = across[:, 0, 0], across[:, 0, 1], across[:, 1, 1]
        return Lensing(
            deflection_rad=north + 1j * east,
            shear=(north_north - east_east) / 2 + 1j * north_east,
            # The last term is there because the sky curves away from its tangent plane.
            convergence=(north_north + east_east) / 2 - outward,
        )


def _potential(contrast: np.ndarray) -> np.ndarray:
    """Solves ∇²Phi = contrast on a periodic grid, with lengths in cells."""
    cells = len(contrast)
    k = (2 * np.pi * fft.fftfreq(cells)).astype(np.float32)
    k2 = k[:, None, None] ** 2 + k[:, None] ** 2 + k[: cells // 2 + 1] ** 2
    k2[0, 0, 0] = np.inf  # the mean density does not lens
    return fft.irfftn(-fft.rfftn(contrast) / k2, contrast.shape)


@njit(cache=True, fastmath=True)
def _spline(x: float, cells: int) -> tuple[int, Four, Four, Four]:
    """The first of the four padded grid points around x, and their cubic B-spline weights.

    The three sets of weights give the value, its first derivative and its second.
    """
    below = np.floor(x)
    t = x - below
    s = 1 - t
    value = s**3 / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t**3 / 6
    slope = -s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2
    curvature = s, 3 * t - 2, 3 * s - 2, t
    return int(below - cells * np.floor((below + 0.5) / cells)), value, slope, curvature


@njit(cache=True, fastmath=True, nogil=True)
def _sum_along_rays(
    potential: np.ndarray, sources: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of w ∇Phi [n, 3] and of w chi ∇∇Phi [n, 3, 3], with w = 1 - chi / chi_s.

    Lengths are in cells. Each derivative on the sky brings a factor chi to psi's weight.
    """
    cells = len(potential) - 3
    first, second = np.zeros((len(sources), 3)), np.zeros((len(sources), 3, 3))
    for n in range(len(sources)):
        x, y, z = sources[n, 0], sources[n, 1], sources[n, 2]
        distance = np.sqrt(x * x + y * y + z * z)
        dx = dy = dz = dxx = dxy = dxz = dyy = dyz = dzz = 0.0
        for passed in range(int(distance / step + 0.5)):
            chi = (passed + 0.5) * step
            share = chi / distance
            i, x0, x1, x2 = _spline(share * x, cells)
            j, y0, y1, y2 = _spline(share * y, cells)
            k, z0, z1, z2 = _spline(share * z, cells)
            # The spline is a product, so sum over z, then y, then x. Digits count derivatives.
            for a in range(4):
                y0z0 = y1z0 = y2z0 = y0z1 = y1z1 = y0z2 = 0.0
                for b in range(4):
                    along0 = along1 = along2 = 0.0
                    for c in range(4):
                        # Unsigned indices spare Numba's test for negative ones.
                        phi = potential[np.uintp(i + a), np.uintp(j + b), np.uintp(k + c)]
                        along0 += z0[c] * phi
                        along1 += z1[c] * phi
                        along2 += z2[c] * phi
                    y0z0 += y0[b] * along0
                    y1z0 += y1[b] * along0
                    y2z0 += y2[b] * along0
                    y0z1 += y0[b] * along1
                    y1z1 += y1[b] * along1
                    y0z2 += y0[b] * along2
                weight = 1 - share
                dx += weight * x1[a] * y0z0
                dy += weight * x0[a] * y1z0
                dz += weight * x0[a] * y0z1
                weight *= chi
                dxx += weight * x2[a] * y0z0
                dxy += weight * x1[a] * y1z0
                dxz += weight * x1[a] * y0z1
                dyy += weight * x0[a] * y2z0
                dyz += weight * x0[a] * y1z1
                dzz += weight * x0[a] * y0z2
        first[n, 0], first[n, 1], first[n, 2] = dx, dy, dz
        second[n, 0, 0], second[n, 0, 1], second[n, 0, 2] = dxx, dxy, dxz
        second[n, 1, 0], second[n, 1, 1], second[n, 1, 2] = dxy, dyy, dyz
        second[n, 2, 0], second[n, 2, 1], second[n, 2, 2] = dxz, dyz, dzz
    return first, second
