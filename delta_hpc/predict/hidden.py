"""How much of the prediction's alignment with the tracers is real.

A prediction points at the very galaxies that it was made from, even where they lie by chance. So
its correlation with them can match that of the shapes however little of the true alignment it has
found. Tracers that it has never seen do not flatter it. A second prediction is made without a
random fifth of them, and is correlated with that fifth.
"""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column
from delta_hpc.graph.direct import DirectGraph
from delta_hpc.graph.radial import selection_direction, toward_tracers
from delta_hpc.graph.scene import Points, Scene
from delta_hpc.graph.selection import wide_quadrupoles
from delta_hpc.hashing import scramble
from delta_hpc.predict.ensemble import Ensemble
from delta_hpc.predict.patches import Overlay, Patch

ONE_HIDDEN_IN = scientific(5)


def _is_hidden(rows: np.ndarray) -> np.ndarray:
    return scramble(rows) % ONE_HIDDEN_IN == 0


def _without_the_hidden(ensemble: Ensemble, patch: Patch) -> np.ndarray:
    """[n, 2]: e_ia. In the shells the other tracers make up for them, so its size stays."""
    catalog, graph = ensemble.targets, ensemble.scene.targets.graph
    computed = {}
    selection = None
    if Column.SELECTION in graph:
        selection = graph.take(Column.SELECTION, patch.rows)
        computed[Column.SELECTION] = patch.lookup(selection)
    if patch.neighbourhood.wide:
        boost = np.where(_is_hidden(patch.tracers.rows), 0, ONE_HIDDEN_IN / (ONE_HIDDEN_IN - 1))
        others = patch.tracers.columns(patch.own_weight * boost)
        wide = wide_quadrupoles(patch.position, others, patch.neighbourhood, selection)
        computed[Column.WIDE] = patch.lookup(wide)
    thinned = Points(catalog, Overlay(DirectGraph(patch.candidates, hidden=_is_hidden), computed))
    return ensemble.e_ia(patch.rows, Scene(thinned, thinned, ensemble.trained.neighbourhood))


def hidden_sums(ensemble: Ensemble, patch: Patch, spare_randoms: Columns | None) -> np.ndarray:
    """[2, bins]: the fields of a `HiddenSums`, for one patch."""
    tracers = patch.tracers
    selection = selection_direction(patch.position, spare_randoms)
    fifth = tracers.weight * np.where(_is_hidden(tracers.rows), ONE_HIDDEN_IN, 0)
    unseen = toward_tracers(patch.position, tracers.columns(fifth), selection)
    seen = toward_tracers(patch.position, tracers.columns(tracers.weight), selection)
    products = _without_the_hidden(ensemble, patch) * unseen, patch.e_ia * seen
    return np.array([patch.by_bin(each.sum(axis=1)) for each in products])
