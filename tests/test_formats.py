"""What a release stored opens in this one. `tools/make_format_samples.py` wrote the samples."""

import json
import shutil

import numpy as np
import pytest
import zarr
from support import ROOT, ROUNDING, assert_same_predictions, predicted, whole

from delta_hpc import InputError, load_config, pipeline
from delta_hpc.layout import Layout

VERSIONS = sorted((ROOT / "tests/data").glob("format-*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return request.param, shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.parametrize("kind", ["equivariant", "paper"])
def test_stored_models_are_still_current_and_predict_what_they_did(kind, stored):
    original, folder = stored
    config = load_config(folder / f"{kind}.yaml")
    assert pipeline.evaluate(config)["galaxies"] == 60  # it would refuse stale models
    assert_same_predictions(config.output, original / kind)
    shutil.rmtree(config.output / "predictions")
    pipeline.predict(config)
    assert_same_predictions(config.output, original / kind, 1e-4)


def test_stored_stores_open_here_and_in_zarr(stored):
    layout = Layout(load_config(stored[1] / "equivariant.yaml"))
    for stage in "ingest", "graph":
        group = zarr.open_group(layout.store(stage).path, mode="r")
        for name, values in whole(layout.store(stage)).items():
            np.testing.assert_array_equal(values, group[name][...])
    assert sorted(whole(layout.store("ingest"))["id"]) == sorted(f"g{i}" for i in range(60))


def test_a_stored_checkpoint_resumes(stored):
    original, folder = stored
    before = next(folder.glob("interrupted/partial/*/history-0.jsonl")).read_text()
    predicted(load_config(folder / "equivariant.yaml", [f"output={folder}/interrupted"]))
    assert (folder / "interrupted/models/history.jsonl").read_text().startswith(before)
    assert_same_predictions(folder / "interrupted", original / "equivariant", ROUNDING)


def test_a_newer_format_is_refused_and_left_alone(copied):
    path = copied.output / "models/_stage.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format version 99"):
        pipeline.run(copied)
    assert path.exists()
