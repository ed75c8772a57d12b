"""The survey mock, checked mostly from the files that it writes."""

from functools import cache

import fitsio
import numpy as np
import pyarrow.parquet as pq
import pytest
import treecorr
import yaml
from scipy import stats

from delta_hpc.geometry.space import Space, unit_vectors
from delta_hpc.mocks import cone, randoms, universe
from delta_hpc.mocks.draws import Draws
from delta_hpc.mocks.lens import Lens
from delta_hpc.mocks.populations import Populations
from delta_hpc.mocks.settings import NO_EFFECTS, Survey
from delta_hpc.mocks.universe import CELL, Galaxies, Universe
from delta_hpc.mocks.write import write_mock

SKY = Space(sky=True)
PATCH = {"ra_width_deg": 24, "dec_min_deg": 0, "dec_max_deg": 24, "redshift_max": 0.3}
ALL_SKY = {"ra_width_deg": 360, "dec_min_deg": -90, "dec_max_deg": 90}
UNLIKELY = 1e-4  # a test fails below this p-value


class Mock:
    """A mock without effects, but for those that are named."""

    def __init__(self, folder, **settings):
        self.config = write_mock(Survey(**NO_EFFECTS | PATCH | {"randoms": 0} | settings), folder)
        self.folder = folder
        self.galaxies = np.sort(self.fits("desi/*.fits"), order="TARGETID")
        self.ra, self.dec = self.galaxies["TARGET_RA"], self.galaxies["TARGET_DEC"]
        self.shear = self.galaxies["G1"] + 1j * self.galaxies["G2"]
        self.expected_e = self.galaxies["IA1"] + 1j * self.galaxies["IA2"]
        # Where no shape is missing or extra, the two files' IDs sort alike.
        self.shapes = pq.read_table(folder / "euclid").sort_by("object_id")
        self.e1, self.e2 = (self.shapes[f"she_lensmc_e{i}"].to_numpy() for i in (1, 2))
        self.e = -(self.e1 + 1j * self.e2)  # as north-east

    def fits(self, pattern):
        return np.concatenate([fitsio.read(path) for path in sorted(self.folder.glob(pattern))])


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    one_universe = cache(Universe)  # making it is most of a small mock's time

    @cache
    def make(**settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cone, "Universe", one_universe)
            return Mock(tmp_path_factory.mktemp("mock"), **settings)

    return make


@pytest.fixture(scope="module")
def lens():
    return Lens(Universe(512, 0).contrast, CELL, shear_rms=0.02, far=1000)


def directions(count):
    vectors = np.random.default_rng(7).normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def moved(axes, north_rad, east_rad):
    vectors = axes[:, 2] + north_rad * axes[:, 0] + east_rad * axes[:, 1]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def around_zero(ra_deg):
    return (ra_deg + 180) % 360 - 180


def mean_and_error(values):
    return values.mean(), values.std() / np.sqrt(len(values))


def test_the_lens_gives_the_derivatives_of_the_matters_lensing_potential():
    waves, phases = 2 * np.pi / 512 * np.array([[2, 1, 0], [0, -1, 2], [1, 0, -2]]), [0.3, 2, 4]
    grid = CELL * np.moveaxis(np.indices((128, 128, 128)), 0, -1)
    lens = Lens(np.cos(grid @ waves.T + phases).sum(axis=-1), CELL, shear_rms=0.02, far=900)
    axes, h = SKY.axes(directions(100)), 1e-3
    distance = np.linspace(400, 1400, 100)[:, None]

    def psi(north, east):
        chi = distance * (np.arange(2000) + 0.5) / 2000
        points = chi[..., None] * moved(axes, north * h, east * h)[:, None]
        phi = -np.cos(points @ waves.T + phases) @ (1 / (waves**2).sum(axis=1))
        return ((distance - chi) / chi * phi).sum(axis=1)

    north_north = (psi(1, 0) - 2 * psi(0, 0) + psi(-1, 0)) / h**2
    east_east = (psi(0, 1) - 2 * psi(0, 0) + psi(0, -1)) / h**2
    north_east = (psi(1, 1) - psi(1, -1) - psi(-1, 1) + psi(-1, -1)) / (4 * h**2)
    expected = {
        "deflection_rad": (psi(1, 0) - psi(-1, 0) + 1j * (psi(0, 1) - psi(0, -1))) / (2 * h),
        "shear": (north_north - east_east) / 2 + 1j * north_east,
        "convergence": (north_north + east_east) / 2,
    }
    found = lens.at(distance * axes[:, 2])
    strength = np.linalg.norm(found.shear) / np.linalg.norm(expected["shear"])
    for name, values in expected.items():
        error = np.linalg.norm(getattr(found, name) - strength * values)
        assert error < 0.02 * np.linalg.norm(strength * values), name


