"""Cells across the line of sight: nested HEALPix pixels on the sky, x-y squares in a box."""

from dataclasses import dataclass, replace

import numpy as np

from delta_hpc.constants import scientific

FINEST_LEVEL = scientific(20)
OUTSIDE = -1


@dataclass(frozen=True)
class Cells:
    """A grid with 2**level cells along a box's side, or the HEALPix grid of that nside."""

    sky: bool
    level: int = FINEST_LEVEL
    x0: float = 0.0
    y0: float = 0.0
    side: float = 1.0

    def at(self, level: int) -> "Cells":
        return replace(self, level=level)

    def of(self, coordinates: np.ndarray) -> np.ndarray:
        """The cell of each row, from (ra, dec) in degrees or (x, y); `OUTSIDE` beyond the box."""
        first, second = coordinates[:, 0], coordinates[:, 1]
        if self.sky:
            from astropy import units
            from astropy_healpix import lonlat_to_healpix

            angles = first * units.deg, second * units.deg
            return lonlat_to_healpix(*angles, 2**self.level, order="nested")
        u, v = (first - self.x0) / self.side, (second - self.y0) / self.side
        inside = (np.minimum(u, v) >= 0) & (np.maximum(u, v) <= 1)
        n = 2**self.level
        column, row = (np.clip(w * n, 0, n - 1).astype(np.int64) for w in (u, v))
        return np.where(inside, column * n + row, OUTSIDE)

    def parents(self, cells: np.ndarray, level: int) -> np.ndarray:
        """The cells of a coarser level that hold these."""
        up = self.level - level
        if self.sky:
            return cells >> 2 * up
        column, row = np.divmod(cells, 2**self.level)
        return (column >> up << level) + (row >> up)

    def centres(self, cells: np.ndarray) -> np.ndarray:
        """[n, 3]: unit vectors on the sky, (x, y, 0) in a box."""
        if self.sky:
            from astropy_healpix import healpix_to_xyz

            return np.stack(healpix_to_xyz(cells, 2**self.level, order="nested"), axis=1)
        u, v = ((w + 0.5) * self.side / 2**self.level for w in np.divmod(cells, 2**self.level))
        return np.stack([self.x0 + u, self.y0 + v, np.zeros(len(cells))], axis=1)

    def finest_level(self, cells: np.ndarray, most: int) -> int:
        """The finest level at which `cells` fall into at most `most` cells."""
        level = 0
        while level < self.level and len(np.unique(self.parents(cells, level + 1))) <= most:
            level += 1
        return level
