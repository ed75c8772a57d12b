"""Galaxies in a Gaussian field whose A_IA and bias are known. It shares no code with the fit.

Galaxies are drawn at the rate 1 + b delta, so the field must be faint: sigma8 is small. The shape
noise is small to match. Velocities move the galaxies, and no formula stands in for that.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pyccl
from scipy import fft
from scipy.stats import norm

OMEGA_M, OMEGA_B, H, N_S, SIGMA8 = 0.3, 0.05, 0.7, 0.96, 0.1
REDSHIFT, BIAS, A_IA = 0.5, 2.0, 5.0
COSMOLOGY = {"omega_m": OMEGA_M}
POWER = {"sigma8": SIGMA8, "n_s": N_S, "omega_b": OMEGA_B, "h": H}  # keys of `measure`


@cache
def cosmology():
    return pyccl.Cosmology(Omega_c=OMEGA_M - OMEGA_B, Omega_b=OMEGA_B, h=H, n_s=N_S, sigma8=SIGMA8)


@dataclass(frozen=True)
class Field:
    side: float = 400.0  # Mpc/h
    cells: int = 160
    density: float = 3e-3  # (h/Mpc)³
    shape_noise: float = 0.03  # in each component

    @cache  # noqa: B019  (there are only a few fields)
    def _modes(self):
        """The wave vectors, and the amplitude that turns white noise into the field."""
        cell = self.side / self.cells
        across, along = (2 * np.pi * f(self.cells, cell) for f in (fft.fftfreq, fft.rfftfreq))
        k = across[:, None, None], across[:, None], along
        size = np.sqrt(sum(each**2 for each in k))
        size[0, 0, 0] = 1
        table = np.geomspace(1e-3, 10, 2000)
        power = cosmology().nonlin_matter_power(table * H, 1 / (1 + REDSHIFT)) * H**3
        amplitude = np.sqrt(np.interp(size, table, power) / cell**3)
        for each in k:  # a galaxy takes the value of its whole cell, which smooths the field
            amplitude /= np.sinc(each * cell / (2 * np.pi))
        amplitude[0, 0, 0] = 0
        return [each.astype("f4") for each in k], size.astype("f4"), amplitude.astype("f4")

    @property
    def bias(self):
        """A rate cannot be negative. Cutting it off at 0 lowers the bias by a known factor."""
        amplitude = self._modes()[2].astype(float)
        mirrored = amplitude[:, :, 1:-1]  # the half of the modes that a real transform leaves out
        spread = BIAS * np.sqrt(((amplitude**2).sum() + (mirrored**2).sum()) / self.cells**3)
        uncut = norm.cdf(1 / spread)
        return BIAS * uncut / (uncut + spread * norm.pdf(1 / spread))

    def galaxies(self, seed, distance=None):
        """Positions [n, 3] in redshift space, and complex shapes [n].

        The line of sight is z, and the shapes' frame x-y. With `distance`, the box's centre lies so
        far along x from an observer instead, and the frame is north-east.
        """
        rng, (k, size, amplitude) = np.random.default_rng(seed), self._modes()
        shape, cell, a = (self.cells,) * 3, self.side / self.cells, 1 / (1 + REDSHIFT)
        modes = fft.rfftn(rng.standard_normal(shape, "f4")) * amplitude
        rate = np.maximum(1 + BIAS * fft.irfftn(modes, shape), 0).ravel()
        counts = rng.poisson(rate * self.density * cell**3)
        home = np.flatnonzero(counts).repeat(counts[counts > 0])
        position = cell * (np.stack(np.unravel_index(home, shape), 1) + rng.random((len(home), 3)))

        def at_galaxies(factor):
            return fft.irfftn(modes * (factor / size**2), shape).ravel()[home]

        turn, sight = np.array([[1, 1j, 0]]), np.array([[0, 0, 1]])
        if distance:
            position += np.array([distance, 0, 0]) - self.side / 2
            sight = position / np.linalg.norm(position, axis=1, keepdims=True)
            east = np.cross([0, 0, 1], sight)
            east /= np.linalg.norm(east, axis=1, keepdims=True)
            turn = np.cross(sight, east) + 1j * east
        tide = sum(
            (1 + (i != j)) * at_galaxies(k[i] * k[j]) * turn[:, i] * turn[:, j]
            for i in range(3)
            for j in range(i + 1)
            if (turn[:, i] * turn[:, j]).any()
        )
        e = -A_IA * 0.0134 * OMEGA_M / cosmology().growth_factor(a) * tide
        e += self.shape_noise * rng.normal(size=(len(e), 2)) @ [1, 1j]
        shift = sum(at_galaxies(1j * k[i]) * sight[:, i] for i in range(3) if sight[:, i].any())
        position += cosmology().growth_rate(a) * shift[:, None] * sight
        return (position if distance else position % self.side), e
