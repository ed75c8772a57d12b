"""`bins`, and the IDs of matched shapes."""

import numpy as np
import pyarrow as pa
import pytest
from stores import Ingested, config_of, part
from support import SKY_SHAPE, sky_rows, write

from delta_hpc import InputError
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.stages.ingest import settings

RNG = np.random.default_rng(1)
ROWS = sky_rows(300, mass=RNG.choice([0.1, 0.4, 0.7, 0.9, np.nan, -99], 300).astype(np.float32))
ROWS |= {"g": RNG.uniform(-0.2, 2, 300), "r": RNG.uniform(1, 2, 300), "redshift": np.zeros(300)}
BY_POSITION = {"position": {"ra": "ra", "dec": "dec"}, "shape": SKY_SHAPE}


def test_bins_cross_in_the_configs_order_and_change_nothing_else(tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    shapes = BY_POSITION | {
        "files": write(tmp_path / "s.parquet", part(ROWS, slice(250))),
        "properties": [{"name": "g_r", "fluxes": ["g", "r"]}],
    }
    bins = {"redshift": [0.1, 0.104, 0.109], "mass": [-100, 0.4, 0.7, 0.9], "g_r": [-1, 0.5, 2]}
    got = Ingested(config_of(path, {"shape": None}, shapes=shapes, bins=bins))
    expected = np.full(300, -1)
    for row in range(250):
        z, mass, g, r = (float(ROWS[name][row]) for name in ("z", "mass", "g", "r"))
        colour = -2.5 * np.log10(g / r) if g > 0 else np.nan
        of_mass = {0.1: 0, 0.4: 1, 0.7: 2}.get(round(mass, 3))
        if z < 0.109 and of_mass is not None and -1 <= colour < 2:
            expected[row] = 6 * (z >= 0.104) + 2 * of_mass + (colour >= 0.5)
    assert len(set(expected)) == 13 and got.catalog["bin"].dtype == np.int16
    np.testing.assert_array_equal(got.by_id("bin"), expected)
    assert dict(got.stores[0].attributes.bins) == bins
    assert got.summary["outside_bins"] == np.count_nonzero(expected == -1)
    plain = Ingested(config_of(path, {"shape": None}, shapes=shapes))
    assert got.files("bin", "store.zarr") == plain.files("store.zarr")


def test_the_order_of_bins_is_a_setting_of_ingest_and_the_magnification_is_not(tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    a, b = {"redshift": [0, 1]}, {"mass": [0, 1]}
    first = settings(Run(config_of(path, bins=a | b)))
    assert first != settings(Run(config_of(path, bins=b | a)))
    assert first == settings(Run(config_of(path, {"magnification_slope": 1}, bins=a | b)))


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ({"redshift": [0.2, 0.1]}, "edges that increase"),
        ({"redshift": [0.1]}, "two or more edges"),
        ({"redshift": list(range(18)), "mass": list(range(18))}, "the limit is 256"),
        ({"redshift": list(range(200))}, "for each of 2 groups"),
        ({"redshift": [3000, 6000]}, "no galaxy lies within"),
        ({"type": [0, 1]}, "bins.type: .* not a number"),
        ({"absent": [0, 1]}, "absent"),
    ],
)
def test_bad_bins_are_refused(bins, message, tmp_path):
    path = write(tmp_path / "a.parquet", ROWS | {"type": ["red", "blue"] * 150})
    with pytest.raises(ValueError, match=message):
        Ingested(config_of(path, {"groups": "type"}, bins=bins))


@pytest.mark.parametrize(
    "names",
    [
        None,
        -(2**62) - np.arange(300),
        np.uint64(2**64 - 1) - np.arange(300, dtype=np.uint64),
        np.array([f"{number:05}" for number in range(300)]),
    ],
)
def test_a_match_by_position_reports_the_shapes_own_id(names, tmp_path):
    order = np.random.default_rng(0).permutation(300)
    shapes = part(ROWS, order) | ({} if names is None else {"name": names})
    for name, rows in ("s2", slice(100, 280)), ("s1", slice(100)):
        write(tmp_path / f"{name}.parquet", part(shapes, rows))
    keys = {"files": tmp_path / "s?.parquet", "where": "r > 1.2"}
    keys["id"] = None if names is None else "name"
    path = write(tmp_path / "a.parquet", ROWS)
    got = Ingested(config_of(path, {"shape": None}, shapes=BY_POSITION | keys), 64, 64)
    row = order.argsort()
    matched = (row < 280) & (ROWS["r"] > 1.2)
    np.testing.assert_array_equal(got.by_id("weight") > 0, matched)
    expected = row if names is None else names[row]
    assert got.by_id("shape_id")[matched].tolist() == expected[matched].tolist()


def test_a_match_by_id_reports_it_and_a_shape_without_its_id_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    names = pa.array(ROWS["id"], mask=ROWS["id"] == 5)
    shapes = {"files": write(tmp_path / "s.parquet", ROWS | {"id": names}), "id": "id"}
    got = Ingested(config_of(path, {"shape": None}, shapes=shapes | {"shape": SKY_SHAPE}))
    np.testing.assert_array_equal(got.by_id("shape_id"), names.fill_null(0))
    with pytest.raises(InputError, match="have no ID"):
        Ingested(config_of(path, {"shape": None}, shapes=shapes | BY_POSITION))
