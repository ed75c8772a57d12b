"""Sampled Shapley values: each neighbour's share of a galaxy's predicted kappa.

The players are the galaxy's k edges. The game's value is eta along the full prediction's
direction, so the shares add up to kappa, less what the wide quadrupoles give with no edge at all.
"""

import numpy as np
import torch

from delta_hpc.constants import scientific
from delta_hpc.data.schema import Column
from delta_hpc.data.subsets import split_rows
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.predict.ensemble import Ensemble

ORDERS = scientific(32)  # random orders of arrival, each with its reverse
COPIES_PER_TILE = scientific(32_768)  # it sets the order in which random numbers are drawn


def _for_tile(
    ensemble: Ensemble, rows: np.ndarray, fold: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    n, k = len(rows), ensemble.trained.neighbourhood.k
    arrival = rng.random((n, ORDERS, k)).argsort(axis=2)
    arrival = np.concatenate([arrival, k - 1 - arrival], axis=1)
    absent = torch.from_numpy(arrival[:, :, None, :] >= np.arange(k + 1)[:, None]).reshape(-1, k)
    # Each coalition is a copy of the galaxy with some edges cut. The galaxy itself comes last,
    # and so is the one that its neighbours see.
    copies = len(absent)
    tile = cut_tile(ensemble.scene, np.concatenate([rows.repeat(copies // n), rows]))
    separation = tile.squares[copies : copies + n, :, 0].sqrt().numpy()
    tile.neighbours[:copies][absent] = -1
    tile.spin2[:copies][absent] = 0
    eta = ensemble.on_tile(tile, fold).eta
    direction = eta[copies:] / (np.linalg.norm(eta[copies:], axis=1, keepdims=True) + 1e-30)
    worth = np.einsum("nosc,nc->nos", eta[:copies].reshape(n, 2 * ORDERS, k + 1, 2), direction)
    return separation, np.take_along_axis(np.diff(worth, axis=2), arrival, axis=2).mean(axis=1)


def shapley_values(
    ensemble: Ensemble, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[n, k] each: the neighbours of `rows`, their separations in Mpc/h, and their values."""
    k = ensemble.trained.neighbourhood.k
    folds = ensemble.folds(rows)
    galaxies_per_tile = max(1, COPIES_PER_TILE // (2 * ORDERS * (k + 1)))
    separation, values = np.empty((2, len(rows), k), np.float32)
    for fold in np.unique(folds):
        for some in split_rows(np.flatnonzero(folds == fold), galaxies_per_tile):
            separation[some], values[some] = _for_tile(ensemble, rows[some], fold, rng)
    return ensemble.scene.targets.graph.take(Column.NEIGHBOURS, rows), separation, values
