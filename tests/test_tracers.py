"""Tracer weights, and catalogs whose galaxies are only neighbours."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from stores import Ingested, config_of, part, positions
from support import BOX, BOX_SHAPE, SKY, sky_rows, write

from delta_hpc import InputError
from delta_hpc.ingest.summary import data_lines, data_warnings

RNG = np.random.default_rng(7)
OWN = sky_rows(500, 0, w=RNG.uniform(1, 2, 500), colour=RNG.normal(1, 0.2, 500))
OTHERS = sky_rows(900, 1, w=RNG.uniform(1e3, 5e3, 900), colour=RNG.normal(5, 1, 900))
OTHERS["ra"] = OTHERS["ra"] + 20  # so that some chunks hold no target


def tracers(path, rows, **keys):
    return {"files": write(path, rows), "position": SKY} | keys


def test_tracers_are_neighbours_and_nothing_more(tmp_path):
    path = write(tmp_path / "a.parquet", OWN | {"class": OWN["id"] % 2})
    keys = {"weight": "w", "properties": ["colour"], "groups": "class"}
    bins = {"redshift": [0, 1]}
    alone = Ingested(config_of(path, keys, bins=bins))
    more = tracers(tmp_path / "b.parquet", OTHERS, weight="w", where="id >= 100")
    got = Ingested(config_of(path, keys, bins=bins, tracers=[more]))
    is_target = got.catalog["is_target"]
    for name, values in alone.catalog.items():
        np.testing.assert_array_equal(got.catalog[name][is_target], values)
    extra = part(got.catalog, ~is_target)
    rows = KDTree(positions(OTHERS)).query(extra["position"])[1]
    assert sorted(rows) == list(range(100, 900))
    weight = OTHERS["w"][rows]
    np.testing.assert_allclose(extra["tracer_weight"], weight / weight.mean(), rtol=1e-6)
    np.testing.assert_allclose(got.by_id("tracer_weight"), OWN["w"] / OWN["w"].mean(), rtol=1e-6)
    assert not extra["weight"].any() and np.isnan(extra["properties"]).all()
    assert (extra["bin"] == -1).all()
    assert got.stores[0].census.galaxies.sum() == got.summary["galaxies"] == 500
    assert got.stores[0].attributes.cells == alone.stores[0].attributes.cells
    assert got.summary["missing_properties"] == {"colour": 0} and not got.summary["missing_ids"]
    assert "tracers.0: 800 more neighbours kept of 900 rows in 1 file." in data_lines(got.summary)


def test_tracers_may_give_properties_which_do_not_change_the_scale(tmp_path):
    path, keys = write(tmp_path / "a.parquet", OWN), {"properties": ["colour"]}
    more = tracers(tmp_path / "b.parquet", OTHERS, properties=["colour"])
    got = Ingested(config_of(path, keys, tracers=[more]))
    colours = got.catalog["properties"][~got.catalog["is_target"], 0]
    np.testing.assert_allclose(np.sort(colours), np.sort(OTHERS["colour"]), rtol=1e-6)
    assert got.stores[0].attributes.property_mean == pytest.approx([OWN["colour"].mean()])
    assert "tracer_weight" not in got.catalog
    with pytest.raises(ValueError, match="not among the catalog's"):
        config_of(path, tracers=[more])
    write(more["files"], OTHERS | {"colour": ["red"] * 900})
    with pytest.raises(InputError, match="numbers in one catalog and classes"):
        Ingested(config_of(path, keys, tracers=[more]))


@pytest.mark.parametrize("space", ["sky", "box"])
def test_listing_the_catalog_again_changes_nothing(space, tmp_path):
    rows = OWN | dict(zip("xyz", RNG.uniform(0, 100, (3, 500)))) if space == "box" else OWN
    path = write(tmp_path / "a.parquet", rows)
    keys = {"weight": "w"} | ({"position": BOX, "shape": BOX_SHAPE} if space == "box" else {})
    again = {"files": path, "position": keys.get("position", SKY), "weight": "ra"}
    twice = Ingested(config_of(path, keys, tracers=[again]), batch_rows=256)
    assert twice.files("is_target") == Ingested(config_of(path, keys)).files()
    assert twice.summary["tracers"][0]["dropped"] == {"listed in an earlier catalog": 500}


def test_a_galaxy_counts_once_within_an_arcsecond_and_a_small_redshift_difference(tmp_path):
    kind = OWN["id"] % 4
    moved = OWN | {
        "dec": OWN["dec"] + np.array([0.9, -0.9, 1.1, 0])[kind] / 3600,
        "z": OWN["z"] + np.array([0.003, -0.003, 0, 0.0036])[kind],
    }
    first = tracers(tmp_path / "b.parquet", moved, weight="w")
    second = tracers(tmp_path / "c.parquet", part(moved, slice(200)))
    config = config_of(write(tmp_path / "a.parquet", OWN), tracers=[first, second])
    got = Ingested(config, batch_rows=64, chunk_rows=64)
    extra = part(got.catalog, ~got.catalog["is_target"])
    assert sorted(extra["coordinates"][:, 0]) == sorted(OWN["ra"][kind >= 2])
    assert [each["kept"] for each in got.summary["tracers"]] == [250, 0]
    weights = np.append(np.ones(500), OWN["w"][kind >= 2] / OWN["w"].mean())
    np.testing.assert_allclose(
        np.sort(got.catalog["tracer_weight"]), np.sort(weights / weights.mean()), rtol=1e-6
    )


def test_a_galaxy_is_found_again_across_the_face_of_a_periodic_box(tmp_path):
    place = RNG.uniform(0, 100, (3, 200))
    place[0, :10], place[1, 5:20] = 100 - 1e-6, 1e-6
    path = write(tmp_path / "a.parquet", sky_rows(200) | dict(zip("xyz", place)))
    again = dict(zip("xyz", place + np.array([[1e-4], [-1e-4], [0]])))
    again["z"] = again["z"] + np.where(np.arange(200) >= 190, 0.01, 0)
    keys = {"position": BOX | {"periodic": 100}, "shape": BOX_SHAPE}
    more = tracers(tmp_path / "b.parquet", again, position=BOX)
    assert Ingested(config_of(path, keys, tracers=[more])).summary["tracers"][0]["kept"] == 10


def test_each_catalogs_randoms_weigh_as_much_as_its_kept_galaxies(tmp_path):
    listed = {name: np.append(OWN[name][:300], OTHERS[name]) for name in ("ra", "dec", "z", "w")}
    listed["w"] = np.append(np.full(300, 4.0), np.ones(900))
    randoms = sky_rows(4000, 3, w=RNG.uniform(5, 9, 4000))
    randoms["ra"] = randoms["ra"] + 20 * (randoms["id"] >= 1000)
    own = {"files": write(tmp_path / "r.parquet", randoms), "weight": "w"}
    more = tracers(tmp_path / "b.parquet", listed, weight="w", randoms=own)
    got = Ingested(config_of(write(tmp_path / "a.parquet", OWN), tracers=[more]))
    share = 500 / (500 + 900 / listed["w"].mean())
    for arrays, store in zip((got.randoms, got.spare), got.stores[1:]):
        weight = arrays["tracer_weight"].astype(float)
        assert weight.mean() == pytest.approx(1)
        assert weight[arrays["stand_in"]].sum() / weight.sum() == pytest.approx(share)
        assert store.attributes.stand_in_share == pytest.approx(share)
    assert any("in an earlier catalog too" in each for each in data_warnings(got.summary))


def test_weights_have_no_unit_and_rows_without_one_are_dropped(tmp_path):
    weight = np.append([np.nan, -99, -0.5, np.inf, 0], OWN["w"][5:])
    for unit in 1e-45, 1e15:
        path = write(tmp_path / "a.parquet", OWN | {"w": unit * weight})
        got = Ingested(config_of(path, {"weight": "w"}))
        assert got.summary["dropped"] == {"tracer weight missing or negative": 4}
        expected = weight[4:] / weight[4:].mean()
        np.testing.assert_allclose(got.by_id("tracer_weight"), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"w": np.append(999, np.ones(899))}, {}, "tracers.0.weight: a few rows swamp"),
        ({"w": np.where(OTHERS["id"] % 9, 1, 9999)}, {}, "a few rows swamp"),
        ({"w": OTHERS["e1"]}, {}, "missing or negative in"),
        ({"w": np.zeros(900)}, {}, "0 in every row"),
        ({"id": OTHERS["id"] // 2}, {"id": "id"}, "tracers.0.id: "),
        (part(OTHERS, OTHERS["id"] // 2), {}, "450 of the 900 .*tracers.0.duplicates"),
        ({}, {"where": "z > 1"}, "Check tracers.0.where"),
        ({}, {"position": BOX}, "both be on the sky"),
    ],
)
def test_bad_tracers_are_refused_by_their_own_key(changes, keys, message, tmp_path):
    more = tracers(tmp_path / "b.parquet", OTHERS | changes, weight="w", **keys)
    with pytest.raises(ValueError, match=message):
        Ingested(config_of(write(tmp_path / "a.parquet", OWN), tracers=[more]))
