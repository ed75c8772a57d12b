import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.cosmology import FlatLambdaCDM, Planck18

from delta_hpc import InputError
from delta_hpc.geometry.curve import hilbert_keys
from delta_hpc.geometry.distances import comoving_distance, distance_table
from delta_hpc.geometry.space import Space, unit_vectors


def test_distances_match_the_desi_fiducial_values():
    found = comoving_distance(np.array([0.1, 0.5, 1, 2]), distance_table("desi"))
    np.testing.assert_allclose(found, [292.584, 1315.093, 2292.006, 3579.241], rtol=1e-5)


@pytest.mark.parametrize(
    ("setting", "model"), [("planck18", Planck18), (0.25, FlatLambdaCDM(70, 0.25))]
)
def test_distances_match_astropy(setting, model):
    redshift = np.array([0.003, 0.3, 3, 20])
    expected = model.comoving_distance(redshift).value * model.h
    np.testing.assert_allclose(
        comoving_distance(redshift, distance_table(setting)), expected, rtol=2e-5
    )


def test_an_unknown_cosmology_lists_the_known():
    with pytest.raises(InputError, match="Planck18"):
        distance_table("planck")


def test_the_curve_steps_only_between_adjacent_cells():
    cells = np.argwhere(np.ones((16, 16, 16))) + 0.5
    path = cells[hilbert_keys(cells, np.zeros(3), 16).argsort()]
    assert (np.abs(np.diff(path, axis=0)).sum(axis=1) == 1).all()


def test_local_axes_give_the_iau_position_angle():
    rng = np.random.default_rng(0)
    ra, dec = rng.uniform(0, 360, (2, 50)), rng.uniform(-89, 89, (2, 50))
    here, there = (SkyCoord(r * units.deg, d * units.deg) for r, d in zip(ra, dec))
    start, end = (unit_vectors(r, d) for r, d in zip(ra, dec))
    north, east, _ = np.einsum("nab,nb->an", Space(sky=True).axes(start), end - start)
    np.testing.assert_allclose(
        np.arctan2(east, north) % (2 * np.pi), here.position_angle(there).rad
    )
