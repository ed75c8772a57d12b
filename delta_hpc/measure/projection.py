"""From a correlation function in cells to the statistics. The data and the model both pass here.

A stand-in for randoms is made of the galaxies themselves, so it holds their clustering on the sky.
Let p be the share of a neighbour that its stand-in puts into each Mpc/h of the line of sight. Let
[xi] be the integral of a correlation xi over Pi, weighted by the share of such pairs that the
survey holds, and [n] that of the same pairs' counts. Then xi is measured as

    (xi - p [xi]) / (1 + p [n])

`Projector` solves that for xi. It can only take the integrals to end at pi_max. What lies beyond is
left to the model, which is given the same treatment.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.ops.pair_grid import MU_STEPS, PI_STEPS, PairGrid

# Where a stand-in leaves less than this share of a signal, it is not restored.
LEAST_LEFT = scientific(0.05)
_NORM_22 = 5 / 2 / 24  # (2l + 1) / 2 (l - m)! / (l + m)!


def centres(edges: np.ndarray) -> np.ndarray:
    return np.sqrt(edges[:-1] * edges[1:])


def middle_mu(grid: PairGrid) -> np.ndarray:
    return grid.mu_edges[1:] - 0.5 / MU_STEPS


@dataclass(frozen=True)
class Projector:
    """Every `xi` is [..., cells], as measured, and every result is [..., rings].

    `of_counts` is the xi of the same pairs without their shapes. The linear model has none.
    """

    grid: PairGrid
    stand_in_per_mpc: float  # p
    # [PI_STEPS]: the pairs that the survey holds at each Pi, over those at Pi = 0.
    overlap: np.ndarray

    @classmethod
    def of(cls, grid: PairGrid, stand_in_per_mpc: float, expected: np.ndarray) -> Self:
        """From the weight [cells] that the randoms give."""
        in_steps = grid.of_cylinders(expected).sum(axis=0)
        at_zero = max(in_steps[0], 1.5 * in_steps[0] - 0.5 * in_steps[1])
        return cls(grid, stand_in_per_mpc, in_steps / (at_zero or 1))

    @property
    def _step(self) -> float:
        """A cell's length in Mpc/h, on both sides of Pi = 0."""
        return 2 * self.grid.pi_max / PI_STEPS

    @property
    def share_left(self) -> float:
        """Of w, by the stand-in, where the clustering is weak."""
        return float(1 - self.stand_in_per_mpc * self._step * self.overlap.sum())

    def _held(self, xi: np.ndarray, of_counts: np.ndarray | None) -> np.ndarray:
        """[..., rings]: p [xi], of the true xi."""

        def as_measured(values: np.ndarray) -> np.ndarray:
            return (
                self.stand_in_per_mpc * self._step * self.grid.of_cylinders(values) @ self.overlap
            )

        left = self.share_left - (0 if of_counts is None else as_measured(of_counts))
        return as_measured(xi) / np.where(
            np.minimum(left, self.share_left) > LEAST_LEFT, left, np.nan
        )

    def _in_spheres(self, of_rings: np.ndarray) -> np.ndarray:
        """[..., rings, MU_STEPS]: a function of r_p, at each cell of the spheres."""
        log_r = np.log(centres(self.grid.edges))
        log_r_p = log_r[:, None] + np.log1p(-(middle_mu(self.grid) ** 2)) / 2
        # An innermost ring with too few pairs takes the value of the next, as smaller r_p do.
        known = np.isfinite(of_rings).reshape(-1, len(log_r)).all(axis=0)
        if not known.any():
            return np.full((*of_rings.shape, MU_STEPS), np.nan)
        shares = [np.interp(log_r_p, log_r[known], unit) for unit in np.eye(known.sum())]
        return np.tensordot(of_rings[..., known], shares, 1)

    def _restored(self, xi: np.ndarray, of_counts: np.ndarray | None, spheres: bool) -> np.ndarray:
        """[..., rings, steps]: the true xi in one of the two grids."""
        cells = self.grid.of_spheres(xi) if spheres else self.grid.of_cylinders(xi)
        if not self.stand_in_per_mpc:
            return cells

        def held(values: np.ndarray) -> np.ndarray:
            of_rings = self._held(values, of_counts)
            return self._in_spheres(of_rings) if spheres else of_rings[..., None]

        return cells * (1 if of_counts is None else 1 + held(of_counts)) + held(xi)

    def w(self, xi: np.ndarray, of_counts: np.ndarray | None = None) -> np.ndarray:
        """The integral over Pi."""
        return self._step * self._restored(xi, of_counts, spheres=False).sum(axis=-1)

    def wedges(self, xi: np.ndarray, of_counts: np.ndarray | None = None) -> np.ndarray:
        """[..., rings, MU_STEPS]: xi itself, against r and mu."""
        return self._restored(xi, of_counts, spheres=True)

    def xi_22(self, xi: np.ndarray, of_counts: np.ndarray | None = None) -> np.ndarray:
        """The coefficient of the associated Legendre function L_22 = 3 (1 - mu²)."""
        legendre = 3 * (1 - middle_mu(self.grid) ** 2)
        return _NORM_22 * 2 / MU_STEPS * self.wedges(xi, of_counts) @ legendre