def test_the_lens_shears_and_magnifies_exactly_as_it_moves_positions(lens):
    axes, h = SKY.axes(directions(500)), 1e-6

    def deflection(north_rad, east_rad):
        there = SKY.axes(moved(axes, north_rad, east_rad))
        angle = lens.at(700 * there[:, 2]).deflection_rad
        return angle.real[:, None] * there[:, 0] + angle.imag[:, None] * there[:, 1]

    changes = [deflection(h, 0) - deflection(-h, 0), deflection(0, h) - deflection(0, -h)]
    (nn, ne), (en, ee) = np.einsum("anx,nbx->abn", changes, axes[:, :2]) / (2 * h)
    found = lens.at(700 * axes[:, 2])
    np.testing.assert_allclose(ne, en, atol=1e-6)
    np.testing.assert_allclose((nn - ee) / 2 + 1j * ne, found.shear, atol=1e-6)
    np.testing.assert_allclose((nn + ee) / 2, found.convergence, atol=1e-6)


def test_the_shear_grows_with_distance_to_its_setting(lens):
    near, middle, far = (lens.at(distance * directions(20_000)) for distance in (250, 500, 1000))
    assert [far.shear.real.std(), far.shear.imag.std()] == pytest.approx([0.02, 0.02], rel=0.05)
    assert 2 * near.shear.std() < middle.shear.std() < far.shear.std() / 2


def test_background_shapes_are_tangential_around_foreground_galaxies(mock):
    # At any other slope, the foreground changes the number of galaxies behind it as well.
    found = mock(**ALL_SKY, scenario="none", shear=0.05, magnification_slope=0.4, density=6e-5)
    # The shapes hold this shear, in TreeCorr's frame. It stands in for them, without their noise.
    g1, g2 = -found.shear.real, -found.shear.imag
    for fit in stats.linregress(g1, found.e1), stats.linregress(g2, found.e2):
        assert abs(fit.slope - 1) < 4 * fit.stderr < 0.1
    # Sixteen patches give errors that include the variance of the matter.
    patch = found.ra // 45 * 2 + (found.dec > 0)
    columns = {"ra": found.ra, "dec": found.dec, "g1": g1, "g2": g2, "patch": patch}

    def catalog(rows):
        chosen = {name: values[rows] for name, values in columns.items()}
        return treecorr.Catalog(**chosen, ra_units="deg", dec_units="deg")

    def tangential_sigma(lenses, sources):
        # The matter is smooth below 4 Mpc/h, which is 0.6 degrees at the lenses.
        errors = {"var_method": "jackknife", "cross_patch_weight": "match"}
        pairs = treecorr.NGCorrelation(min_sep=1, max_sep=4, nbins=1, sep_units="deg", **errors)
        pairs.process(catalog(lenses), catalog(sources), num_threads=1)
        return pairs.xi[0] / np.sqrt(pairs.varxi[0])

    front, back = found.galaxies["Z"] < 0.17, found.galaxies["Z"] > 0.22
    assert tangential_sigma(lenses=front, sources=back) > 4
    assert abs(tangential_sigma(lenses=back, sources=front)) < 4


@pytest.mark.parametrize("slope", [0, 0.4, 1])
def test_counts_change_by_5s_minus_2_times_the_convergence(slope, mock):
    shell = {"redshift_min": 0.33, "redshift_max": 0.4}
    plain, lensed = mock(**shell), mock(**shell, shear=0.02, magnification_slope=slope)

    def summed(found, weights=None):
        pixels = {"bins": 12, "range": [(-12, 12), (0, 24)], "weights": weights}
        return np.histogram2d(around_zero(found.ra), found.dec, **pixels)[0].ravel()

    convergence = summed(lensed, lensed.galaxies["CONVERGENCE"]) / summed(lensed)
    fit = stats.linregress(convergence, summed(lensed) / summed(plain))
    assert fit.stderr < 0.25 and abs(fit.slope - (5 * slope - 2)) < 4 * fit.stderr


