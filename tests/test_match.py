import os
import signal
import threading

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from distributed import Client, LocalCluster
from support import SKY_SHAPE, ingested, predicted, sky_config, sky_rows, wait_for, whole, write

from delta_hpc import InputError, pipeline
from delta_hpc.cluster.tasks import Pool, connect
from delta_hpc.data.store import Store
from delta_hpc.ingest.build import ingest

ARCSEC = 1 / 3600


def two_surveys(folder, galaxies, shapes, rest=None, **settings):
    source = {"files": [write(folder / "shapes.parquet", shapes)], "shape": SKY_SHAPE}
    source |= settings if "id" in settings else {"position": {"ra": "ra", "dec": "dec"}} | settings
    return sky_config(
        folder,
        write(folder / "galaxies.parquet", galaxies),
        shape=None,
        rest={"shapes": source} | (rest or {}),
    )


def crowded(n, seed):
    """Fields so dense that matches compete: across the RA seam, and around both poles."""
    rng = np.random.default_rng(seed)
    centres = SkyCoord([0, 0, 0], [0, 90, -90], unit="deg")[rng.integers(3, size=n)]
    places = centres.directional_offset_by(
        rng.uniform(0, 360, n) * units.deg, 50 * np.sqrt(rng.random(n)) * units.arcsec
    )
    return sky_rows(n, seed, ra=places.ra.deg, dec=places.dec.deg, number=np.arange(n) + 0.5)


def expected_shapes(galaxies, shapes, radius_arcsec):
    here, there = (SkyCoord(rows["ra"], rows["dec"], unit="deg") for rows in (galaxies, shapes))
    nearest, separation, _ = here.match_to_catalog_sky(there)
    expected, taken = np.full(len(nearest), -1), set()
    for galaxy in separation.argsort():
        if separation[galaxy].arcsec <= radius_arcsec and nearest[galaxy] not in taken:
            taken.add(nearest[galaxy])
            expected[galaxy] = nearest[galaxy]
    return expected, (separation.arcsec <= radius_arcsec).sum()


def matched_numbers(path):
    arrays = whole(Store(path))
    return np.nan_to_num(arrays["properties"][arrays["id"].argsort(), 0] - 0.5, nan=-1)


@pytest.mark.parametrize("batch_rows", [200, 10**6])
@pytest.mark.parametrize("radius_arcsec", [1, 5])
def test_pairs_are_astropys_and_each_shape_serves_once(batch_rows, radius_arcsec, tmp_path):
    galaxies, shapes = crowded(1500, 0), crowded(3000, 1)
    config = two_surveys(
        tmp_path, galaxies, shapes, properties=["number"], match_arcsec=radius_arcsec
    )
    summary = ingest(config, tmp_path / "store", Pool(2), 100, batch_rows)
    expected, within = expected_shapes(galaxies, shapes, radius_arcsec)
    np.testing.assert_array_equal(matched_numbers(tmp_path / "store"), expected)
    assert 300 < summary["match"]["matched"] == (expected >= 0).sum() < within


def test_pairs_across_every_partition_edge_match_once_and_the_rest_still_get_predictions(tmp_path):
    dec = np.arange(600) * 16 * ARCSEC  # each pair lies astride the edge of a zone
    galaxies = sky_rows(600, dec=dec - 0.25 * ARCSEC)
    shapes = sky_rows(500, 1, ra=galaxies["ra"][:500], dec=dec[:500] + 0.25 * ARCSEC)
    config = two_surveys(tmp_path, galaxies, shapes)
    match = ingest(config, tmp_path / "store", Pool(2), 16, 32)["match"]
    assert match["matched"] == 500 and match["median_separation_arcsec"] == pytest.approx(
        0.5, abs=0.02
    )
    found = predicted(config)
    assert found["has_shape"].tolist() == [True] * 500 + [False] * 100 and found["kappa"].all()
    np.testing.assert_allclose(ingested(config)[0]["e"][:500, 0], shapes["e1"], atol=1e-7)


def test_the_chance_rate_is_that_of_poisson_shapes(tmp_path):
    config = two_surveys(tmp_path, sky_rows(20_000), sky_rows(100_000, 1), match_arcsec=10)
    match = ingested(config)[1]["match"]
    expected = 20_000 * (1 - np.exp(-100_000 / 4 * np.pi * (10 * ARCSEC) ** 2))
    assert match["matched_by_chance"] == pytest.approx(expected, rel=0.04)


def test_piles_in_both_surveys_give_one_match(tmp_path):
    galaxies, shapes = (
        sky_rows(50_000, seed, ra=np.ones(50_000), dec=np.ones(50_000)) for seed in (0, 1)
    )
    assert ingested(two_surveys(tmp_path, galaxies, shapes))[1]["match"]["matched"] == 1


@pytest.mark.parametrize(
    "label",
    [lambda i: 39633345008634465 + i, lambda i: np.char.add("g", i.astype(str))],
    ids=["integer", "text"],
)
def test_matching_by_id(label, tmp_path):
    order = np.random.default_rng(0).permutation(np.arange(100, 900))
    shapes = sky_rows(800, 1, key=label(order), number=order + 0.5)
    config = two_surveys(
        tmp_path, sky_rows(500, id=label(np.arange(500))), shapes, id="key", properties=["number"]
    )
    ingest(config, tmp_path / "store", Pool(2), 50, 100)
    expected = np.where(np.arange(500) < 100, -1, np.arange(500))[label(np.arange(500)).argsort()]
    np.testing.assert_array_equal(matched_numbers(tmp_path / "store"), expected)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda r: {"ra": r["ra"] + 100}, {}, "do not overlap"),
        (lambda r: {"ra": np.radians(r["ra"])}, {}, "radians"),
        (lambda r: {"dec": r["dec"] + 3 * ARCSEC}, {}, "astrometric offset"),
        (lambda r: {}, {"where": ["z > 1"]}, "No row of the shape files is left"),
        (lambda r: {"id": r["id"] + 99}, {"id": "id"}, "different ID schemes"),
        (lambda r: {"id": r["id"] // 2}, {"id": "id"}, "several rows"),
    ],
)
def test_a_failed_match_names_the_likely_cause(change, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline.ingest(
            two_surveys(tmp_path, sky_rows(), sky_rows(**change(sky_rows())), **settings)
        )


def test_real_dask_workers_lose_and_repeat_no_row_when_one_is_killed(tmp_path):
    galaxies, shapes = crowded(4000, 0), crowded(4000, 1)
    config = two_surveys(tmp_path, galaxies, shapes, properties=["number"])
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
    )
    with cluster, Client(cluster) as observer, connect(cluster.scheduler_address) as client:
        before = set(observer.run(os.getpid).values())

        def kill():
            wait_for(lambda: list(tmp_path.glob("work/shard-*")))
            os.kill(min(before), signal.SIGKILL)

        killer = threading.Thread(target=kill)
        killer.start()
        ingest(config, tmp_path / "store", Pool(1, client), 100, 200)
        killer.join()
        observer.wait_for_workers(2)
        assert set(observer.run(os.getpid).values()) != before
        config.compute.dask_scheduler = cluster.scheduler_address
        by_command = np.nan_to_num(ingested(config)[0]["properties"][:, 0] - 0.5, nan=-1)
        config.catalog.where = ["e1 == GALAXY"]
        with pytest.raises(InputError, match="needs a number"):
            pipeline.ingest(config)
    for found in matched_numbers(tmp_path / "store"), by_command:
        np.testing.assert_array_equal(found, expected_shapes(galaxies, shapes, 1)[0])
