"""The permutation test: how much held-out accuracy is lost when one property is shuffled."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from delta_hpc.catalog.columns import Columns
from delta_hpc.cluster import signals
from delta_hpc.config import Explain
from delta_hpc.console import progress
from delta_hpc.engine.schedule import Recipe
from delta_hpc.engine.train import Setup
from delta_hpc.engine.trainer import Trainer
from delta_hpc.geometry.frames import agreement
from delta_hpc.graph.folds import SHAPES, FoldMap, Selection
from delta_hpc.hashing import scramble
from delta_hpc.model.spec import Models

CONTROL, DENSITY = "noise (control)", "local density"
POOL_ROWS = 2**16
SIGNIFICANT_SIGMA = 3.0


class _Offered(Columns):
    """The catalog with a noise control, and perhaps density, after its own properties.

    A shuffled property takes each galaxy's value from a galaxy drawn from the whole catalog.
    """

    def __init__(self, catalog: Columns, graph: Columns, density: bool) -> None:
        super().__init__(catalog.arrays | {"properties": None}, catalog.attrs)
        self.catalog, self.graph, self.density = catalog, graph, density
        self.names = [*catalog.attrs["properties"], *[DENSITY] * density, CONTROL]
        self.shuffled: int | None = None
        self.seed = 0
        self.pool = self._properties(np.arange(0, catalog.rows, -(-catalog.rows // POOL_ROWS)))

    def chunk(self, name: str, chunk: int) -> np.ndarray:
        return self.catalog.chunk(name, chunk)

    def index(self, name: str) -> np.ndarray:
        return self.catalog.index(name)

    def _properties(self, rows: np.ndarray) -> np.ndarray:
        columns = [self.catalog.take("properties", rows)] if "properties" in self.catalog else []
        columns += [np.log(self.graph.take("density", rows))] if self.density else []
        return np.column_stack([*columns, scramble(rows, self.seed, 1) / 2**31]).astype(np.float32)

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name != "properties":
            return self.catalog.take(name, rows)
        values = self._properties(rows)
        if self.shuffled is not None:
            values[:, self.shuffled] = self.pool[
                scramble(rows, self.seed, 2) % len(self.pool), self.shuffled
            ]
        return values


def _some(fold_map: FoldMap, cells: np.ndarray, share: float) -> np.ndarray:
    """A compact part of the cells."""
    order = fold_map.region(cells).argsort(kind="stable")
    return np.sort(cells[order[: max(1, round(share * len(cells)))]])


def _held_out_scores(trainer: Trainer, catalog: _Offered, test: Selection) -> np.ndarray:
    """[properties, 2]: the loss of improvement in percent, and its variance from shape noise."""
    feed, share = trainer.feed, trainer.world.share(len(test))
    feed.clear()

    def losses(tile: Data) -> Tensor:
        scores = [agreement(trainer.network(tile), tile.direction, torch)]
        for column in range(len(catalog.names)):
            catalog.shuffled = column
            eta = trainer.network(feed.cut(tile.rows.cpu().numpy()))
            scores.append(agreement(eta, tile.direction, torch))
        catalog.shuffled = None
        lost = 100 * (scores[0] - torch.stack(scores[1:])).double() / len(test)
        return torch.stack([lost.sum(dim=1), lost.square().sum(dim=1)], dim=1).flatten()

    def tiles() -> Any:
        catalog.shuffled = None
        return feed.tiles("test", lambda: test.rows(share.start, share.stop))

    return trainer.total(tiles, losses, 2 * len(catalog.names)).reshape(-1, 2)


def permutation_test(
    setup: Setup, models: Models, recipe: Recipe, settings: Explain
) -> list[dict[str, Any]] | None:
    """For each property, over fresh trainings that take turns through the folds."""
    shapes = setup.catalog.index("census")[:, SHAPES].sum()
    if shapes < 1000:
        return None
    catalog = _Offered(setup.catalog, setup.graph, settings.density or not models.properties)
    own, pool = len(models.properties), catalog.pool.astype(float)
    architecture = replace(
        models.architecture,
        property_mean=[*catalog.attrs["property_mean"], *pool[:, own:].mean(axis=0)],
        property_spread=[*catalog.attrs["property_spread"], *(pool[:, own:].std(axis=0) + 1e-9)],
    )
    fold_map, setup = FoldMap.of(catalog, models.fold_map.folds), replace(setup, catalog=catalog)
    share, results = min(1, settings.galaxies * fold_map.folds / (fold_map.folds - 1) / shapes), []
    with progress("permutation test", settings.repeats) as advance:
        for repeat in range(settings.repeats):
            fold, catalog.seed = repeat % fold_map.folds, recipe.seed + repeat
            training, validation = (_some(fold_map, cells, share) for cells in fold_map.split(fold))
            trainer = setup.trainer(
                architecture, replace(recipe, seed=catalog.seed), (training, validation)
            )
            trainer.start_from_linear_fit()
            while not trainer.schedule.finished:
                if trainer.step()[1]:
                    with setup.world.together():
                        raise signals.interruption()
            trainer.finish()
            held_out = _some(fold_map, fold_map.cells[fold_map.fold(fold_map.cells) == fold], share)
            results.append(
                _held_out_scores(trainer, catalog, Selection(catalog, held_out, with_shapes=True))
            )
            advance()
    lost, variance = np.array(results).T
    # Repeats that test on the same fold share its shape noise.
    noise = variance.mean(axis=1) / min(settings.repeats, fold_map.folds)
    errors = np.sqrt(np.maximum(lost.var(axis=1, ddof=1) / settings.repeats, noise))
    return [
        {
            "property": name,
            "lost": each.tolist(),
            "mean": each.mean(),
            "error": error,
            "informative": bool(each.mean() > SIGNIFICANT_SIGMA * error),
        }
        for name, each, error in zip(catalog.names, lost, errors)
    ]
