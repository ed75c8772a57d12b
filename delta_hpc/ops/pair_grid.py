"""The cells in which correlation functions count pairs, and the plain definition of their sums.

A pair's line of sight runs to its midpoint. Its separation r is r_p across that line and Pi along
it, and mu is |Pi| / r. Two grids share one list of edges:

    cylinders   r_p between two edges, and |Pi| in equal steps up to `pi_max`
    spheres     r between two edges, and mu in equal steps up to 1

Like a shell of `shell_table.py`, a cell sums w, and w (dx + i dy)² / (dx² + dy²), over the tracers
and their weights w. It holds its lower edges, and not its upper ones.
"""

from typing import NamedTuple

import numpy as np

from delta_hpc.constants import scientific

PI_STEPS = scientific(6)
MU_STEPS = scientific(10)
# Pairs with a smaller r_p, in Mpc/h, have no direction: a galaxy and itself, or its own stand-in.
SAME_SIGHT = scientific(1e-3)


class PairGrid(NamedTuple):
    edges: np.ndarray  # [rings + 1] in Mpc/h
    pi_max: float
    sky: bool  # in a box, every line of sight is the z axis
    spheres: bool = True  # without them, only the cylinders are summed

    @property
    def rings(self) -> int:
        return len(self.edges) - 1

    @property
    def cells(self) -> int:
        """The cylinders' come first. In both grids the ring changes slowest."""
        return self.rings * (PI_STEPS + MU_STEPS if self.spheres else PI_STEPS)

    @property
    def pi_edges(self) -> np.ndarray:
        return np.linspace(0, self.pi_max, PI_STEPS + 1)

    @property
    def mu_edges(self) -> np.ndarray:
        return np.linspace(0, 1, MU_STEPS + 1)

    @property
    def along(self) -> float:
        """No pair counts with a larger |Pi|."""
        return max(self.pi_max, float(self.edges[-1])) if self.spheres else self.pi_max

    @property
    def reach(self) -> float:
        return float(np.hypot(self.edges[-1], self.pi_max))

    @property
    def volumes(self) -> np.ndarray:
        """[cells] in (Mpc/h)³."""
        cylinders = np.pi * np.diff(self.edges**2) * 2 * self.pi_max / PI_STEPS
        spheres = 4 / 3 * np.pi * np.diff(self.edges**3) / MU_STEPS
        return np.append(cylinders.repeat(PI_STEPS), spheres.repeat(MU_STEPS))[: self.cells]

    def curvatures(self, position: np.ndarray) -> np.ndarray:
        """[n]: 1 over twice the distance of [n, 3] targets. A box is infinitely far away."""
        if not self.sky:
            return np.zeros(len(position), np.float32)
        return (0.5 / np.linalg.norm(position, axis=1)).astype(np.float32)

    def of_cylinders(self, values: np.ndarray) -> np.ndarray:
        """[..., rings, PI_STEPS], from [..., cells]."""
        return values[..., : self.rings * PI_STEPS].reshape(*values.shape[:-1], -1, PI_STEPS)

    def of_spheres(self, values: np.ndarray) -> np.ndarray:
        """[..., rings, MU_STEPS], from [..., cells]."""
        return values[..., self.rings * PI_STEPS :].reshape(*values.shape[:-1], -1, MU_STEPS)


def plain_grid_sums(
    offsets: np.ndarray, weight: np.ndarray, distance: float, grid: PairGrid
) -> np.ndarray:
    """[3, cells], for a target at `distance`, from [m, 3] offsets on its axes and [m] weights."""
    sight = offsets / 2 + [0, 0, distance] if grid.sky else np.array([[0.0, 0.0, 1.0]])
    sight = sight / np.linalg.norm(sight, axis=1, keepdims=True)
    r_p = np.linalg.norm(np.cross(offsets, sight), axis=1)
    apart = r_p >= SAME_SIGHT
    pi, r_p = abs((offsets * sight).sum(axis=1))[apart], r_p[apart]
    r = np.hypot(r_p, pi)
    spin2 = np.exp(2j * np.arctan2(offsets[apart, 1], offsets[apart, 0]))
    sums = []
    for term in weight[apart] * [np.ones(len(r)), spin2.real, spin2.imag]:
        cylinders, _, _ = np.histogram2d(r_p, pi, [grid.edges, grid.pi_edges], weights=term)
        spheres, _, _ = np.histogram2d(r, pi / r, [grid.edges, grid.mu_edges], weights=term)
        sums.append(np.append(cylinders, spheres)[: grid.cells])
    return np.array(sums)
