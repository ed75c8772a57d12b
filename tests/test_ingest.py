"""Awkward rows, each with its right result."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import (
    BOX,
    BOX_SHAPE,
    SKY_SHAPE,
    eta,
    ingested,
    predicted,
    sky_config,
    sky_rows,
    whole,
    write,
)

from delta_hpc import InputError, pipeline
from delta_hpc.cluster.tasks import Pool
from delta_hpc.data.store import Store
from delta_hpc.ingest import sort
from delta_hpc.ingest.build import ingest
from delta_hpc.ingest.cuts import Cut
from delta_hpc.ingest.missing import Placeholders
from delta_hpc.ingest.tally import Tally


def config_for(folder, rows, **catalog):
    folder.mkdir(exist_ok=True)
    return sky_config(folder, write(folder / "in.parquet", rows), **catalog)


def test_every_frame_stores_the_same_shape_and_gets_its_own_back(tmp_path):
    pa_deg = np.append(0, np.random.default_rng(0).uniform(0, 180, 199))
    # The angle of the same axis from each frame's first axis toward its second.
    angles_deg = {
        "north-east": pa_deg,
        "west-north": pa_deg + 90,
        "east-north": 90 - pa_deg,
        "south-east": 180 - pa_deg,
    }
    results = {}
    for frame, angle_deg in angles_deg.items():
        e = 0.3 * np.exp(2j * np.radians(angle_deg))
        rows = sky_rows(200, e1=e.real, e2=e.imag, angle=angle_deg)
        config = config_for(tmp_path / frame, rows, shape=SKY_SHAPE | {"frame": frame})
        by_angle = config_for(
            tmp_path / f"{frame} angle",
            rows,
            shape={"angle": "angle", "unit": "deg", "frame": frame},
        )
        stored = ingested(config)[0]["e"]
        np.testing.assert_allclose(
            stored @ [1, 1j], 0.3 * np.exp(2j * np.radians(pa_deg)), atol=1e-6
        )
        np.testing.assert_allclose(0.3 * ingested(by_angle)[0]["e"], stored, atol=1e-6)
        pipeline.train(config)
        pipeline.predict(config)
        table = pq.read_table(config.output / "predictions").sort_by("id")
        assert table.schema.metadata[b"frame"] == frame.encode()
        angle, e1, e2 = (table[name].to_numpy() for name in ("angle_rad", "e1_ia", "e2_ia"))
        assert ((angle >= 0) & (angle < np.pi)).all()
        np.testing.assert_allclose((e1 + 1j * e2) / np.hypot(e1, e2), np.exp(2j * angle), atol=1e-5)
        results[frame] = np.cos(2 * angle - np.angle(e))
    for agreement in results.values():
        np.testing.assert_allclose(agreement, results["north-east"], atol=1e-3)


@pytest.mark.parametrize(
    ("rows", "catalog", "message"),
    [
        (
            {"a": np.linspace(0, 179, 40)},
            {"shape": {"angle": "a", "unit": "rad", "frame": "north-east"}},
            "'a' runs from 0 to 179.*degrees",
        ),
        (
            {"a": np.linspace(0, 3, 40)},
            {"shape": {"angle": "a", "unit": "deg", "frame": "north-east"}},
            "'a' runs from 0 to 3.*radians",
        ),
        ({"z": np.linspace(900, 30000, 40)}, {}, "'z' runs from 900 to 30000.*km/s"),
        ({"dec": np.linspace(100, 200, 40)}, {}, "'dec' runs from 100 to 200.*swapped"),
        ({"e1": np.linspace(0, 90, 40)}, {}, "too large for an ellipticity"),
        ({"e1": np.full(40, np.nan)}, {}, "No galaxy has a usable shape"),
        ({"id": np.arange(40) // 2 + 700}, {}, "20 rows repeat.*such as 7.*duplicates"),
        ({"id": np.arange(40) * 16 + 3.9e16}, {}, "floats.*lost digits"),
        ({}, {"where": ["z > 5"]}, "No galaxy is left.*cut z > 5"),
        ({}, {"where": ["z > 0 and e1 > 0"]}, "cannot read the cut"),
        ({}, {"where": ["z == GALAXY"]}, "needs a number"),
        ({"g": [[1.0, 2.0]] * 40}, {"properties": ["g"]}, "'g' holds list"),
        ({}, {"properties": ["E1"]}, "is a shape column"),
        *(
            ({name: np.ones(40)}, {"properties": [name]}, "lensing changes")
            for name in ("FLUX_R", "SHAPE_R", "ELLIPTICITY", "she_lensmc_weight")
        ),
        (
            {"x": np.linspace(0, 1e6, 40), "y": np.ones(40)},
            {"position": BOX, "shape": BOX_SHAPE},
            "kpc",
        ),
        (
            {"x": np.linspace(0, 999, 40), "y": np.ones(40)},
            {"position": BOX | {"periodic": 500}, "shape": BOX_SHAPE},
            "periodic is 500",
        ),
    ],
)
def test_bad_values_are_refused_with_the_cause(rows, catalog, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline.ingest(config_for(tmp_path, sky_rows(**rows), **catalog))
    assert not (tmp_path / "run/catalog").exists()


@pytest.mark.parametrize(
    "ids",
    [
        pa.array(39633345008634465 + np.arange(40)),
        pa.array(-(2**63) + np.arange(40)),
        pa.array(np.uint64(2**64 - 41) + np.arange(40, dtype="u8")),
        pa.array([f"NGC {i}é" for i in range(39)] + ["007"]),
        pa.array([None, *(39633345008634465 + np.arange(39)).tolist()]),
    ],
    ids=["large", "negative", "unsigned", "text", "null"],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_ids_come_back_exactly(ids, as_text, tmp_path):
    config = config_for(tmp_path, rows := sky_rows(id=ids))
    if as_text:
        pyarrow.csv.write_csv(pa.table(rows), tmp_path / "in.csv")
        config.catalog.files = [tmp_path / "in.csv"]
    pipeline.train(config)
    pipeline.predict(config)
    table = pq.read_table(config.output / "predictions")
    assert dict(zip(table["ra"].to_pylist(), table["id"].to_pylist())) == dict(
        zip(rows["ra"], ids.to_pylist())
    )


def test_rows_without_a_place_are_dropped_and_counted_by_reason(tmp_path):
    bad = sky_rows(seed=1, id=np.arange(40, 80))
    bad["ra"][0], bad["dec"][1], bad["z"][2:7] = np.nan, np.inf, [np.nan, 999999, 0, -0.01, 77]
    files = [write(tmp_path / "good.parquet", sky_rows()), write(tmp_path / "bad.parquet", bad)]
    arrays, summary = ingested(sky_config(tmp_path, files))
    assert arrays["id"].tolist() == [*range(40), *range(47, 80)]
    assert summary["dropped"] == {
        "missing position": 2,
        "missing redshift": 2,
        "redshift of 0 or below": 2,
        "redshift above 20": 1,
    }


def test_a_galaxy_without_a_shape_stays_and_adds_nothing_to_the_loss(tmp_path):
    results = []
    for name, value in ("a", 0.4), ("b", -0.2):
        rows = sky_rows(200, w=np.ones(200), colour=np.linspace(0, 1, 200))
        rows["e1"][:6], rows["e2"][:6] = (
            [np.nan, -99, 0, value, value, value],
            [value, value, 0, 0.1, 0.1, 0.1],
        )
        rows["w"][3:6], rows["colour"][10:12] = [0, np.nan, -1], [np.nan, -99]
        config = config_for(
            tmp_path / name, rows, shape=SKY_SHAPE | {"weight": "w"}, properties=["colour"]
        )
        results.append(predicted(config))
        assert ingested(config)[1]["missing_properties"] == {"colour": 2}
    assert results[0]["has_shape"].tolist() == [False] * 6 + [True] * 194
    assert (results[0]["kappa"] > 0).all()
    np.testing.assert_array_equal(*map(eta, results))


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ({"keep": "first"}, 0),
        ({"keep": "last"}, 3),
        ({"keep": "highest", "by": "snr"}, 1),
        ({"keep": "lowest", "by": "snr"}, 3),
    ],
)
def test_the_config_can_say_which_duplicate_to_keep(rule, kept, tmp_path):
    parts = [sky_rows(10, seed, snr=np.full(10, snr)) for seed, snr in enumerate([5, 9, np.nan, 1])]
    files = [write(tmp_path / f"{i}.parquet", part) for i, part in enumerate(parts)]
    arrays, summary = ingested(sky_config(tmp_path, files, duplicates=rule))
    np.testing.assert_array_equal(arrays["coordinates"][:, 0], parts[kept]["ra"])
    assert summary["dropped"] == {"repeated ID": 30}


def test_a_periodic_box_is_wrapped(tmp_path):
    x = np.concatenate([[-1e-7, 100, -1e-20], np.linspace(-20, 20, 37)])
    config = config_for(
        tmp_path,
        sky_rows(x=x, y=np.linspace(-50, 50, 40)),
        position=BOX | {"periodic": 100},
        shape=BOX_SHAPE,
    )
    position = ingested(config)[0]["position"]
    assert position.min() >= 0 and position.max() < 100
    np.testing.assert_allclose(position[:4, 0], [100 - 1e-7, 0, 0, 80], rtol=1e-14)


@pytest.mark.parametrize("kind", ["equivariant", "paper"])
@pytest.mark.parametrize("n", [2, 7])
def test_fewer_galaxies_than_k_work_to_the_report(kind, n, tmp_path):
    found = predicted(config_for(tmp_path, sky_rows(n), rest={"model": {"kind": kind}}))
    assert (
        len(found["id"]) == n and np.isfinite(found["kappa"]).all() and set(found["fold"]) == {0, 1}
    )


def test_more_ranks_than_tiles_and_an_isolated_galaxy(tmp_path):
    rows = sky_rows(4)
    rows["z"][0] = 2.0
    found = predicted(
        config_for(
            tmp_path,
            rows,
            rest={"compute": {"processes": 3, "device": "cpu"}, "train": {"steps": "auto"}},
        )
    )
    assert found["kappa"][0] == 0 and len(found["kappa"]) == 4


def test_one_line_of_sight_cannot_make_two_folds(tmp_path):
    with pytest.raises(InputError, match="1 distinct line"):
        pipeline.run(config_for(tmp_path, sky_rows(ra=np.ones(40), dec=np.ones(40))))


def test_the_out_of_core_sort_does_not_depend_on_batches(tmp_path):
    rows = sky_rows(3000, colour=np.random.default_rng(0).normal(5, 2, 3000))
    for name in "ra", "dec", "z":
        rows[name][:400] = rows[name][0]
    config = config_for(tmp_path, rows, properties=["colour"], duplicates={"keep": "all"})
    stores = []
    for batch_rows in 128, 10**6:
        summary = ingest(config, tmp_path / str(batch_rows) / "store", Pool(2), 64, batch_rows)
        assert summary["repeated_positions"] == 399
        stores.append(Store(tmp_path / str(batch_rows) / "store"))
    small, large = map(whole, stores)
    for name in large:
        np.testing.assert_array_equal(small[name], large[name])
    assert sorted(small["id"]) == list(range(3000))
    np.testing.assert_array_equal(
        stores[0].bounds[3],
        [f(small["position"][192:256], axis=0) for f in (np.min, np.max)],
    )
    assert stores[0].attributes.property_spread == pytest.approx([rows["colour"].std()])


def test_a_pile_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sort, "MAX_PILE", 30)
    with pytest.raises(InputError, match="lie at one position"):
        pipeline.ingest(
            config_for(tmp_path, sky_rows(ra=np.ones(40), dec=np.ones(40), z=np.ones(40)))
        )


@pytest.mark.parametrize(
    ("cut", "values", "passes"),
    [
        ("a == 39633345008634465", [39633345008634465, 39633345008634464, None], [1, 0, 0]),
        ("a != 0", ["0", "0.0", "2.5", None], [0, 0, 1, 0]),
        ("a <= 0.1", np.array([0.1, 0.11, np.nan], "f4"), [1, 0, 0]),
        ("a == true", [True, False], [1, 0]),
        ("a == true", ["T", "False"], [1, 0]),
        ("a != T", ["True", "false", None], [0, 1, 0]),
        ("a != 'True'", [True, False, None], [0, 1, 0]),
        ("a < 22", [21.0, -99.0, -np.inf, -1e30, -999.9], [1, 0, 0, 0, 0]),
        ("a < 22", ["21", "-99", "-", "2.1D+01"], [1, 0, 0, 1]),
        ("a != 0", [1, -99, 999999], [1, 0, 0]),
        ("a > 1e41", [1e42, 1e40, np.inf], [1, 0, 0]),
        ("a == 9999", [9999, 3], [1, 0]),
        ("e[0] > 0", [1.0, -1.0], [1, 0]),
        ("Mvir(4) > 0", [1.0, -1.0], [1, 0]),
        ("a & 6 == 0", [1, 2, 4, 9], [1, 0, 0, 1]),
        ("a not in [PSF, 'R X']", ["PSF", "R X", "DEV", None], [0, 0, 1, 0]),
        ("a in (1, 512)", np.array([1, 2], "u1"), [1, 0]),
    ],
)
def test_cuts(cut, values, passes):
    present, passed = Cut.parse(cut).apply(pa.array(values), Placeholders({}, Tally()))
    assert (present & passed).tolist() == list(map(bool, passes))
