"""The prediction's response to lensing, R(ell).

Lensing moves a galaxy's neighbours and changes their number, so e_ia holds a part of the shear,
and that part depends on the angular scale. It is measured by putting in a wave of convergence
kappa that is the same at every redshift. The wave displaces the tracers, which shears them and
thins them by 2 kappa, and it adds to their weights by 5 s kappa, as magnification would.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.geometry.space import Space
from delta_hpc.graph.direct import DirectGraph
from delta_hpc.graph.scene import Points, Scene
from delta_hpc.graph.selection import selection_around, wide_quadrupoles
from delta_hpc.predict.ells import ELLS
from delta_hpc.predict.ensemble import Ensemble
from delta_hpc.predict.patches import Overlay, Patch, Surroundings, tracer_weights

# Small enough to be linear, and large enough to swap many neighbours.
WAVE_KAPPA = scientific(0.04)
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the range from 0 to 1 evenly
_SKY = Space(sky=True)


@njit(cache=True, nogil=True, error_model="numpy")
def _displaced(
    position: np.ndarray, vector: np.ndarray, amplitude: float, phase: float
) -> np.ndarray:
    """[n, 3] positions, each turned along the part of `vector` that is across its line of sight."""
    moved = np.empty_like(position)
    for i, (x, y, z) in enumerate(position):
        distance = np.sqrt(x * x + y * y + z * z)
        along = (x * vector[0] + y * vector[1] + z * vector[2]) / distance
        step = 2 * amplitude * np.sin(along + phase)
        across_squared = vector[0] ** 2 + vector[1] ** 2 + vector[2] ** 2 - along**2
        shrink = 1 / np.sqrt(1 + step**2 * across_squared)  # the distance stays the same
        for axis in range(3):
            across = distance * vector[axis] - along * position[i, axis]
            moved[i, axis] = shrink * (position[i, axis] + step * across)
    return moved


class Wave(NamedTuple):
    vector: np.ndarray  # [3] of length ell, across the line of sight of its patch
    phase: float
    kappa: float
    slope: float  # s

    @classmethod
    def for_patch(cls, patch: Patch, ell: float, slope: float) -> "Wave":
        north, east, _ = _SKY.axes(patch.position[len(patch.position) // 2, None])[0]
        angle = np.pi * (_GOLDEN * patch.number + ell)
        vector = ell * (np.cos(angle) * north + np.sin(angle) * east)
        phase = 2 * np.pi * _GOLDEN**2 * patch.number
        return cls(vector, phase, WAVE_KAPPA / max(1, abs(slope)), slope)

    @property
    def _amplitude(self) -> float:
        return self.kappa / (self.vector @ self.vector)

    def displaced(self, position: np.ndarray) -> np.ndarray:
        return _displaced(position, self.vector, self._amplitude, self.phase)

    def magnification(self, position: np.ndarray) -> np.ndarray:
        """[n]: 1 + 5 s kappa."""
        along = position @ self.vector / np.sqrt(np.einsum("ij,ij->i", position, position))
        across_squared = self.vector @ self.vector - along**2
        kappa = self._amplitude * np.cos(along + self.phase) * across_squared
        return (1 + 5 * self.slope * kappa).astype(np.float32)

    def shear(self, position: np.ndarray) -> np.ndarray:
        """[n, 2], in the frame north-east."""
        north, east, along = (_SKY.axes(position) @ self.vector).T
        size = self._amplitude * np.cos(along + self.phase)
        return np.stack([size * (north**2 - east**2), size * 2 * north * east], axis=1)


def _lensed_stand_in(wave: Wave, randoms: Surroundings, is_stand_in: np.ndarray) -> Columns:
    """A stand-in is made of the galaxies' own places, so it is lensed with them."""
    position = np.where(is_stand_in[:, None], wave.displaced(randoms.position), randoms.position)
    weight = randoms.weight * np.where(is_stand_in, wave.magnification(randoms.position), 1)
    return randoms.columns(weight, position)


def _lensed_catalog(catalog: Columns, wave: Wave, weighted: bool) -> Columns:
    def weight(rows: np.ndarray) -> np.ndarray:
        own = tracer_weights(catalog, rows) if weighted else 1
        return own * wave.magnification(catalog.take(Column.POSITION, rows))

    def position(rows: np.ndarray) -> np.ndarray:
        return wave.displaced(catalog.take(Column.POSITION, rows))

    return Overlay(catalog, {Column.POSITION: position, Column.TRACER_WEIGHT: weight})


def wave_sums(
    ensemble: Ensemble, patch: Patch, randoms: Columns | None, slope: float
) -> np.ndarray:
    """[2, bins, ells]: the fields of a `WaveSums`, for one patch.

    Only the patch's own neighbours are found anew. Those of the other nodes move with them, and
    say nothing of a direction.
    """
    catalog, graph = ensemble.targets, ensemble.scene.targets.graph
    neighbourhood, tracers = patch.neighbourhood, patch.tracers
    selection = stand_in = None
    if Column.SELECTION in graph:
        selection = graph.take(Column.SELECTION, patch.rows)
    if selection is not None and randoms and randoms.attributes.stand_in_share:
        nearby = Surroundings(randoms, patch.position)
        stand_in = nearby, randoms.take(Column.STAND_IN, nearby.rows)
    sums = []
    for ell in ELLS:
        wave = Wave.for_patch(patch, ell, slope)
        lensed = _lensed_catalog(catalog, wave, ensemble.trained.neighbourhood.selection)
        position = wave.displaced(patch.position)
        computed = {}
        if stand_in:
            selection = selection_around(position, _lensed_stand_in(wave, *stand_in), neighbourhood)
        if selection is not None:
            computed[Column.SELECTION] = patch.lookup(selection)
        if neighbourhood.wide:
            weight = patch.own_weight * wave.magnification(tracers.position)
            moved = tracers.columns(weight, wave.displaced(tracers.position))
            wide = wide_quadrupoles(position, moved, neighbourhood, selection)
            computed[Column.WIDE] = patch.lookup(wide)
        own_graph = Overlay(DirectGraph(patch.candidates, lensed), computed)
        scene = Scene(Points(lensed, own_graph), Points(lensed, graph), neighbourhood)
        change = ensemble.e_ia(patch.rows, scene) - patch.e_ia
        shear = wave.shear(patch.position)
        sums.append([patch.by_bin((each * shear).sum(axis=1)) for each in (change, shear)])
    return np.stack(sums, axis=2)
