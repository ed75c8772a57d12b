"""Rings, weights and randoms, from the kernel to a model's prediction."""

import numpy as np
import pytest
import treecorr
from support import clumps, offsets_from

from delta_hpc.data.columns import in_memory
from delta_hpc.geometry.space import Space, ra_dec_deg
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.radial import toward_tracers
from delta_hpc.graph.scene import Scene
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.selection import selection_around, wide_quadrupoles
from delta_hpc.graph.shells import KNOTS, SHELLS, cylinder, rings, spheres
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.graph.wide import shell_sums
from delta_hpc.ops.shell_table import plain_shell_sums


@pytest.mark.parametrize(
    ("sky", "period", "shift"),
    [(False, 90.0, 0), (True, 0.0, [3700, -45, 500]), (True, 0.0, -45)],
    ids=["box", "far", "around the observer"],
)
def test_weighted_rings_equal_a_direct_sum(sky, period, shift):
    position = clumps(700, 90) + np.array(shift)
    weight = np.random.default_rng(0).uniform(0, 2, 700).astype("f4")
    catalog = in_memory(Space(sky, period), 64, position=position, tracer_weight=weight)
    found = wide_quadrupoles(position, catalog, Neighbourhood(16, 40.0, True, True, True))
    for i in range(0, 700, 7):
        across, along = offsets_from(position, i, period, sky)
        spin2 = np.exp(2j * np.angle(across))
        for s in range(SHELLS):
            depth = min(40, 1.3 * np.hypot(8, KNOTS[s + 1]))
            share = weight * np.interp(abs(across) ** 2, KNOTS[s : s + 3] ** 2, [0, 1, 0])
            share *= np.clip(1 - (along / depth) ** 2, 0, 1) ** 2
            expected = share.sum(), share @ spin2.real, share @ spin2.imag
            np.testing.assert_allclose(found[i, :, s], expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "shells",
    [spheres(40), rings(30, np.full(SHELLS, 40), peak=2.5), cylinder(5, 20, 40)],
    ids=["spheres", "flat rings", "cylinder"],
)
def test_the_kernel_matches_the_plain_definition(shells):
    space, position = Space(sky=True), clumps(500, 120) + np.array([200, -60, 30])
    found = shell_sums(position, in_memory(space, position=position), shells, weighted=True)
    for place, axes, sums in zip(position, space.axes(position), found):
        expected = plain_shell_sums((position - place) @ axes.T, np.ones(500), shells)
        np.testing.assert_allclose(sums, expected, atol=0.02, rtol=1e-5)  # a cylinder's sharp edge


def test_the_direction_toward_the_tracers_is_treecorrs():
    rng, position = np.random.default_rng(0), clumps(1500, 80) + np.array([1500, 900, 2000])
    distance = np.linalg.norm(position, axis=1)
    thinner = 2700 + (distance - distance.mean()) / 10  # than the cut along the line of sight
    position *= (thinner / distance)[:, None]
    e = rng.normal(size=(2, 1500))
    toward = toward_tracers(position, in_memory(Space(True), position=position), 0 * e.T)
    ra, dec = ra_dec_deg(position)
    where = {"ra": ra, "dec": dec, "r": thinner, "ra_units": "deg", "dec_units": "deg"}
    theirs = treecorr.NGCorrelation(min_sep=5, max_sep=20, nbins=1, brute=True, num_threads=1)
    theirs.process(
        treecorr.Catalog(**where), treecorr.Catalog(**where, g1=-e[0], g2=-e[1]), metric="Rlens"
    )
    assert abs(theirs.xi[0]) > 0.003
    assert (toward * e.T).sum() / theirs.npairs[0] == pytest.approx(-theirs.xi[0], abs=2e-4)


def stripes(position):
    return np.cos(2 * np.pi * position[:, 0] / 50)


def striped(count, seed):
    """Unclustered points, in order along x, whose density follows the stripes."""
    rng = np.random.default_rng(seed)
    position = 300 * rng.random((2 * count, 3))
    position = position[2 * rng.random(2 * count) < 1 + 0.8 * stripes(position)]
    return position[position[:, 0].argsort()]


@pytest.mark.parametrize("in_rings", [True, False], ids=["rings", "spheres"])
@pytest.mark.parametrize("remedy", ["randoms", "weights"])
def test_stripes_leave_neither_the_shells_nor_the_nearest_neighbours_a_direction(in_rings, remedy):
    space, position = Space(False, 300.0), striped(40_000, 0)
    rows, neighbourhood = np.arange(len(position)), Neighbourhood(16, 40.0, True, in_rings, True)
    plain = in_memory(space, position=position)
    table, _ = find_neighbours(plain, rows, 16, 40.0)

    def leaks(catalog, selection=None):
        """In phase with the stripes: of the outer shells, and of the edges."""
        arrays = {"wide": wide_quadrupoles(position, catalog, neighbourhood, selection)}
        arrays |= {} if selection is None else {"selection": selection}
        graph = in_memory(space, neighbours=table, **arrays)
        tile = cut_tile(Scene.of(catalog, graph, neighbourhood), rows)
        directions = tile.wide[:, 1, 3:].sum(dim=1), tile.spin2[:, :, 0].sum(dim=1)
        return np.array([abs(np.cov(each, stripes(position))[0, 1]) for each in directions])

    if remedy == "randoms":
        randoms = in_memory(space, position=striped(200_000, 1))
        left = leaks(plain, selection_around(position, randoms, neighbourhood))
    else:
        weight = 1 / (1 + 0.8 * stripes(position))
        left = leaks(in_memory(space, position=position, tracer_weight=weight.astype("f4")))
    assert (left < 0.2 * leaks(plain)).all(), left / leaks(plain)
