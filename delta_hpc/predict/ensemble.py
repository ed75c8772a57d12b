"""Applying the folds' models: each target gets the one that never saw its part of the sky."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from delta_hpc.data.folds import NO_FOLD
from delta_hpc.data.schema import Column, Ellipticity
from delta_hpc.data.subsets import split_rows
from delta_hpc.graph.tiles import Tile
from delta_hpc.models import von_mises
from delta_hpc.models.trained import TrainedModels
from delta_hpc.training.feed import Feed
from delta_hpc.training.setup import Setup


class Prediction(NamedTuple):
    """Every array is [n, 2] float32, in the internal frame."""

    eta: np.ndarray
    ellipticities: dict[str, np.ndarray]  # `Ellipticity.IA`, then the model's own outputs


def _rows_first(spin2: Tensor) -> np.ndarray:
    return spin2.T.cpu().numpy()


class Ensemble:
    def __init__(self, setup: Setup, trained: TrainedModels) -> None:
        self.trained = trained
        self.scene = setup.scene
        self.targets = setup.scene.targets.catalog
        self.models = [
            trained.model(fold, setup.ops, setup.world.device) for fold in range(len(trained.fits))
        ]
        self.feed = Feed(self.models[0], setup.scene, setup.budget)

    def folds(self, rows: np.ndarray) -> np.ndarray:
        """[n]: whose model predicts each target; `NO_FOLD` for the mean of all."""
        fold_map = self.trained.fold_map
        if fold_map.grid == self.targets.attributes.cells:
            return fold_map.fold(self.targets.take(Column.CELL, rows))
        return fold_map.fold_at(self.targets.coordinates(rows), sky=self.targets.space.sky)

    def prepare(self, tile: Tile) -> Any:
        """Inputs do not depend on the weights, so they serve the model of any fold."""
        return self.models[0].prepare(tile)

    @torch.no_grad()
    def on_inputs(self, inputs: Any, fold: int) -> Prediction:
        members = range(len(self.models)) if fold == NO_FOLD else [fold]
        models = [self.models[member] for member in members]
        amplitude = float(np.mean([self.trained.fits[member].amplitude for member in members]))
        eta = torch.stack([model(inputs) for model in models]).mean(dim=0)
        directions: dict[str, Tensor] = {Ellipticity.IA: von_mises.mean_direction(eta)}
        outputs = [model.outputs(inputs) for model in models]
        for name in outputs[0]:
            directions[name] = torch.stack([each[name] for each in outputs]).mean(dim=0)
        ellipticities = {name: _rows_first(amplitude * value) for name, value in directions.items()}
        return Prediction(_rows_first(eta), ellipticities)

    def predict(self, rows: np.ndarray, folds: np.ndarray) -> Prediction:
        """For the targets `rows`, of which there is at least one, each by the model of its fold."""
        eta = np.empty((len(rows), 2), np.float32)
        ellipticities: dict[str, np.ndarray] = {}

        def fill() -> None:
            for fold in np.unique(folds).tolist():
                for some in split_rows(np.flatnonzero(folds == fold), self.feed.budget.tile_rows):
                    found = self.on_inputs(self.feed.inputs(rows[some]), fold)
                    eta[some] = found.eta
                    for name, values in found.ellipticities.items():
                        ellipticities.setdefault(name, np.empty_like(eta))[some] = values

        self.feed.surviving(fill)
        return Prediction(eta, ellipticities)
