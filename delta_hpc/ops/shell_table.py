"""Shells around a target, as the kernels take them, and the plain definition of their sums.

For a tracer at the offset (dx, dy) across the line of sight and dz along it, let

    x = dx² + dy²           for rings, and that plus dz² for spheres
    t = clip(min((x - inner) rise, (outer - x) fall)) clip(peak - dz² slope)²

where clip keeps a value from 0 to 1. A shell sums w t, and w t (dx + i dy)² / x, over the tracers
and their weights w.
"""

from typing import NamedTuple

import numpy as np

# The columns of `Shells.table`. Lengths are squared, in (Mpc/h)².
INNER, RISE, OUTER, FALL, PEAK, SLOPE = range(6)
SHELL_FIELDS = 6


class Shells(NamedTuple):
    table: np.ndarray  # [shells, SHELL_FIELDS] float32, from the inside out
    spheres: bool

    @property
    def across(self) -> float:
        """No tracer counts that is farther across the line of sight, in Mpc/h."""
        return float(np.sqrt(self.table[:, OUTER].max()))

    @property
    def along(self) -> float:
        if self.spheres:
            return self.across
        return float(np.sqrt((self.table[:, PEAK] / self.table[:, SLOPE]).max()))

    @property
    def reach(self) -> float:
        return self.across if self.spheres else float(np.hypot(self.across, self.along))


def plain_shell_sums(offsets: np.ndarray, weight: np.ndarray, shells: Shells) -> np.ndarray:
    """[3, shells], for one target, from [m, 3] offsets on its own axes and [m] weights."""
    dx, dy, dz = offsets.T
    x = dx**2 + dy**2 + (dz**2 if shells.spheres else 0)
    inner, rise, outer, fall, peak, slope = shells.table.astype(float).T[:, :, None]
    across = np.clip(np.minimum((x - inner) * rise, (outer - x) * fall), 0, 1)
    share = weight * across * np.clip(peak - dz**2 * slope, 0, 1) ** 2
    spin2 = (dx + 1j * dy) ** 2 / (x + 1e-20)
    return np.stack([share.sum(axis=1), share @ spin2.real, share @ spin2.imag])
