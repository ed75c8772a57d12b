"""The kernels of the correlation functions' cells, against a loop over every pair."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from support import clumps, offsets_from

from delta_hpc.data.columns import in_memory
from delta_hpc.geometry.space import Space
from delta_hpc.graph import wide
from delta_hpc.ops.pair_grid import PairGrid

EDGES = np.array([0.3, 1.1, 4.0, 13.0, 27.0])


def looped(position, weight, space, pi_max):
    """[n, 3, cells]: the cylinders, and then the spheres."""
    cylinders, spheres = (np.zeros((len(position), 3, 4, steps)) for steps in (6, 10))
    for i in range(len(position)):
        across, along = offsets_from(position, i, space.period, space.sky)
        r = np.hypot(abs(across), along)
        if space.sky:
            squares = (position**2).sum(axis=1)
            along = (squares - squares[i]) / np.linalg.norm(position + position[i], axis=1)
        r_p = np.sqrt(np.maximum(r**2 - along**2, 0))
        for j in np.flatnonzero(r_p > 1e-3):
            turn = 2 * np.angle(across[j])
            terms = weight[j] * np.array([1, np.cos(turn), np.sin(turn)])
            if EDGES[0] <= r_p[j] < EDGES[-1] and abs(along[j]) < pi_max:
                ring, step = np.sum(r_p[j] >= EDGES) - 1, int(6 * abs(along[j]) / pi_max)
                cylinders[i, :, ring, step] += terms
            if EDGES[0] <= r[j] < EDGES[-1]:
                spheres[i, :, np.sum(r[j] >= EDGES) - 1, int(10 * abs(along[j]) / r[j])] += terms
    return np.concatenate([each.reshape(len(each), 3, -1) for each in (cylinders, spheres)], axis=2)


def case(name, count):
    position = clumps(count, 70)
    space = Space(sky="sky" in name, period=70.0 if name == "periodic" else 0.0)
    shift = {"far sky": [3700, 0, 90], "sky around the observer": -35, "polar sky": [-35, -35, 90]}
    position += shift.get(name, 0)
    if space.sky:  # as a stand-in does: on one line of sight with the first
        position[1] = position[0] * (1 + 5 / np.linalg.norm(position[0]))
    weight = np.linspace(0, 2, count, dtype="f4")
    return position, weight, in_memory(space, 100, position=position, tracer_weight=weight)


@pytest.mark.parametrize("pi_max", [11.0, 33.0])
@pytest.mark.parametrize(
    "name", ["box", "periodic", "far sky", "sky around the observer", "polar sky"]
)
def test_every_pair_lands_in_its_cell(name, pi_max):
    position, weight, catalog = case(name, 400)
    grid = PairGrid(EDGES, pi_max, catalog.space.sky)
    expected = looped(position, weight, catalog.space, pi_max)
    assert (expected[:, 0].sum(axis=0) > 0).mean() > 0.8
    np.testing.assert_allclose(wide.grid_sums(position, catalog, grid), expected, atol=2e-3)
    cylinders = wide.grid_sums(position, catalog, grid._replace(spheres=False))
    np.testing.assert_allclose(cylinders, expected[:, :, :24], atol=2e-3)


def test_a_crowded_cell_is_still_counted_pair_by_pair(monkeypatch):
    monkeypatch.setattr(wide, "MOST_PER_CELL", 3)
    position, weight, catalog = case("box", 200)
    found = wide.grid_sums(position, catalog, PairGrid(EDGES, 20.0, sky=False))
    np.testing.assert_allclose(found, looped(position, weight, catalog.space, 20.0), atol=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
@pytest.mark.parametrize(("name", "spheres"), [("polar sky", True), ("box", False)])
def test_the_triton_kernel_counts_the_same(name, spheres):
    from delta_hpc.ops import triton_shells

    position, weight, catalog = case(name, 60)
    grid = PairGrid(EDGES, 33.0, catalog.space.sky, spheres)
    kernel = partial(triton_shells.grid_sums, "cuda" if torch.cuda.is_available() else "cpu")
    expected = looped(position, weight, catalog.space, 33.0)[:, :, : grid.cells]
    np.testing.assert_allclose(wide.grid_sums(position, catalog, grid, kernel), expected, atol=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
def test_a_device_is_used_only_if_its_kernel_agrees_with_the_plain_sums(monkeypatch):
    from delta_hpc import DeltaError
    from delta_hpc.ops import numba_shells, triton_shells

    def on_device(scale):
        return lambda device, *pairs: scale * numba_shells.grid_sums(*pairs)

    monkeypatch.setattr(triton_shells, "grid_sums", on_device(1))
    assert wide.grid_kernel("cuda:0").args == ("cuda:0",)
    monkeypatch.setattr(triton_shells, "grid_sums", on_device(1.01))
    with pytest.raises(DeltaError, match="Run the measure stage with"):
        wide.grid_kernel("cuda:0")
