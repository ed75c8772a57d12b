"""Units are honoured, never guessed; and what cannot be right is caught at ingest."""

import numpy as np
import pytest
from astropy.table import Table
from support import (
    BOX,
    BOX_SHAPE,
    SHARED,
    SKY,
    SKY_SHAPE,
    ingested,
    needs_shared,
    sky_config,
    sky_rows,
    write,
)

from delta_hpc import InputError
from delta_hpc.geometry.distances import comoving_distance, distance_table
from delta_hpc.ingest import units
from delta_hpc.ingest.summary import data_lines, data_warnings

FORMATS = {
    "fits": {},
    "parquet": {},
    "hdf5": {"path": "data", "serialize_meta": True},
    "ecsv": {},
    "tbl": {"format": "ascii.ipac"},
    "vot": {"format": "votable"},
}


def field(ra, dec, n=2000, z=(0.1, 0.3)):
    rng = np.random.default_rng(1)
    return sky_rows(n, ra=rng.uniform(*ra, n), dec=rng.uniform(*dec, n), z=rng.uniform(*z, n))


def in_radians(rows):
    return rows | {name: np.radians(rows[name]) for name in ("ra", "dec")}


def cube(side, n=2000):
    return sky_rows(n, **dict(zip("xyz", np.random.default_rng(1).uniform(0, side, (3, n)))))


def ingest_rows(folder, rows, in_file=None, **position):
    Table(rows).write(path := folder / "a.ecsv", overwrite=True)
    for name, unit in (in_file or {}).items():
        path.write_text(
            path.read_text().replace(f"name: {name},", f"name: {name}, unit: '{unit}',")
        )
    place, shape = (BOX, BOX_SHAPE) if "x" in rows else (SKY, SKY_SHAPE)
    return ingested(sky_config(folder, path, position=place | position, shape=shape))


@pytest.mark.parametrize("suffix", FORMATS)
def test_radians_in_a_file_are_honoured(suffix, tmp_path):
    rows = field((10, 20), (-5, 5), 50)
    table = Table(in_radians(rows), units={"ra": "rad", "dec": "rad"})
    table.write(path := tmp_path / f"a.{suffix}", **FORMATS[suffix])
    arrays, summary = ingested(sky_config(tmp_path, path))
    np.testing.assert_allclose(arrays["coordinates"][:, :2].T, [rows["ra"], rows["dec"]])
    assert "ra from rad, dec from rad" in data_lines(summary)[-1] and not data_warnings(summary)


@pytest.mark.parametrize(
    ("per_degree", "in_file", "position"),
    [
        ((np.pi / 180, np.pi / 180), {}, {"unit": "rad"}),
        ((1 / 15, 1), {}, {"ra_unit": "hour"}),
        ((1 / 15, np.pi / 180), {}, {"unit": "rad", "ra_unit": "hour"}),
        ((1 / 15, 1), {"ra": "hourangle"}, {}),
        ((3600, 60), {"ra": "arcsec", "dec": "arcmin"}, {}),
        ((1, 1), {"ra": "Degrees", "dec": "J2000"}, {"unit": "deg"}),
    ],
)
def test_other_angles(per_degree, in_file, position, tmp_path):
    rows = field((100, 260), (0, 60), 50)
    saved = rows | {"ra": rows["ra"] * per_degree[0], "dec": rows["dec"] * per_degree[1]}
    arrays, _ = ingest_rows(tmp_path, saved, in_file, **position)
    np.testing.assert_allclose(arrays["coordinates"][:, :2].T, [rows["ra"], rows["dec"]])


