"""Shapes, properties, groups and cuts mean the same in every format."""

import numpy as np
import pytest
from astropy.table import Table
from support import BOX, BOX_SHAPE, SKY_SHAPE, ingested, sky_config, sky_rows, write

from delta_hpc import InputError
from delta_hpc.cluster.tasks import Pool
from delta_hpc.data.schema import Attributes
from delta_hpc.ingest import units
from delta_hpc.ingest.build import ingest
from delta_hpc.ingest.summary import data_lines

SUFFIXES = ["fits", "csv", "parquet"]


def config_for(folder, rows, suffix="parquet", **catalog):
    Table(rows).write(path := folder / f"a.{suffix}", overwrite=True)
    return sky_config(folder, path, **catalog)


def attributes(config):
    ingest(config, config.output / "store", Pool(1), batch_rows=16)
    return Attributes.read(config.output / "store")


@pytest.mark.parametrize(("kind", "size"), [(None, 1 / 3), ("distortion", 3 / 5)])
def test_an_angle_with_an_axis_ratio_is_an_ellipticity(kind, size, tmp_path):
    ratio = np.array([1, 0, -99, np.nan, 1.2] + [0.5] * 35)
    shape = {"angle": "pa", "unit": "deg", "axis_ratio": "q", "frame": "north-east", "kind": kind}
    config = config_for(tmp_path, sky_rows(pa=np.full(40, 45), q=ratio), shape=shape)
    np.testing.assert_allclose(ingested(config)[0]["e"], [[0, 0]] * 5 + [[0, size]] * 35, atol=1e-7)
    stored = attributes(config).shape
    assert (stored.kind, stored.angles_only) == (kind or "shear", False)
    with pytest.raises(InputError, match="Is it a / b"):
        ingested(config_for(tmp_path, sky_rows(pa=np.full(40, 45), q=np.full(40, 2)), shape=shape))


@pytest.mark.parametrize("line_of_sight", "xyz")
def test_an_axis_that_points_at_a_neighbour_does_so_from_every_side(line_of_sight, tmp_path):
    place = np.random.default_rng(0).uniform(0, [50, 70, 90], (40, 3))
    position = {axis: f"pos[{i}]" for i, axis in enumerate("xyz")}
    config = config_for(
        tmp_path,
        sky_rows(pos=place, axis=place[0] - place),
        "fits",
        position=position | {"line_of_sight": line_of_sight},
        shape={"axis": ["axis[0]", "axis[1]", "axis[2]"], "frame": "x-y"},
    )
    arrays, summary = ingested(config)
    np.testing.assert_array_equal(arrays["position"][:, 2], place[:, "xyz".index(line_of_sight)])
    offset = (arrays["position"][1:] - arrays["position"][0]) @ [1, 1j, 0]
    np.testing.assert_allclose(arrays["e"][1:] @ [1, 1j], (offset / abs(offset)) ** 2, atol=1e-6)
    assert summary["with_shape"] == 39
    assert ("is seen along" in data_lines(summary)[-1]) == (line_of_sight != "z")


def test_a_colour_from_two_fluxes(tmp_path):
    flux = np.array([[10.0, 100.0]] * 36 + [[0, 1], [-1, -2], [9999, 1], [1, np.nan]])
    colour = {"name": "g_r", "fluxes": ["FLUX[0]", "FLUX[1]"]}
    config = config_for(tmp_path, sky_rows(FLUX=flux), "fits", properties=[colour])
    assert config.properties == ["g_r"]
    np.testing.assert_allclose(ingested(config)[0]["properties"][:, 0], [2.5] * 36 + [np.nan] * 4)
    config.catalog.properties = ["FLUX[0]"]
    with pytest.raises(InputError, match="lensing changes"):
        ingested(config)
    table = Table(sky_rows(FLUX=flux), units={"FLUX": "mag"})
    with pytest.raises(InputError, match="in magnitudes"):
        ingested(config_for(tmp_path, table, "fits", properties=[colour]))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_text_property_gives_an_input_for_each_class(suffix, tmp_path):
    kinds = [""] * 17 + ["SER"] * 17 + ["DEV"] * 6
    config = config_for(
        tmp_path, sky_rows(kind=kinds, c=np.ones(40)), suffix, properties=["kind", "c"]
    )
    arrays, summary = ingested(config)
    expected = [[np.nan, np.nan, 1]] * 17 + [[0, 1, 1]] * 17 + [[1, 0, 1]] * 6
    np.testing.assert_array_equal(arrays["properties"], expected)
    assert summary["missing_properties"] == {"kind": 17, "c": 0}
    assert attributes(config).properties == ["kind = DEV", "kind = SER", "c"]


def test_classes_come_through_the_match_and_may_be_listed(tmp_path):
    shapes = {
        "files": [write(tmp_path / "shapes.parquet", sky_rows(30, t=[1.0, 2.0] * 15))],
        "id": "id",
        "shape": SKY_SHAPE,
        "properties": [{"name": "t", "classes": [2, 1, 3]}],
    }
    config = config_for(tmp_path, sky_rows(), shape=None, rest={"shapes": shapes})
    expected = [[1, 0, 0], [0, 1, 0]] * 15 + [[np.nan] * 3] * 10
    np.testing.assert_array_equal(ingested(config)[0]["properties"], expected)
    config.shapes.properties = [{"name": "t", "classes": [1]}]
    with pytest.raises(InputError, match="'2', which is not one of its classes"):
        ingested(config)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["0,5", "0,6"] * 20, "'0,5', which is not a number"),
        (["0.5"] * 39 + ["bad"], "'bad', which is not a number"),
        (["0.5"] * 32 + ["bad"] * 8, "'bad', which is not a number"),
        ([f"NGC {i}" for i in range(40)], "over 32 values"),
    ],
)
def test_broken_numbers_are_not_taken_for_classes(column, message, tmp_path):
    with pytest.raises(InputError, match=message):
        attributes(config_for(tmp_path, sky_rows(c=column), properties=["c"]))


