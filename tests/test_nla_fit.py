"""The model against plain integrals, and the fit against answers that are known."""

import bench_amplitude
import gaussian_field
import numpy as np
import pytest
from scipy.special import j1, jv

from delta_hpc import Config, InputError
from delta_hpc.geometry.cells import Cells
from delta_hpc.geometry.space import Space
from delta_hpc.measure.dispersion import fit_dispersion
from delta_hpc.measure.fit import Points, fit_amplitude, fit_bias
from delta_hpc.measure.power import Matter, Parameters
from delta_hpc.measure.projection import Projector, middle_mu
from delta_hpc.measure.regions import Regions
from delta_hpc.measure.stored import Statistic
from delta_hpc.measure.theory import WAVENUMBERS, Model, nla_model
from delta_hpc.ops.pair_grid import PairGrid


@pytest.mark.parametrize("dispersion", [0, 4.0])
def test_the_model_is_the_fourier_transform_of_its_spectra(dispersion):
    def power(k):
        return 1e6 * k / (1 + (k / 0.02) ** 2) ** 1.2 * np.exp(-4 * k**2)

    bias, f, pi_max, edges = 1.7, 0.8, 30.0, np.array([4.0, 10.0, 25.0])
    projector = Projector(PairGrid(edges, pi_max, sky=True), 0, np.ones(6))
    matter = Matter(power(WAVENUMBERS), 0.75, f, mpc_per_km_s=0.01, omega_m=0.3)
    model = nla_model(matter, projector, projector, True, 100 * dispersion)

    k = (np.arange(1000) + 0.5) * 2e-3
    across, along = k[:, None], k
    mu2 = along**2 / (across**2 + along**2)
    measure = power(np.hypot(across, along)) * across * 2e-3**2 / (2 * np.pi**2)
    measure = measure * np.exp(-((along * dispersion) ** 2) / 2)
    gg = measure * (bias + f * mu2) ** 2
    plus = measure * (bias + f * mu2) * (1 - mu2) * 0.0134 * 0.3 / 0.75
    window = 2 * np.sin(along * pi_max) / along
    for ring, (low, high) in enumerate([edges[:2], edges[1:]]):
        j0_in_ring = 2 * (high * j1(k * high) - low * j1(k * low)) / k / (high**2 - low**2)
        r = low + (np.arange(40) + 0.5) * (high - low) / 40
        j2_in_ring = jv(2, across * r) @ r / r.sum()
        sine = np.sqrt(1 - (mu := (np.arange(20) + 0.5) / 20) ** 2)
        xi = [
            ((jv(2, np.outer(s * sine, k)) @ plus) * np.cos(np.outer(s * mu, k))).sum(1) for s in r
        ]
        expected = {
            Statistic.W_GG: j0_in_ring @ gg @ window,
            Statistic.W_PLUS: j2_in_ring @ plus @ window,
            Statistic.XI_22: 5 / 24 * np.mean(3 * sine**2 * np.average(xi, 0, r**2)),
        }
        for statistic, value in expected.items():
            assert model.at(statistic, bias)[ring] == pytest.approx(value, rel=5e-3), statistic


def test_with_few_regions_the_errors_and_chi_squared_still_hold():
    """Ten correlated values from 20 regions, where an uncorrected inverse is twice too large."""
    rng, regions, falling = np.random.default_rng(0), 20, 1 / np.arange(1, 6)
    model = Model(
        {
            Statistic.W_GG: np.outer([0.1, 0.5, 1], falling),
            Statistic.XI_22: np.outer([0.1, 1], falling**1.5),
        }
    )
    truth = np.append(model.at(Statistic.W_GG, 2), 3 * model.at(Statistic.XI_22, 2))
    mixing = (np.eye(10) + 0.3) * np.repeat([1.5, 0.5], 5)
    pulls, tests = [], []
    for _ in range(1500):
        parts = truth + rng.normal(size=(regions, 10)) @ mixing
        samples = np.vstack([parts.mean(0), (parts.sum(0) - parts) / (regions - 1)])
        w_gg, xi, both = (
            Points(part, np.ones(part.shape[1], bool), regions)
            for part in (samples[:, :5], samples[:, 5:], samples)
        )
        bias = fit_bias(w_gg, model)
        amplitude = fit_amplitude(xi, model, Statistic.XI_22, bias)
        pulls.append([(bias.value - 2) / bias.error, (amplitude.value - 3) / amplitude.error])
        tests.append(both.goodness(truth, 0))
    np.testing.assert_allclose(np.mean(np.abs(pulls) < 1, axis=0), 0.68, atol=0.045)
    assert np.mean([test["chi2"] for test in tests]) == pytest.approx(10, rel=0.07)
    assert np.mean([test["p_value"] < 0.1 for test in tests]) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("view", bench_amplitude.VIEWS)
