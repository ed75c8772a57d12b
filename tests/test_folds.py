import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from support import sky_config, sky_rows, whole, write

from delta_hpc import Config, pipeline
from delta_hpc.data.folds import FoldMap
from delta_hpc.data.subsets import Subset
from delta_hpc.workflow.method import Method
from delta_hpc.workflow.run import Run


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("folds"), np.random.default_rng(0)
    ra, dec = rng.uniform(-20, 20, 15_000).repeat(2), rng.uniform(0, 15, 15_000).repeat(2)
    rows = sky_rows(
        30_000, ra=ra, dec=dec, w=np.where(ra > 0, 3.0, 1.0) * (rng.random(30_000) > 0.2)
    )
    shape = {"e1": "e1", "e2": "e2", "weight": "w", "frame": "north-east"}
    config = sky_config(folder, write(folder / "sky.parquet", rows), shape=shape)
    pipeline.ingest(config)
    return Run(config).store("ingest")


@pytest.mark.parametrize("count", [2, 3, 5])
def test_folds_are_contiguous_hold_equal_weight_and_keep_lines_of_sight(catalog, count):
    folds, arrays = FoldMap.of(catalog, count), whole(catalog)
    fold = folds.fold(arrays["cell"])
    np.testing.assert_allclose(
        np.bincount(fold, arrays["weight"]), arrays["weight"].sum() / count, rtol=0.01
    )
    by_id = fold[arrays["id"].argsort()]
    np.testing.assert_array_equal(by_id[::2], by_id[1::2])
    for each in range(count):
        centres = folds.grid.centres(folds.cells[folds.fold(folds.cells) == each])
        assert connected_components(cdist(centres, centres) < np.radians(1.5))[0] == 1


def test_validation_takes_a_tenth_of_the_other_folds(catalog):
    folds, arrays = FoldMap.of(catalog, 3), whole(catalog)
    training, validation = (
        Subset(catalog, cells, with_shapes=True) for cells in folds.split(1)[:2]
    )
    rows = np.concatenate(
        [
            training.rows(0, 77),
            training.rows(77, len(training)),
            validation.rows(0, len(validation)),
        ]
    )
    expected = np.flatnonzero((folds.fold(arrays["cell"]) != 1) & (arrays["weight"] > 0))
    np.testing.assert_array_equal(np.sort(rows), expected)
    assert validation.weight / (validation.weight + training.weight) == pytest.approx(
        0.1, abs=0.005
    )


@pytest.mark.parametrize(
    ("settings", "shapes", "folds"),
    [
        ({}, 999, 2),
        ({}, 6000, 5),
        ({}, 150_001, 2),
        ({"model": {"kind": "paper"}}, 6000, 2),
        ({"train": {"folds": 3}}, 6000, 3),
    ],
)
def test_more_folds_are_used_where_they_are_cheap(settings, shapes, folds, box_settings):
    config = Config(output="run", catalog=box_settings["catalog"], **settings)
    assert Method.of(config, shapes).folds == folds