@pytest.mark.parametrize(
    ("per_mpc_over_h", "in_file", "position"),
    [
        (1000, None, {"unit": "kpc/h", "periodic": 35_000}),
        (1000, "kpc / littleh", {"periodic": 35}),
        (1 / 0.7, "Mpc", {"h": 0.7, "periodic": 35}),
        (1000 / 0.7, "kpc", {"unit": "kpc", "h": 0.7, "periodic": 50_000}),
    ],
)
def test_other_lengths(per_mpc_over_h, in_file, position, tmp_path):
    rows = cube(35, 200)
    saved = rows | {axis: (rows[axis] - 35) * per_mpc_over_h for axis in "xyz"}
    arrays, summary = ingest_rows(
        tmp_path, saved, in_file and dict.fromkeys("xyz", in_file), **position
    )
    np.testing.assert_allclose(arrays["position"].T, [rows[axis] for axis in "xyz"], atol=1e-12)
    assert not data_warnings(summary)


@pytest.mark.parametrize(
    ("spellings", "size"),
    [
        (["Mpc/h", "Mpc h-1", "h^-1 Mpc", "h^{-1} Mpc", "cMpc/h", "Mpc / h (comoving)"], 1),
        (["kpc/h", "ckpc/h", "kpc h**-1", "kpc a h**-1", "kpccm/h", "kpc.h-1"], 1e-3),
    ],
)
def test_spellings_of_lengths(spellings, size):
    assert {units.parse(text) for text in spellings} == {units.Unit(units.LENGTH_OVER_H, size)}


NGC = field((110, 260), (0, 60))


