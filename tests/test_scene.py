"""Targets that are not tracers."""

import numpy as np
import pytest
import torch
from support import clumps, direct_quadrupoles, scene_of, whole

from delta_hpc.cluster.ranks import World
from delta_hpc.data.columns import in_memory
from delta_hpc.data.store import Store
from delta_hpc.geometry.space import Space
from delta_hpc.graph.build import build_graph
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.scene import Points, Scene
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.shells import SHELLS
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.models.architecture import Architecture
from delta_hpc.training.backend import choose_ops, randomise

K, TRACERS, TARGETS = 6, 400, 50


def nearest(places, position, period=0.0):
    offsets = position - places[:, None]
    offsets = offsets - period * np.round(offsets / period) if period else offsets
    return np.square(offsets).sum(axis=2).argsort(axis=1, kind="stable")[:, :K]


def test_targets_far_outside_the_tracers_find_their_neighbours():
    space, position = Space(sky=False), clumps(TRACERS, 30)
    places = np.array([[900.0, 0, 0], [901, 0, 0]])
    targets, tracers = (in_memory(space, position=each) for each in (places, position))
    table, _ = find_neighbours(targets, np.arange(2), K, None, tracers=tracers)
    np.testing.assert_array_equal(table, nearest(places, position))


@pytest.mark.parametrize(("sky", "period"), [(False, 90.0), (True, 0.0)])
@pytest.mark.parametrize("kind", ["equivariant", "paper"])
def test_a_target_is_predicted_as_a_galaxy_that_nobody_sees(kind, sky, period, tmp_path):
    space, rng = Space(sky, period), np.random.default_rng(0)
    shift = sky * np.array([900, -45, 500])
    position, places = clumps(TRACERS, 90) + shift, 90 * rng.random((TARGETS, 3)) + shift
    places[0] = position[0]  # the same row number and place, and still another point
    colour = rng.normal(size=(TRACERS + TARGETS, 1)).astype("f4")
    tracers = scene_of(space, position, K, None, properties=colour[:TRACERS]).tracers
    targets = in_memory(space, 16, position=places, properties=colour[TRACERS:])
    neighbourhood = Neighbourhood(K, None, True, close=True)
    build_graph(targets, tmp_path / "graph", neighbourhood, World(), 1, "tree", tracers.catalog)
    graph, table = Store(tmp_path / "graph"), nearest(places, position, period)
    wide = [direct_quadrupoles(np.vstack([p, position]), period, sky, [0])[0] for p in places]
    np.testing.assert_array_equal(whole(graph)["neighbours"], table)
    np.testing.assert_allclose(whole(graph)["wide"][:, :, -SHELLS:], wide, atol=1e-4, rtol=1e-5)

    # One catalog of both, in which no list of neighbours holds a target.
    own = whole(tracers.graph)
    together = Scene.of(
        in_memory(space, position=np.vstack([position, places]), properties=colour),
        in_memory(
            space,
            neighbours=np.vstack([own["neighbours"], table]).astype("i4"),
            wide=np.vstack([own["wide"], whole(graph)["wide"]]),
        ),
    )
    model = Architecture(kind, 16, [0], [1]).build(choose_ops("cpu")).requires_grad_(False)
    randomise(model, 0)
    rows = np.arange(TARGETS)
    expected = model(model.prepare(cut_tile(together, TRACERS + rows)))
    found = model(model.prepare(cut_tile(Scene(Points(targets, graph), tracers), rows)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert expected.abs().mean() > 0.05