def test_a_gaussian_fields_amplitude_and_bias_come_back(view):
    """`tools/bench_amplitude.py` does this for many seeds, with shape noise."""
    field = gaussian_field.Field(shape_noise=0)
    fit = bench_amplitude.result_of(field, 0, view, rp_edges=[6, 9.5, 15, 24], pi_max=40).fit
    for key, true in ("a_ia", 5), ("a_ia_w_g+", 5), ("bias", field.bias):
        assert abs(fit[key] - true) < 3 * fit[f"{key}_error"] and fit[f"{key}_error"] < true / 5
    # The noise of the bias cancels in this product, which pins the model's constants.
    assert fit["a_ia"] * fit["bias"] == pytest.approx(5 * field.bias, rel=0.1)


@pytest.fixture(scope="module")
def smeared():
    """One Gaussian field, measured with random velocities of so many km/s in each pair."""
    field, scales = (
        gaussian_field.Field(shape_noise=0, density=6e-3),
        {"rp_edges": [6, 9.5, 15, 24]},
    )
    return lambda km_s, **settings: (
        bench_amplitude.result_of(field, 0, "box", km_s, pi_max=40, **scales, **settings).fit
    )


def test_random_velocities_are_fitted_and_leave_the_amplitude_as_it_was(smeared):
    still, moving = smeared(0), smeared(600)
    # A model without them loses a fifth of it.
    assert moving["a_ia"] * moving["bias"] == pytest.approx(still["a_ia"] * still["bias"], rel=0.08)
    for fit, true in (still, 0), (moving, 600):
        assert abs(fit["pair_dispersion_km_s"] - true) < 3 * fit["pair_dispersion_km_s_error"]
    given = smeared(600, pair_dispersion_km_s=0)
    assert given["pair_dispersion_km_s"] == 0 and given["pair_dispersion_km_s_error"] is None
    assert given["a_ia"] < 0.87 * moving["a_ia"]


@pytest.mark.parametrize(("true", "refused"), [(500, False), (3000, True)])
def test_the_dispersions_error_holds_and_one_beyond_the_model_is_noticed(true, refused):
    rng, regions, grid = np.random.default_rng(0), 50, PairGrid(np.array([6, 9.5, 15]), 40, True)

    def model(km_s):
        return np.outer([1, 0.5], 1 + ((km_s / 1000) ** 2 - 0.5) * middle_mu(grid) ** 2)

    fits = []
    for _ in range(300):
        parts = 3 * model(true) + rng.normal(0, 0.4, (regions, 2, 10))
        samples = np.vstack([parts.mean(0)[None], (parts.sum(0) - parts) / (regions - 1)])
        fits.append(fit_dispersion(samples, np.ones(2, bool), grid, model))
    assert {fit.too_large for fit in fits} == {refused}
    if not refused:
        held = [abs(fit.variance.value - true**2) < fit.variance.error for fit in fits]
        assert np.mean(held) == pytest.approx(0.68, abs=0.08)


def test_the_share_of_pairs_within_one_region_is_that_of_its_geometry():
    """For squares of side a, it is 1 - (4 r / a - r² / a²) / pi."""
    position = np.random.default_rng(0).random((100_000, 3)) * 400
    cells = Cells(sky=False, level=7, side=400)
    arrays = {"cell": cells.of(position), "weight": np.ones(len(position))}
    catalog = bench_amplitude.points(Space(False, 400), position, {"cells": cells}, **arrays)
    ratio = np.array([0.1, 0.3, 0.6])
    found = Regions(catalog, 16).share_within_one(100 * ratio, 0)
    np.testing.assert_allclose(found, 1 - (4 * ratio - ratio**2) / np.pi, atol=0.04)


def test_the_power_spectrum_follows_the_cosmology_unless_measure_says_otherwise(box_settings):
    def parameters(**sections):
        return Parameters.of(Config(output="run", **box_settings, **sections))

    desi, planck = parameters(), parameters(cosmology="Planck18", measure={"n_s": 1})
    assert (desi.omega_m, desi.omega_b) == pytest.approx((0.31377, 0.04930), abs=1e-5)
    assert (desi.h, desi.neutrino_mass_ev) == pytest.approx((0.6736, 0.06))
    assert (planck.sigma8, planck.omega_b, planck.n_s) == (0.8102, 0.04897, 1)
    bare = parameters(cosmology={"omega_m": 0.25})
    assert (bare.omega_m, bare.sigma8, bare.neutrino_mass_ev) == (0.25, desi.sigma8, 0)
    with pytest.raises(InputError, match=r"measure\.omega_b"):
        parameters(cosmology={"omega_m": 0.05})
