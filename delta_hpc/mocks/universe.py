"""Galaxies with known alignments, drawn cube by cube from one periodic Gaussian field.

Halos trace the field and point along its tidal stretch. Centrals follow their halo, and
satellites point at its centre. Lengths are in Mpc/h.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft

# Dimroth-Watson strengths of centrals and satellites, from the paper's Table 1.
SCENARIOS = {
    "low": (0.55, 0.10),
    "medium": (0.70, 0.25),
    "high": (0.80, 0.45),
    "full": (1, 1),
    "none": (0, 0),
}
DENSITY = 2.27e-3  # the paper's, in (h/Mpc)³
SATELLITE_SHARE = 0.385
CELL = 4.0
SMOOTHING = 3.0
HALO_BIAS, RICHNESS_BIAS = 0.55, 0.6  # logarithmic, for a field of unit variance
RICHNESS_SCATTER, MOST_SATELLITES = 1.7, 250
TIDAL_PULL = 1.3
FLOW = 3.0  # rms displacement along one axis in redshift space


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]


@dataclass(frozen=True)
class Galaxies:
    position: np.ndarray  # [n, 3]
    axis: np.ndarray  # [n, 3]: the true major axis
    flow: np.ndarray  # [n, 3]: the velocity, as a displacement
    is_satellite: np.ndarray

    def __len__(self) -> int:
        return len(self.position)

    def where(self, kept: np.ndarray) -> "Galaxies":
        return Galaxies(*(values[kept] for values in vars(self).values()))

    def joined(self, others: "Galaxies") -> "Galaxies":
        return Galaxies(*map(np.concatenate, zip(vars(self).values(), vars(others).values())))

    def noisy_axis(self, scenario: str, rng: np.random.Generator) -> np.ndarray:
        """The axis scattered with density exp(tan(pi s / 2) cos² theta)."""
        if scenario == "full":
            return self.axis
        sharpness = np.tan(np.pi / 2 * np.array(SCENARIOS[scenario]))[self.is_satellite.astype(int)]
        scattered, waiting = np.empty_like(self.axis), np.arange(len(self))
        while len(waiting):  # rejection from the uniform sphere
            scattered[waiting] = trial = _unit(rng.normal(size=(len(waiting), 3)))
            cos = np.einsum("ij,ij->i", trial, self.axis[waiting])
            waiting = waiting[rng.random(len(waiting)) > np.exp(sharpness[waiting] * (cos**2 - 1))]
        return scattered


class Universe:
    def __init__(self, side: float, seed: int) -> None:
        self.cells = n = max(4, round(side / CELL))
        self.cell = side / n
        k1 = (2 * np.pi * fft.fftfreq(n, self.cell)).astype(np.float32)
        k = k1[:, None, None], k1[:, None], np.abs(k1[: n // 2 + 1])
        k2 = k[0] ** 2 + k[1] ** 2 + k[2] ** 2
        # The power rises as k, turns over near 0.02 h/Mpc and then falls as k^-1.8.
        amplitude = k2**0.25 * (1 + k2 / 0.03**2) ** -0.7 * np.exp(-k2 * SMOOTHING**2 / 2)
        white = np.random.default_rng([seed, 0]).standard_normal((n, n, n), np.float32)
        modes, k2[0, 0, 0] = fft.rfftn(white) * amplitude, 1

        def field(kernel: np.ndarray | float) -> np.ndarray:
            return fft.irfftn(modes * kernel, (n, n, n))

        modes /= field(1).std()
        self.contrast = field(1)
        self.tide = {(a, b): field(k[a] * k[b] / k2) for a in range(3) for b in range(a + 1)}
        self.flow = np.stack([field(1j * axis / k2) for axis in k], axis=-1)
        self.flow *= FLOW / self.flow.std()
        halos = np.exp(HALO_BIAS * self.contrast)
        self._mean_halos = halos.mean()
        self._mean_richness = (halos * np.exp(RICHNESS_BIAS * self.contrast)).mean() / halos.mean()

    def cube(
        self, corner: np.ndarray, cells: int, density: float, rng: np.random.Generator
    ) -> Galaxies:
        """The galaxies of the halos in a cube from `corner`, in cells. Cubes join seamlessly."""
        wrapped = [(start + np.arange(cells)) % self.cells for start in corner]
        rate = np.exp(HALO_BIAS * self.contrast[np.ix_(*wrapped)]).ravel().cumsum(dtype=float)
        expected = rate[-1] / self._mean_halos * density * (1 - SATELLITE_SHARE) * self.cell**3
        draws = np.sort(rng.random(rng.poisson(expected))) * rate[-1]
        local = np.unravel_index(rate.searchsorted(draws), (cells,) * 3)
        at, count = tuple(axis[i] for axis, i in zip(wrapped, local)), len(draws)
        centre = (np.stack(local, axis=1) + corner + rng.random((count, 3)) - 0.5) * self.cell

        # A random direction, pulled by exp(-pull T) toward the axis of least compression.
        tide = np.array([[self.tide[max(a, b), min(a, b)][at] for a in range(3)] for b in range(3)])
        tide -= np.eye(3)[:, :, None] * tide.trace() / 3
        axis = rng.normal(size=(3, count))
        for _ in range(4):
            axis -= TIDAL_PULL / 4 * np.einsum("abn,bn->an", tide, axis)
        axis = _unit(axis.T)

        scatter = RICHNESS_SCATTER * rng.normal(size=count) - RICHNESS_SCATTER**2 / 2
        richness = np.exp(RICHNESS_BIAS * self.contrast[at] + scatter) / self._mean_richness
        richness = np.minimum(richness * SATELLITE_SHARE / (1 - SATELLITE_SHARE), MOST_SATELLITES)
        host = np.arange(count).repeat(rng.poisson(richness))
        size = 0.45 * np.cbrt(0.5 + richness[host])[:, None]
        offset = _unit(rng.normal(size=(len(host), 3))) * size * rng.beta(1.8, 1.5, (len(host), 1))
        offset += 0.5 * np.einsum("ij,ij->i", offset, axis[host])[:, None] * axis[host]
        flow = self.flow[at]
        return Galaxies(
            np.concatenate([centre, centre[host] + offset]),
            np.concatenate([axis, _unit(offset)]),
            np.concatenate([flow, flow[host] + 4 * size * rng.normal(size=offset.shape)]),
            np.arange(count + len(host)) >= count,
        )
