"""Applying the folds' models: each galaxy gets the one that never saw its part of the sky."""

from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data

from delta_hpc.catalog.columns import Columns
from delta_hpc.engine.feed import Feed, split_rows
from delta_hpc.engine.train import Setup
from delta_hpc.graph.folds import NO_FOLD
from delta_hpc.model import von_mises
from delta_hpc.model.equivariant import EquivariantNetwork
from delta_hpc.model.spec import Models


class Prediction(NamedTuple):
    """[n, 2] each, in the internal frame."""

    eta: np.ndarray
    e: np.ndarray  # the expected ellipticity
    linear: np.ndarray  # the same from the linear fit; 0 for the paper's model


class Ensemble:
    def __init__(self, setup: Setup, models: Models) -> None:
        self.models, self.catalog = models, setup.catalog
        self.networks = [
            models.network(f, setup.ops, setup.world.device) for f in range(len(models.fits))
        ]
        self.feed = Feed(self.networks[0], setup.catalog, setup.graph, setup.budget)

    def folds(self, rows: np.ndarray) -> np.ndarray:
        catalog: Columns = self.catalog
        fold_map = self.models.fold_map
        if fold_map.grid.sky != catalog.space.sky:
            return np.full(len(rows), NO_FOLD)
        if vars(fold_map.grid) == catalog.attrs["cells"]:
            return fold_map.fold(catalog.take("cell", rows))
        coordinates = catalog.take("coordinates" if catalog.space.sky else "position", rows)
        return fold_map.fold(fold_map.grid.of(coordinates))

    def members(self, fold: int) -> list[int]:
        return list(range(len(self.networks))) if fold == NO_FOLD else [fold]

    @torch.no_grad()
    def on_tile(self, tile: Data, fold: int) -> np.ndarray:
        """[3, n, 2]: the fields of a `Prediction`."""
        networks = [self.networks[member] for member in self.members(fold)]
        amplitude = float(np.mean([self.models.fits[m]["amplitude"] for m in self.members(fold)]))
        eta = torch.stack([network(tile) for network in networks]).mean(dim=0)
        fits = [n.linear_fit(tile) for n in networks if isinstance(n, EquivariantNetwork)]
        linear = sum(fits, torch.zeros_like(eta)) * (amplitude / 2 / len(networks))
        fields = torch.stack([eta, amplitude * von_mises.mean_direction(eta), linear])
        return fields.mT.cpu().numpy()

    def predict(self, rows: np.ndarray, folds: np.ndarray) -> Prediction:
        out = np.empty((3, len(rows), 2), np.float32)

        def fill() -> None:
            for fold in np.unique(folds).tolist():
                for some in split_rows(np.flatnonzero(folds == fold), self.feed.budget.tile_rows):
                    out[:, some] = self.on_tile(self.feed.cut(rows[some]), fold)

        self.feed.surviving(fill)
        return Prediction(*out)
