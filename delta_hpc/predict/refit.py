"""Amplitudes for models that were trained on other galaxies than this catalog's.

The directions carry over from one catalog to another, but not how far the shapes follow them.
"""

import numpy as np

from delta_hpc.cluster import signals
from delta_hpc.cluster.ranks import World
from delta_hpc.constants import scientific
from delta_hpc.data.folds import FoldMap
from delta_hpc.data.schema import Column, Ellipticity
from delta_hpc.data.subsets import Subset
from delta_hpc.models.amplitudes import Amplitudes, Terms, fit_terms
from delta_hpc.predict.ensemble import Ensemble

# At most so many stretches of so many shapes, spread evenly, are used.
REFIT_STRETCHES = scientific(64)
REFIT_STRETCH_ROWS = scientific(32_768)


def refit_amplitudes(ensemble: Ensemble, world: World) -> Amplitudes | None:
    """For each of the catalog's own folds, from the shapes of the others.

    None if some fold would have no shapes to be fitted to.
    """
    catalog, targets = ensemble.targets, ensemble.scene.targets
    fold_map = FoldMap.of(catalog, len(ensemble.models))
    census = catalog.census
    if len(np.unique(fold_map.fold(census.cell[census.shapes > 0]))) < 2:
        return None
    terms = Terms.of(targets)
    shapes = Subset(catalog, fold_map.cells, with_shapes=True)
    stretches = min(-(-len(shapes) // REFIT_STRETCH_ROWS), REFIT_STRETCHES)
    products = np.zeros((fold_map.folds, *terms.products_shape))
    with world.together():
        for stretch in world.share(stretches):
            signals.check()
            rows = shapes.stretch(stretch, stretches, REFIT_STRETCH_ROWS)
            direction = ensemble.predict(rows).directions[Ellipticity.IA]
            folds = fold_map.fold(catalog.take(Column.CELL, rows))
            for fold in np.unique(folds):
                own = folds == fold
                products[fold] += terms.products(targets, rows[own], direction[own])
    products = world.total(products)
    fits = [fit_terms(terms, np.delete(products, fold, 0).sum(0)) for fold in range(fold_map.folds)]
    return Amplitudes(terms, [mean for mean, _ in fits], [variation for _, variation in fits])
