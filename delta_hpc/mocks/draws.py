"""Random numbers that belong to a galaxy, whichever other galaxies a survey keeps."""

import zlib
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri


@dataclass(frozen=True)
class Draws:
    """Each purpose has a stream of its own, and a galaxy takes the number at its own row.

    So two mocks with one seed give a galaxy the same numbers, and can be subtracted.
    """

    seed: tuple[int, ...]
    rows: np.ndarray  # among all the galaxies of a cube, before any selection

    def where(self, kept: np.ndarray) -> "Draws":
        return Draws(self.seed, self.rows[kept])

    def stream(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([*self.seed, zlib.crc32(purpose.encode())])

    def uniform(self, purpose: str) -> np.ndarray:
        return self.stream(purpose).random(self.rows.max(initial=0) + 1)[self.rows]

    def normal(self, purpose: str) -> np.ndarray:
        return ndtri(self.uniform(purpose))