@pytest.mark.parametrize(
    ("rows", "in_file", "position", "message"),
    [
        (in_radians(NGC), {"ra": "rad"}, {"unit": "deg"}, "'ra' in rad, but position.unit is deg"),
        (in_radians(NGC), {"ra": "rad"}, {}, "'dec' has no unit"),
        (NGC, {"ra": "km / s"}, {}, "no angle"),
        (in_radians(field((10, 20), (-5, 5))), {}, {}, "likely in radians"),
        (in_radians(field((0, 360), (-60, 60))), {}, {}, "likely in radians"),
        (in_radians(field((-20, 20), (-10, 10), 10_000)), {}, {}, "likely in radians"),
        (NGC | {"ra": NGC["ra"] / 15}, {}, {}, "likely in hours"),
        (cube(35_000), {}, {}, "kpc/h"),
        (cube(35_000), {}, {"periodic": 35_000}, "density.*kpc/h"),
        (cube(8_000), {}, {}, "too sparse.*kpc/h"),
        (cube(1), {}, {"periodic": 200}, "periodic is 200.*fractions of the box"),
        (cube(1), {}, {"periodic": 1}, "wider than 2 Mpc/h"),
        (cube(1), {}, {"unit": "Mpc/h"}, "wider than 2 Mpc/h"),
        (cube(2.1, 10_000), {}, {}, "far denser"),
        (cube(35_000), {}, {"unit": "kpc/h", "periodic": 35}, "periodic is 0.035"),
        (cube(99), {"x": "kpc/h"}, {"unit": "Mpc/h"}, "'x' in kpc/h, but position.unit is Mpc/h"),
        (cube(99), dict.fromkeys("xyz", "Mpc"), {}, "without h"),
        (cube(99), {}, {"h": 0.7}, "Give position.unit"),
        (cube(99), {"x": "deg"}, {}, "no length"),
    ],
)
def test_a_doubtful_unit_is_refused(rows, in_file, position, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ingest_rows(tmp_path, rows, in_file, **position)


@pytest.mark.parametrize(
    ("rows", "position", "warning"),
    [
        (field((0, 2), (-1, 1)), {}, "could be radians"),
        (field((0, 0.2), (-0.1, 0.1)), {"unit": "deg"}, None),
        (field((10, 11), (-10, 10), 200), {"unit": "deg"}, None),
        (field((0, 360), (-90, 90), 200, (0.1, 3)), {}, None),
        (cube(5, 10_000), {}, None),
        (cube(1000, 200), {}, None),
        (cube(2.1, 10_000), {"unit": "Mpc/h"}, "far denser"),
    ],
)
def test_unusual_catalogs_still_run(rows, position, warning, tmp_path):
    warnings = [w for w in data_warnings(ingest_rows(tmp_path, rows, **position)[1]) if "unit" in w]
    assert warning in warnings[0] if warning else warnings == []


def test_the_unit_of_an_angle_must_agree_with_the_file(tmp_path):
    Table(sky_rows(pa=np.linspace(0, 1, 40)), units={"pa": "rad"}).write(tmp_path / "a.fits")
    shape = {"angle": "pa", "unit": "deg", "frame": "north-east"}
    with pytest.raises(InputError, match=r"'pa' in rad, but shape\.unit is deg"):
        ingested(sky_config(tmp_path, tmp_path / "a.fits", shape=shape))


def test_a_shape_survey_in_radians_matches(tmp_path):
    shapes = {
        "files": [write(tmp_path / "shapes.parquet", in_radians(sky_rows()))],
        "position": {"ra": "ra", "dec": "dec", "unit": "rad"},
        "shape": SKY_SHAPE,
    }
    galaxies = write(tmp_path / "a.parquet", sky_rows())
    config = sky_config(tmp_path, galaxies, shape=None, rest={"shapes": shapes})
    assert ingested(config)[1]["with_shape"] == 40


def test_weights_that_a_few_rows_swamp_are_refused(tmp_path):
    rows = sky_rows(21_000, w=np.ones(21_000))
    config = sky_config(tmp_path, tmp_path / "a.parquet", shape=SKY_SHAPE | {"weight": "w"})
    rows["w"][0] = 9999
    write(tmp_path / "a.parquet", rows)
    with pytest.raises(InputError, match=r"largest is 9999.*is 9\.6 of 21,000"):
        ingested(config)
    rows["w"][0] = 100
    write(tmp_path / "a.parquet", rows)
    expected = rows["w"].sum() ** 2 / (rows["w"] ** 2).sum()
    assert f"the effective number is {expected:,.0f}" in data_lines(ingested(config)[1])[0]


def grouped(n, error, seed=0):
    """Half of the galaxies lie in groups of 1 Mpc/h and 400 km/s, on 400 square degrees."""
    rng = np.random.default_rng(seed)
    rows = field((100, 120), (-10, 10), n, (0.1, 0.5))
    members, centres = slice(n // 2, n), rng.integers(n // 10, size=n - n // 2)
    size_deg = np.degrees(1 / comoving_distance(rows["z"][centres], distance_table("desi")))
    for name, size in ("ra", size_deg), ("dec", size_deg), ("z", 0.0016):
        rows[name][members] = rng.normal(rows[name][centres], size)
    return rows | {"z": rng.normal(rows["z"], error * (1 + rows["z"]))}


@pytest.mark.parametrize(
    ("rows", "photometric"),
    [
        (grouped(20_000, 0.02), True),
        (grouped(100_000, 0.05), True),
        (grouped(20_000, 0.03) | {"z": grouped(20_000, 0.03)["z"].round(2)}, True),
        (grouped(20_000, 0), False),
        (grouped(100_000, 1e-3), False),
        (grouped(100, 0), False),
        (field((100, 200), (0, 50), 20_000, (0.8, 2.1)), False),  # as sparse as quasars
    ],
)
def test_photometric_redshifts_are_named(rows, photometric, tmp_path):
    summary = ingested(sky_config(tmp_path, write(tmp_path / "a.parquet", rows)))[1]
    assert ("look photometric" in " ".join(data_warnings(summary))) == photometric


@needs_shared
@pytest.mark.parametrize("error", [0, 1e-3, 0.02])
def test_real_galaxies_with_real_and_blurred_redshifts(error, tmp_path):
    table = Table.read(SHARED / "sdss_dr7/vollim_dr7_cbp_102709.fits")
    z = np.random.default_rng(0).normal(table["z"], error * (1 + table["z"]))
    rows = sky_rows(len(table), z=z, **{name: table[name].astype(float) for name in ("ra", "dec")})
    summary = ingested(sky_config(tmp_path, write(tmp_path / "a.parquet", rows)))[1]
    assert len(data_warnings(summary)) == (1 if error == 0.02 else 0)
