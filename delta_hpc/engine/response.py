"""The prediction's response to shear. Lensing moves the neighbours, so e_ia holds some of it."""

from typing import Any

import numpy as np

from delta_hpc.cluster import signals
from delta_hpc.cluster.ranks import World
from delta_hpc.engine.ensemble import Ensemble
from delta_hpc.graph.direct import MAX_SHEAR, DirectGraph
from delta_hpc.graph.folds import CELL, Selection
from delta_hpc.graph.tiles import cut_tile

PATCHES, PATCH_ROWS = 24, 4096


def why_not_cleaned(
    catalog_shape: dict[str, Any] | None, model_shape: dict[str, Any]
) -> str | None:
    if catalog_shape is None:
        return "the catalog has no shapes"
    if catalog_shape["angles_only"]:
        return "the input has only angles, not e1 and e2"
    if catalog_shape["kind"] is None:
        return "shape.kind (shear or distortion) is not set"
    if model_shape["kind"] != catalog_shape["kind"]:
        return f"the models were not trained on shapes of the kind {catalog_shape['kind']}"
    return None


def _patch_sums(ensemble: Ensemble, rows: np.ndarray, component: int) -> np.ndarray:
    """The weight, and the weighted sums of one component's response and of |e|²."""
    catalog, folds = ensemble.catalog, ensemble.folds(rows)
    graph, weight = DirectGraph(catalog, ensemble.models.around), catalog.take("weight", rows)
    response = np.zeros(len(rows))
    for shear in np.outer([MAX_SHEAR, -MAX_SHEAR], np.eye(2)[component]):
        graph.shear = float(shear[0]), float(shear[1])
        tile = ensemble.networks[0].prepare(cut_tile(catalog, graph, rows, graph.shear))
        for fold in np.unique(folds):
            e = ensemble.on_tile(tile, fold)[1]
            response += (folds == fold) * (e @ shear) / (2 * MAX_SHEAR**2)
    squares = np.square(catalog.take("e", rows)).sum(axis=1)
    return np.stack([np.ones(len(rows)), response, squares]) @ weight


def measure_response(ensemble: Ensemble, world: World) -> dict[str, float] | None:
    """R_ia and R_e: weighted means over patches spread evenly through the galaxies with shapes."""
    catalog = ensemble.catalog
    cells = np.unique(catalog.index("census")[:, CELL]).astype(np.int64)
    shapes = Selection(catalog, cells, with_shapes=True)
    if not len(shapes):
        return None
    patches = min(PATCHES, len(shapes))
    edges = np.arange(patches + 1) * len(shapes) // patches
    sums = np.zeros((patches, 3))
    with world.together():
        for patch in world.share(patches):
            signals.check()
            stop = min(edges[patch + 1], edges[patch] + PATCH_ROWS)
            sums[patch] = _patch_sums(ensemble, shapes.rows(edges[patch], stop), patch % 2)
    weights, responses, squares = world.total(sums).T
    mean = responses.sum() / weights.sum()
    scatter = np.square(responses - mean * weights).sum() * patches / max(patches - 1, 1)
    distortion = catalog.attrs["shape"]["kind"] == "distortion"
    return {
        "r_ia": mean,
        "r_ia_error": np.sqrt(scatter) / weights.sum(),
        "r_e": 2 - squares.sum() / weights.sum() if distortion else 1.0,
    }
