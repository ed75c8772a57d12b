"""The direction toward neighbours that are close on the sky but far in redshift.

No tide joins such a pair. If shapes point at them, the light of one has leaked into the other's
shape, and the same will have happened between true neighbours. Lensing has the other sign.
"""

import numpy as np
from scipy.spatial import cKDTree

from delta_hpc.constants import scientific
from delta_hpc.geometry.space import Space

BLEND_ARCSEC = scientific(15.0)  # a neighbour at this angle counts half
BLEND_REACH_ARCSEC = scientific(60.0)
BLEND_NEIGHBOURS = scientific(3)
UNRELATED_DISTANCE = scientific(100.0)  # Mpc/h
_ARCSEC = np.radians(1 / 3600)


def toward_unrelated(position: np.ndarray) -> np.ndarray:
    """[2, n], for the galaxies of one piece of sky at [n, 3] positions."""
    distance = np.linalg.norm(position, axis=1)
    direction = position / distance[:, None]
    tree = cKDTree(direction, balanced_tree=False, compact_nodes=False)
    angle, nearest = tree.query(
        direction, BLEND_NEIGHBOURS + 1, distance_upper_bound=BLEND_REACH_ARCSEC * _ARCSEC
    )
    galaxy, slot = np.nonzero(np.isfinite(angle) & (angle > 1e-3 * _ARCSEC))
    other = nearest[galaxy, slot]
    weight = 1 / (1 + (angle[galaxy, slot] / (BLEND_ARCSEC * _ARCSEC)) ** 2)
    weight[abs(distance[other] - distance[galaxy]) < UNRELATED_DISTANCE] = 0
    axes = Space(sky=True).axes(position[galaxy])
    north, east = np.einsum("nab,nb->an", axes[:, :2], direction[other] - direction[galaxy])
    spin2 = weight * (north + 1j * east) ** 2 / (north**2 + east**2)
    return np.array([np.bincount(galaxy, part, len(position)) for part in (spin2.real, spin2.imag)])
