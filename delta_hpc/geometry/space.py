"""Where galaxies live, the sky or a box, and each galaxy's own axes. Lengths are in Mpc/h."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Space:
    sky: bool
    period: float = 0.0  # the side of a periodic box; 0 without one

    @property
    def frame(self) -> str:
        return "north-east" if self.sky else "x-y"

    @property
    def coordinates(self) -> tuple[str, str, str]:
        return ("ra", "dec", "redshift") if self.sky else ("x", "y", "z")

    def axes(self, position: np.ndarray) -> np.ndarray:
        """[n, 3, 3]: the two sky axes and the line of sight of each galaxy, as rows.

        A box has one set for all, so n is 1 there.
        """
        return _north_east_up(position) if self.sky else np.eye(3)[None]


def _north_east_up(position: np.ndarray) -> np.ndarray:
    x, y, z = position.T
    # At a pole cos(dec) rounds to 6e-17, not 0, so x and y still carry the catalog's RA.
    across = np.sqrt(x * x + y * y)
    distance = np.sqrt(across * across + z * z)
    cos_ra, sin_ra, cos_dec, sin_dec = x / across, y / across, across / distance, z / distance
    north = -sin_dec * cos_ra, -sin_dec * sin_ra, cos_dec
    east = -sin_ra, cos_ra, np.zeros_like(x)
    up = cos_dec * cos_ra, cos_dec * sin_ra, sin_dec
    return np.stack([*north, *east, *up], axis=1).reshape(-1, 3, 3)


def unit_vectors(ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
    ra, dec = np.radians(ra_deg), np.radians(dec_deg)
    cos_dec = np.cos(dec)
    return np.stack([cos_dec * np.cos(ra), cos_dec * np.sin(ra), np.sin(dec)], axis=1)


def ra_dec_deg(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, y, z = position.T
    return wrap(np.degrees(np.arctan2(y, x)), 360), np.degrees(np.arctan2(z, np.hypot(x, y)))


def wrap(values: np.ndarray, period: float) -> np.ndarray:
    """Into [0, period). A plain modulo returns `period` itself for a tiny negative value.

    >>> wrap(np.array([-1e-20, 360.0, -0.5]), 360)
    array([  0. ,   0. , 359.5])
    """
    wrapped = values - period * np.floor(values / period)
    return np.where((wrapped >= 0) & (wrapped < period), wrapped, 0.0)
