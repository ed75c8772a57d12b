"""The prediction's response to shear. Lensing moves the neighbours, so e_ia holds some of it."""

import numpy as np

from delta_hpc.cluster import signals
from delta_hpc.cluster.ranks import World
from delta_hpc.constants import scientific
from delta_hpc.data.schema import Column, Ellipticity, ShapeConvention
from delta_hpc.data.subsets import Subset
from delta_hpc.graph.direct import MAX_SHEAR, DirectGraph
from delta_hpc.graph.scene import Points, Scene
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.predict.about import Response
from delta_hpc.predict.ensemble import Ensemble

PATCHES = scientific(24)
PATCH_ROWS = scientific(4096)


def why_not_cleaned(observed: ShapeConvention | None, learnt: ShapeConvention) -> str | None:
    if observed is None:
        return "the catalog has no shapes"
    if observed.angles_only:
        return "the input has only angles, not e1 and e2"
    if observed.kind is None:
        return "shape.kind (shear or distortion) is not set"
    if learnt.kind != observed.kind:
        return f"the models were not trained on shapes of the kind {observed.kind}"
    return None


def _responses(ensemble: Ensemble, rows: np.ndarray, component: int) -> np.ndarray:
    """[n]: the change of one component of e_ia, over the shear of that component that caused it."""
    targets, tracers = ensemble.targets, ensemble.scene.tracers.catalog
    neighbourhood = ensemble.trained.neighbourhood
    tracer_graph = target_graph = DirectGraph(tracers, neighbourhood)
    if not ensemble.scene.targets_are_tracers:
        target_graph = DirectGraph(targets, neighbourhood, tracers=tracers)
    scene = Scene(Points(targets, target_graph), Points(tracers, tracer_graph))
    folds = ensemble.folds(rows)
    responses = np.zeros(len(rows))
    for size in MAX_SHEAR, -MAX_SHEAR:
        shear = (size, 0.0) if component == 0 else (0.0, size)
        target_graph.shear = tracer_graph.shear = shear
        inputs = ensemble.prepare(cut_tile(scene, rows, shear))
        for fold in np.unique(folds):
            e = ensemble.on_inputs(inputs, fold).ellipticities[Ellipticity.IA]
            responses[folds == fold] += e[folds == fold, component].astype(float) / (2 * size)
    return responses


def measure_response(ensemble: Ensemble, world: World, kind: str | None) -> Response | None:
    """Weighted means over patches spread evenly through the galaxies with shapes, if any has."""
    catalog = ensemble.targets
    shapes = Subset(catalog, np.unique(catalog.census.cell), with_shapes=True)
    if not len(shapes):
        return None
    patches = min(PATCHES, len(shapes))
    starts = np.arange(patches + 1) * len(shapes) // patches
    # For each patch: the sums of w, of w times the response, and of w |e|².
    weights, responses, squares = np.zeros((3, patches))
    with world.together():
        for patch in world.share(patches):
            signals.check()
            rows = shapes.rows(starts[patch], min(starts[patch + 1], starts[patch] + PATCH_ROWS))
            weight = catalog.take(Column.WEIGHT, rows).astype(float)
            weights[patch] = weight.sum()
            responses[patch] = _responses(ensemble, rows, component=patch % 2) @ weight
            squares[patch] = np.square(catalog.take(Column.E, rows)).sum(axis=1) @ weight
    weights, responses, squares = world.total(np.array([weights, responses, squares]))
    mean = responses.sum() / weights.sum()
    scatter = np.square(responses - mean * weights).sum() * patches / max(patches - 1, 1)
    return Response(
        r_ia=mean,
        r_ia_error=np.sqrt(scatter) / weights.sum(),
        r_e=2 - squares.sum() / weights.sum() if kind == "distortion" else 1.0,
    )
