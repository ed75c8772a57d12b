"""Sampled Shapley values: each neighbour's share of a galaxy's predicted kappa.

The players are the galaxy's k edges. The game's value is eta along the full prediction's
direction, so the shares add up to kappa, less what the wide quadrupoles give with no edge at all.
"""

import numpy as np
import torch

from delta_hpc.engine.ensemble import Ensemble
from delta_hpc.engine.feed import split_rows
from delta_hpc.graph.tiles import cut_tile

ORDERS = 32  # random orders of arrival, each with its reverse
COPIES_PER_TILE = 2**15


def _for_tile(
    ensemble: Ensemble, rows: np.ndarray, fold: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    n, k = len(rows), ensemble.models.around.k
    arrival = rng.random((n, ORDERS, k)).argsort(axis=2)
    arrival = np.concatenate([arrival, k - 1 - arrival], axis=1)
    absent = torch.from_numpy(arrival[:, :, None, :] >= np.arange(k + 1)[:, None]).reshape(-1, k)
    # Each coalition is a copy of the galaxy with some edges cut. The galaxy itself comes last,
    # and so is the one that its neighbours see.
    owned = np.concatenate([rows.repeat(len(absent) // n), rows])
    tile = cut_tile(ensemble.catalog, ensemble.feed.graph, owned)
    separation = tile.squares[len(absent) : len(owned), :, 0].sqrt().numpy()
    tile.neighbours[: len(absent)][absent] = -1
    tile.spin2[: len(absent)][absent] = 0
    eta = ensemble.on_tile(ensemble.networks[0].prepare(tile), fold)[0]
    direction = eta[-n:] / (np.linalg.norm(eta[-n:], axis=1, keepdims=True) + 1e-30)
    worth = np.einsum("nosc,nc->nos", eta[:-n].reshape(n, 2 * ORDERS, k + 1, 2), direction)
    return separation, np.take_along_axis(np.diff(worth, axis=2), arrival, axis=2).mean(axis=1)


def shapley_values(
    ensemble: Ensemble, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[n, k] each: the neighbours of `rows`, their separations in Mpc/h, and their values."""
    k, folds = ensemble.models.around.k, ensemble.folds(rows)
    separation, values = np.empty((2, len(rows), k), np.float32)
    for fold in np.unique(folds):
        for some in split_rows(
            np.flatnonzero(folds == fold), max(1, COPIES_PER_TILE // (2 * ORDERS * (k + 1)))
        ):
            separation[some], values[some] = _for_tile(ensemble, rows[some], fold, rng)
    return ensemble.feed.graph.take("neighbours", rows), separation, values