@pytest.mark.parametrize(
    "sky",
    [{"redshift_error": 0.02}, ALL_SKY | {"redshift_max": 0.08}],
    ids=["patch", "all sky"],
)
def test_randoms_follow_galaxies_that_do_not_cluster(sky, tmp_path, monkeypatch):
    monkeypatch.setattr(universe, "HALO_BIAS", 0)
    monkeypatch.setattr(universe, "SATELLITE_SHARE", 0)
    monkeypatch.setattr(randoms, "MOST_TRIED_PER_FILE", 100_000)
    effects = {"masked": 0.2, "stripe_amplitude": 0.5, "falloff_redshift": 0.2, "randoms": 4}
    found = Mock(tmp_path, density=0.005, **effects, **sky)
    points = found.fits("randoms/*.ran.fits")
    assert len(np.unique(points["RA"])) == len(points) and (points["WEIGHT"] == 1).all()
    assert stats.binomtest(len(found.ra), len(found.ra) + len(points), 1 / 5).pvalue > UNLIKELY

    def cells(ra_deg, dec_deg, redshift):
        return {
            "holes": np.floor(2 * ra_deg) * 1000 + np.floor(2 * dec_deg),
            "RA": np.floor(ra_deg),
            "stripes": np.floor(dec_deg % 3 * 4),
            "Dec": np.floor(dec_deg / 3),
            "redshift": np.floor(redshift / 0.005),
        }

    of_randoms = cells(points["RA"], points["DEC"], points["Z"])
    for name, of_galaxies in cells(found.ra, found.dec, found.galaxies["Z"]).items():
        labels = np.append(of_galaxies, of_randoms[name])
        is_random = np.arange(len(labels)) >= len(of_galaxies)
        table = stats.contingency.crosstab(is_random, labels).count
        assert stats.chi2_contingency(table).pvalue > UNLIKELY, name


def test_randoms_match_the_number_of_clustered_galaxies_over_a_large_volume(mock):
    deep = {"redshift_max": 0.6, "density": 3e-4, "randoms": 2, "velocities": 1}
    found = mock(**deep, shear=0.02, magnification_slope=1)
    assert len(found.fits("randoms/*")) / len(found.ra) == pytest.approx(2, rel=0.05)


def test_a_smaller_survey_is_exactly_a_part_of_a_larger_one(mock):
    """No galaxy that lensing, its speed or its redshift error brings in may be missing."""
    effects = {"shear": 0.1, "magnification_slope": 1, "velocities": 2, "redshift_error": 0.02}
    large = mock(**effects, density=2e-4, ra_width_deg=40, dec_min_deg=-10, dec_max_deg=35)
    small = mock(**effects, density=2e-4, dec_min_deg=1, redshift_min=0.24)
    inside = (np.abs(around_zero(large.ra)) <= 12) & (large.dec >= 1) & (large.dec <= 24)
    inside &= large.galaxies["Z"] >= 0.24
    np.testing.assert_array_equal(small.galaxies, large.galaxies[inside])
    np.testing.assert_array_equal(small.e, large.e[inside])


def test_stripes_and_the_psf_pattern_have_their_amplitudes_and_one_phase(mock):
    plain, striped = mock(), mock(stripe_amplitude=0.3, stripe_period_deg=4, psf_e1=0.02)
    kept = np.isin(plain.galaxies["TARGETID"], striped.galaxies["TARGETID"])
    wave = np.cos(2 * np.pi * plain.dec / 4)
    fit = stats.linregress(wave, kept)
    assert abs(fit.slope - 0.3 / 1.3) < 4 * fit.stderr
    assert abs(fit.intercept - 1 / 1.3) < 4 * fit.intercept_stderr
    np.testing.assert_allclose(striped.e1 - plain.e1[kept], 0.02 * wave[kept], atol=1e-6)
    np.testing.assert_array_equal(striped.e2, plain.e2[kept])


def test_subtracting_an_unlensed_mock_leaves_the_shear_even_at_the_pole(mock):
    cap = {"ra_width_deg": 360, "dec_min_deg": 84, "dec_max_deg": 90}
    plain, lensed = mock(**cap), mock(**cap, shear=0.02, magnification_slope=1)
    _, before, after = np.intersect1d(
        plain.galaxies["TARGETID"], lensed.galaxies["TARGETID"], return_indices=True
    )
    assert len(before) > 0.8 * len(plain.ra)
    for name in "Z", "COLOUR", "IS_SATELLITE":
        np.testing.assert_array_equal(plain.galaxies[name][before], lensed.galaxies[name][after])

    def major_axes(found, rows, e):
        axes = SKY.axes(unit_vectors(found.ra[rows], found.dec[rows]))
        half = np.angle(e)[:, None] / 2
        return np.cos(half) * axes[:, 0] + np.sin(half) * axes[:, 1]

    # Seitz and Schneider's inverse of a shear. Axes are compared in 3D, where north plays no part.
    e, g = lensed.e[after], lensed.shear[after]
    unlensed = (e - g) / (1 - g.conj() * e)
    np.testing.assert_allclose(np.abs(unlensed), np.abs(plain.e[before]), atol=1e-6)
    old, new = major_axes(plain, before, plain.e[before]), major_axes(lensed, after, unlensed)
    direction = unit_vectors(plain.ra[before], plain.dec[before])
    assert np.abs((np.cross(old, new) * direction).sum(axis=1)).max() < 1e-3