@pytest.mark.parametrize(
    ("in_fits", "in_text", "groups"),
    [
        ([True, False], ["True", "False"], ["false", "true"]),
        ([True, False], ["T", "0"], ["false", "true"]),
        ([2.0, np.nan], ["2.0", ""], ["(missing)", "2"]),
    ],
)
def test_groups_are_the_same_from_every_format(in_fits, in_text, groups, tmp_path):
    Table(sky_rows(g=in_fits * 20)).write(tmp_path / "a.fits")
    Table(sky_rows(seed=1, g=in_text * 20)).write(tmp_path / "a.csv")
    config = sky_config(tmp_path, tmp_path / "a.*", id=None, groups="g")
    assert ingested(config)[0]["group"].tolist() == [1, 0] * 40
    assert attributes(config).groups == groups


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("cut", "column", "kept"),
    [
        ("m < 22", [21.0, -99.0] * 20, 20),
        ("m > 10", [21, 9999] * 20, 20),
        ("m > 10", list(range(980, 1020)), 40),  # here 999 is a count like any other
        ("m != T", [True, False] * 20, 20),
        ("m != n", [1.0, 0.0] * 20, None),
        ("m != '1'", [1.0, 0.0] * 20, None),
        ("m != yes", [True, False] * 20, None),
    ],
)
def test_a_cut_keeps_the_same_rows_in_every_format(cut, column, kept, suffix, tmp_path):
    config = config_for(tmp_path, sky_rows(m=column), suffix, where=[cut])
    if kept:
        assert ingested(config)[1]["galaxies"] == kept
    else:
        with pytest.raises(InputError, match="needs a number"):
            ingested(config)


@pytest.mark.parametrize("word", ["---", "null", "-", "INDEF", "\\N", "-99", "1e20", "-inf"])
def test_missing_means_the_same_in_every_column(word, tmp_path):
    rows = sky_rows(colour=np.ones(40), m=np.ones(40))
    for row, name in enumerate(["ra", "dec", "z", "e1", "colour", "m"]):
        rows[name] = [word if i == row else repr(v) for i, v in enumerate(rows[name].tolist())]
    summary = ingested(config_for(tmp_path, rows, "csv", properties=["colour"], where=["m != 0"]))[
        1
    ]
    dropped = {"no value for the cut m != 0": 1, "missing position": 2, "missing redshift": 1}
    assert summary["dropped"] == dropped and summary["missing_properties"] == {"colour": 1}
    assert summary["no_shape"] == {"missing or a sentinel": 1}


@pytest.mark.parametrize(("low", "dropped"), [(0, 2), (-500, 1)])
def test_a_sentinel_in_a_box_is_missing_where_it_lies_outside(low, dropped, tmp_path):
    x, y, z = np.random.default_rng(0).uniform(low, low + 1000, (3, 1000))
    x[0] = y[0] = z[0] = x[1] = -99
    y[2] = low + 999
    position = BOX | {"periodic": 1000}
    config = config_for(tmp_path, sky_rows(1000, x=x, y=y, z=z), position=position, shape=BOX_SHAPE)
    assert ingested(config)[1]["dropped"] == {"missing position": dropped}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_may_ask_for_blank_text(suffix, tmp_path):
    rows = sky_rows(kind=["", "SF", "AGN", "None"] * 10)
    config = config_for(tmp_path, rows, suffix)
    for cut, kept in ('kind in ["", SF]', 30), ('kind == ""', 20), ('kind != ""', 20):
        config.catalog.where = [cut]
        assert ingested(config)[1]["galaxies"] == kept
    config.catalog.where = ["kind in [None, SF]"]
    with pytest.raises(InputError, match="'None', which is read as a missing value"):
        ingested(config)


def test_a_period_in_the_files_mpc_is_not_taken_for_mpc_over_h(tmp_path):
    x, y, z = np.random.default_rng(0).uniform(0, 100, (3, 40))
    table = Table(sky_rows(x=x, y=y, z=z), units=dict.fromkeys("xyz", "Mpc"))
    position = BOX | {"h": 0.7, "periodic": 100}
    config = config_for(tmp_path, table, "fits", position=position, shape=BOX_SHAPE)
    with pytest.raises(InputError, match=r"h times position\.periodic"):
        ingested(config)
    for mended in {"unit": "Mpc"}, {"periodic": 70}:
        config.catalog.position = position | mended
        assert attributes(config).space.period == pytest.approx(70)


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [("radians (J2000)", "rad"), ("hours, ICRS", "hour"), ("a*kpc/h", "kpc/h")],
)
def test_a_unit_may_name_its_frame_or_the_expansion_factor(spelling, plain):
    assert units.parse(spelling) == units.parse(plain)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_cut_in_half_precision_prints_no_warning(tmp_path):
    rows = sky_rows(m=np.array([20, np.inf] * 20, "f2"))
    config = sky_config(tmp_path, write(tmp_path / "a.parquet", rows), where=["m > 18"])
    assert ingested(config)[1]["galaxies"] == 20
