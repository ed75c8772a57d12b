"""A survey with edges and stripes, from its files to its metrics."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from null_cases import box_run
from scipy.spatial import cKDTree
from sky_cases import SKY, cone_config, e_ia_of, measured_response
from support import eta, predictions, write

from delta_hpc import pipeline
from delta_hpc.analysis import verdict
from delta_hpc.data.columns import in_memory
from delta_hpc.geometry.distances import distance_table, redshift_at
from delta_hpc.geometry.space import Space, ra_dec_deg
from delta_hpc.graph.radial import toward_tracers
from delta_hpc.graph.selection import selection_around as around
from delta_hpc.mocks.box import make_box
from delta_hpc.mocks.settings import Box

SIDE, NEAR = 340, 900  # a cube of the box mock, at this distance
HALF_DEG = 7.5
QUICK = {"train": {"steps": 12, "folds": 2}, "compute": {"processes": 1, "device": "cpu"}}
BINS = {"redshift": [0.3, 0.38, 0.5], "colour": [0, 1, 2]}


def stripes(dec):
    return np.cos(2 * np.pi * dec / 3)


def observed(x, y, z, rng):
    """Columns, and whether the survey sees each point. x points north, and y east."""
    position = np.stack([z + NEAR, y - SIDE / 2, x - SIDE / 2], axis=1)
    ra, dec = ra_dec_deg(position)
    ra = (ra + 180) % 360 - 150
    distance = np.linalg.norm(position, axis=1)
    inside = (abs(ra - 30) < HALF_DEG) & (abs(dec) < HALF_DEG)
    inside &= (distance > NEAR + 20) & (distance < NEAR + SIDE)
    seen = inside & (1.6 * rng.random(len(ra)) < 1 + 0.6 * stripes(dec))
    return {"ra": ra, "dec": dec, "z": redshift_at(distance, distance_table("desi"))}, seen


def where(columns, chosen):
    return {name: values[chosen] for name, values in columns.items()}


@pytest.fixture(scope="module")
def galaxies():
    """Alignments that double with distance. Those of blue galaxies are a third as large."""
    box, rng = make_box(Box(side=SIDE, scenario="full", density=4e-3)), np.random.default_rng(0)
    columns, seen = observed(box["x"], box["y"], box["z"], rng)
    red = rng.random(len(seen)) < 0.5
    ia = 0.1 * np.exp(2j * box["phi_true"]) * (1 + box["z"] / SIDE) * np.where(red, 1, 1 / 3)
    e = ia + 0.05 * (rng.normal(size=(len(ia), 2)) @ [1, 1j])
    colour = rng.normal(0.5 + red, 0.1)
    columns |= {"id": box["id"], "e1": e.real, "e2": e.imag, "colour": colour, "red": red}
    return where(columns, seen)


@pytest.fixture(scope="module")
def randoms(tmp_path_factory):
    rng = np.random.default_rng(1)
    columns, seen = observed(*SIDE * rng.random((3, 1_200_000)), rng)
    return write(tmp_path_factory.mktemp("randoms") / "randoms.parquet", where(columns, seen))


@pytest.fixture(scope="module")
def survey(galaxies, randoms, tmp_path_factory):
    catalog = {"properties": ["colour"], "magnification_slope": 1}
    folder = tmp_path_factory.mktemp("survey")
    config = cone_config(folder, galaxies, randoms, catalog, bins=BINS, **QUICK)
    return config, pipeline.run(config)


def slope(e, e_ia):
    return ((e - e.mean()) @ e_ia.conj()).real / np.sum(abs(e_ia) ** 2)


def test_the_amplitude_follows_redshift_and_colour_and_each_bin_has_its_own_scores(
    survey, galaxies
):
    (config, metrics), e = survey, galaxies["e1"] + 1j * galaxies["e2"]
    _, e_ia = e_ia_of(config)
    assert len(metrics["bins"]) == 4 and not verdict.warnings(metrics)
    for each in metrics["bins"]:
        inside = np.ones(len(e), bool)
        for column, (low, high) in zip(("z", "colour"), each["edges"].values()):
            inside &= (galaxies[column] >= low) & (galaxies[column] < high)
        assert each["galaxies"] == each["with_shape"] == inside.sum()
        assert each["slope"] == pytest.approx(slope(e[inside], e_ia[inside]), abs=0.01)
        assert each["slope"] == pytest.approx(1, abs=0.15) and each["detection_sigma"] > 5
        assert set(each) >= {"removed_fraction", "lensing_response", "trends", "b_mode_sigma"}
    assert (
        "0.3 &lt;= redshift &lt; 0.38, 1 &lt;= colour"
        in (config.output / "report.html").read_text()
    )


def test_predictions_hold_the_shapes_as_they_were_used(survey, galaxies):
    found = predictions(survey[0].output)
    assert "e1_clean" not in found and (found["weight"] == 1).all()
    for name, given in ("e1", "e1"), ("e2", "e2"), ("shape_id", "id"):
        np.testing.assert_allclose(found[name], galaxies[given], atol=1e-7)


@pytest.mark.parametrize("selection", ["randoms", "stand-in", "none"])
def test_a_psf_pattern_in_phase_with_the_stripes_is_not_detected(
    selection, galaxies, randoms, tmp_path, monkeypatch
):
    e1, e2 = 0.1 * np.random.default_rng(2).normal(size=(2, len(galaxies["id"])))
    columns = galaxies | {"e1": e1 + 0.02 * stripes(galaxies["dec"]), "e2": e2}
    config = cone_config(tmp_path, columns, randoms if selection == "randoms" else None, **QUICK)
    if selection == "none":  # what the check would show if the selection stayed in
        monkeypatch.setattr("delta_hpc.graph.build.selection_around", lambda *a: 0 * around(*a))
    pipeline.train(config)
    metrics = pipeline.evaluate(config)
    follows = [text for text in verdict.warnings(metrics) if "edges and completeness" in text]
    if selection == "none":
        assert metrics["detection_sigma"] > 5 and follows
    else:
        assert abs(metrics["detection_sigma"]) < 3 and not follows
        assert metrics["selection"] == selection and metrics["lensing_response"] is None
        assert "magnification_slope" in verdict.result_lines(metrics)[-1]


def test_the_stated_lensing_response_is_what_a_wave_in_the_files_does(survey, galaxies, tmp_path):
    config, metrics = survey
    stated = dict(zip(metrics["lensing_response"]["ell"], metrics["lensing_response"]["value"]))

    def magnified(columns, kappa):
        return columns | {"boost": 1 + 5 * kappa}, {"weight": "boost"}

    for ell in 160, 500:  # R has opposite signs there
        found = measured_response(tmp_path, config, galaxies, ell, magnified, directions=[0])
        assert abs(found) > 0.015 and stated[ell] == pytest.approx(found, abs=0.006)


def test_applied_models_get_their_amplitudes_refitted_out_of_fold(
    survey, galaxies, randoms, tmp_path
):
    def applied(name, scale):
        columns = galaxies | {"e1": scale * galaxies["e1"], "e2": scale * galaxies["e2"]}
        settings = QUICK | {"predict": {"model": survey[0].output}}
        config = cone_config(
            tmp_path / name, columns, randoms, {"properties": ["colour"]}, **settings
        )
        return pipeline.evaluate(config), predictions(config.output)

    metrics, small = applied("small", 1 / 6)
    assert metrics["amplitudes_refitted"] and metrics["slope"] == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(eta(small), eta(predictions(survey[0].output)))
    first = small["fold"] == 0
    metrics, uneven = applied("uneven", np.where(first, 1 / 2, 1 / 6))
    np.testing.assert_array_equal(uneven["e1_ia"][first], small["e1_ia"][first])
    assert any("not 1: subtracting e_ia removes too much" in w for w in verdict.warnings(metrics))


def test_the_share_removed_is_that_against_tracers_outside_the_catalog(tmp_path):
    box = make_box(Box(side=560, scenario="full", density=3e-3))
    position, e = np.stack([box[axis] for axis in "xyz"], axis=1), box["e1"] + 1j * box["e2"]
    inside = np.random.default_rng(0).random(len(e)) < 0.25
    config, metrics = box_run(tmp_path, where(box, inside), 560, train=QUICK["train"])
    shares = []
    for tracers in ~inside, inside:
        others = in_memory(Space(False, 560.0), position=position[tracers])
        toward = toward_tracers(position[inside], others, np.zeros((inside.sum(), 2))) @ [1, -1j]
        shares.append((e_ia_of(config)[1] @ toward).real / (e[inside] @ toward).real)
    honest, flattering = shares
    assert flattering > honest + 0.2 and metrics["removed_fraction_error"] < 0.05
    assert metrics["removed_fraction"] == pytest.approx(honest, abs=0.1)


def test_shapes_that_point_at_unrelated_neighbours_are_called_blended(tmp_path):
    rng, count = np.random.default_rng(0), 6000
    ra, dec = rng.uniform(30, 31, count), rng.uniform(0, 1, count)
    places = np.stack([dec, ra], axis=1)
    angle_deg, nearest = (each[:, 1] for each in cKDTree(places).query(places, 2))
    toward = np.exp(2j * np.angle((places[nearest] - places) @ [1, 1j])) * (angle_deg < 15 / 3600)
    noise = 0.2 * (rng.normal(size=(count, 2)) @ [1, 1j])
    columns = {"id": np.arange(count), "ra": ra, "dec": dec, "z": rng.uniform(0.1, 1, count)}
    for leak in 0, 0.1:
        e = noise + leak * toward
        config = cone_config(tmp_path / str(leak), columns | {"e1": e.real, "e2": e.imag}, **QUICK)
        pipeline.train(config)
        metrics = pipeline.evaluate(config)
        assert any("blended light" in text for text in verdict.warnings(metrics)) == (leak > 0)


def test_extra_tracers_are_neighbours_and_nothing_else(survey, galaxies, randoms, tmp_path):
    """Half of the catalog, with the other half as tracers, sees what the whole one saw."""
    red = galaxies["red"]
    rest = {"files": write(tmp_path / "rest.parquet", where(galaxies, ~red)), "position": SKY}
    rest |= {"randoms": {"files": randoms, "position": SKY}}
    found = {}
    for name, tracers in ("alone", []), ("with", [rest]):
        settings = QUICK | {"tracers": tracers}
        config = cone_config(tmp_path / name, where(galaxies, red), randoms, **settings)
        found[name] = pipeline.run(config)
        ids = pq.read_table(config.output / "predictions")["id"].to_numpy()
        assert sorted(ids) == sorted(galaxies["id"][red]) and found[name]["galaxies"] == red.sum()
    assert found["with"]["noisy_improvement"] > found["alone"]["noisy_improvement"] + 3


def test_a_group_that_is_named_after_the_shape_sorts_the_scores_and_changes_no_prediction(
    galaxies, tmp_path
):
    columns = where(galaxies, galaxies["ra"] < 25)
    columns["ellipticity"] = np.hypot(columns["e1"], columns["e2"]) > 0.1
    found = {}
    for groups in None, "ellipticity", "red":
        config = cone_config(tmp_path / str(groups), columns, None, {"groups": groups}, **QUICK)
        assert len(pipeline.run(config)["groups"]) == (2 if groups else 0)
        _, found[groups] = e_ia_of(config)
    np.testing.assert_array_equal(found["ellipticity"], found[None])
    assert abs(found["red"][columns["red"]]).mean() > 1.2 * abs(found[None][columns["red"]]).mean()


def test_without_shapes_the_verdict_says_that_the_amplitudes_are_borrowed(
    survey, galaxies, tmp_path
):
    settings = QUICK | {"predict": {"model": survey[0].output}, "bins": {"redshift": [0, 0.1, 1]}}
    catalog = {"shape": None, "properties": ["colour"]}
    columns = where(galaxies, galaxies["ra"] < 25)
    metrics = pipeline.run(cone_config(tmp_path, columns, None, catalog, **settings))
    assert any("several times too large" in text for text in verdict.warnings(metrics))
    empty, _ = metrics["bins"]
    assert empty["galaxies"] == 0 and set(empty) == set(survey[1]["bins"][0])