def test_red_galaxies_are_rounder_and_all_have_a_narrow_core_and_wide_tails(mock):
    found = mock(blue_share=0.4, blue_aligned=0.5)
    colour = found.galaxies["COLOUR"]
    red, blue = found.e[colour > 0.9], found.e[colour < 0.75]
    assert np.mean(colour < 0.84) == pytest.approx(0.4, abs=0.02)
    assert red.std() < 0.8 * blue.std() and np.abs(found.e).max() < 1
    assert stats.kurtosis(red.real) > 1 and stats.kurtosis(blue.real) > 0.2  # 0 for a Gaussian


def test_the_expected_ellipticity_is_the_mean_for_each_kind_of_galaxy(mock):
    found = mock(blue_share=0.4, blue_aligned=0.5)
    along_truth = np.exp(-2j * np.radians(found.galaxies["TRUE_PA"]))
    e, expected = found.e * along_truth, found.expected_e * along_truth
    assert np.abs(expected.imag).max() < 1e-5
    is_red, is_satellite = found.galaxies["COLOUR"] > 0.84, found.galaxies["IS_SATELLITE"]
    is_strong = expected.real > np.median(expected.real)
    for rows in is_red, ~is_red, is_satellite, ~is_satellite, is_strong, ~is_strong:
        for part in np.real, np.imag:
            mean, error = mean_and_error(part(e - expected)[rows])
            assert abs(mean) < 4 * error < expected.real[rows].mean() / 3


def test_blue_galaxies_are_not_aligned_by_default(mock):
    found = mock(blue_share=0.4, scenario="full")
    cosine = np.cos(np.angle(found.e) - 2 * np.radians(found.galaxies["TRUE_PA"]))
    blue = found.galaxies["COLOUR"] < 0.7
    mean, error = mean_and_error(cosine[blue])
    assert abs(mean) < 4 * error and not found.expected_e[blue].any()
    assert np.mean(cosine[found.galaxies["COLOUR"] > 0.95] > 0.9999) > 0.99


@pytest.mark.parametrize("scenario", ["none", "low", "high"])
def test_a_scenario_scatters_axes_as_in_the_box(scenario):
    """The box draws its tilts in 3D, by rejection, and the survey draws them from a table."""
    rows, axis = np.arange(100_000), directions(100_000)
    galaxies = Galaxies(axis, axis, axis, is_satellite=rows % 2 == 0)
    populations = Populations(Survey(**NO_EFFECTS, scenario=scenario))
    found = populations.intrinsic(galaxies, np.eye(3)[None], Draws((0,), rows))
    tilted = galaxies.noisy_axis(scenario, np.random.default_rng(0))
    true = np.exp(2j * np.arctan2(axis[:, 1], axis[:, 0]))
    in_box = np.angle(np.exp(2j * np.arctan2(tilted[:, 1], tilted[:, 0])) / true)
    for kind in galaxies.is_satellite, ~galaxies.is_satellite:
        assert stats.ks_2samp(np.angle(found.e / true)[kind], in_box[kind]).pvalue > UNLIKELY


def test_the_shape_survey_misses_some_galaxies_and_has_others_of_its_own(mock):
    found = mock(masked=0.3, without_shape=0.2, extra_shapes=2)
    ra, dec = (found.shapes[f"she_lensmc_{name}"].to_numpy() for name in ("ra", "dec"))
    has_redshift = np.isin(dec.round(11), found.dec.round(11))
    assert has_redshift.sum() / len(found.dec) == pytest.approx(0.8, abs=0.01)
    assert len(np.unique(found.shapes["object_id"])) == len(ra)
    in_holes = np.mean(np.histogram2d(around_zero(ra), dec, 48, [(-12, 12), (0, 24)])[0] == 0)
    assert in_holes == pytest.approx(0.3, abs=0.04)
    # A small sky has more or fewer holes than its setting, by chance.
    extras = 2 * (1 - in_holes) / (1 - 0.3)
    assert (~has_redshift).sum() / len(found.dec) == pytest.approx(extras, abs=0.03)


def test_the_config_names_what_the_mock_wrote(mock):
    found = mock(randoms=1, magnification_slope=0.7)
    catalog = yaml.safe_load(found.config.read_text())["catalog"]
    assert catalog["magnification_slope"] == 0.7 and catalog["properties"] == ["COLOUR"]
    (pattern,) = catalog["randoms"]["files"]
    named = {*catalog["randoms"]["position"].values(), catalog["randoms"]["weight"]}
    assert named == set(found.fits(pattern).dtype.names)
    assert "randoms" not in mock().config.read_text().partition("\n")[2]
    assert not (mock().folder / "randoms").exists()
