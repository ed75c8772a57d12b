"""One output among runs and tasks, resuming, survey tiles, and applying models elsewhere."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from support import (
    assert_same_predictions,
    eta,
    predicted,
    predictions,
    saved,
    sky_config,
    sky_rows,
    vouch_for,
    wait_for,
    write,
)

from delta_hpc import Config, InputError, Interrupted, pipeline
from delta_hpc.cluster import signals
from delta_hpc.data.survey_tiles import SurveyTiles
from delta_hpc.graph import build
from delta_hpc.ingest import build as ingest
from delta_hpc.ingest import sort
from delta_hpc.workflow.layout import claim
from delta_hpc.workflow.run import Run


def test_a_folder_with_someone_elses_results_is_refused(box_settings, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        pipeline.run(Config(output=tmp_path, **box_settings))
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_a_second_run_on_one_output_is_refused(copied):
    with claim(copied.output), pytest.raises(InputError, match="Another run"):
        pipeline.run(copied)


def test_ingest_and_graph_resume_where_they_stopped(tmp_path, monkeypatch):
    file, one_thread = (
        write(tmp_path / "in.parquet", sky_rows(500)),
        {"compute": {"memory_gb": 0.5}},
    )
    config, undisturbed = (sky_config(tmp_path / name, file, rest=one_thread) for name in "ab")
    monkeypatch.setattr(ingest.ingest, "__defaults__", (50, 100))  # rows of a chunk and of a batch
    pipeline.graph(undisturbed)
    for module, name, stage in (sort, "_describe", "ingest"), (build, "find_neighbours", "graph"):
        calls, work = [], getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, calls=calls, work=work: calls.append(1) or work(*a)
        )
        monkeypatch.setattr(signals, "requested", lambda calls=calls: len(calls) >= 4)
        with pytest.raises(Interrupted):
            getattr(pipeline, stage)(config)
        monkeypatch.setattr(signals, "requested", lambda: False)
        getattr(pipeline, stage)(config)
        assert len(calls) == 10
        found, expected = (zarr.open_group(Run(c).store(stage).path) for c in (config, undisturbed))
        assert dict(found.attrs) == dict(expected.attrs)
        assert set(found.array_keys()) == set(expected.array_keys()) != set()
        for column, array in expected.arrays():
            np.testing.assert_array_equal(found[column][...], array[...])


def test_a_task_that_is_still_at_work_keeps_its_folder_while_others_finish(
    copied, finished, tmp_path
):
    pipeline.ingest(copied)
    shutil.rmtree(copied.output / "predictions")
    # This task stops just before it would read what describes the predictions.
    (script := tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "from delta_hpc.commands import cli\n"
        "from delta_hpc.predict.about import About\n"
        "def read(folder, read=About.read):\n"
        f"    pathlib.Path({str(tmp_path / 'waiting')!r}).touch()\n"
        f"    while not pathlib.Path({str(tmp_path / 'go')!r}).exists():\n"
        "        time.sleep(0.05)\n"
        "    return read(folder)\n"
        "About.read = read\n"
        "cli.main()\n"
    )
    arguments = sys.executable, script, "predict", saved(copied, tmp_path), "--part", "1/2"
    with subprocess.Popen(arguments) as slow, ThreadPoolExecutor() as pool:
        try:
            wait_for((tmp_path / "waiting").exists)
            pipeline.predict(copied, part=(0, 2))
            # The same share again, as after a requeue. With it every tile exists.
            twin = pool.submit(pipeline.predict, copied, part=(1, 2))
            tiles = len(list(finished.output.glob("predictions/tile-*")))
            wait_for(lambda: twin.done() or len(list(copied.output.glob("*/*/tile-*"))) == tiles)
            wait([twin], timeout=1)
        finally:
            (tmp_path / "go").touch()
        twin.result()
    assert slow.returncode == 0 and not (copied.output / "partial").exists()
    assert_same_predictions(copied.output, finished.output)


def test_tiles_and_parts_add_up_to_one_pass_and_are_never_taken_for_it(copied, finished):
    pipeline.ingest(copied)
    shutil.rmtree(copied.output / "predictions")
    tiles = list(SurveyTiles(Run(copied).store("ingest")).galaxies)
    with pytest.raises(InputError, match="hold no galaxies"):
        pipeline.predict(copied, tiles=[999])
    pipeline.predict(copied, tiles=tiles[3:5])
    written = {
        path.name: path.stat().st_mtime_ns for path in copied.output.glob("partial/*/tile-*")
    }
    assert len(written) == 2
    for part in 2, 0, 1:
        assert not (copied.output / "predictions").exists()
        pipeline.predict(copied, part=(part, 3))
    assert_same_predictions(copied.output, finished.output)
    assert all(
        (copied.output / "predictions" / name).stat().st_mtime_ns == at
        for name, at in written.items()
    )


def test_survey_tiles_are_healpix_pixels(tmp_path):
    from astropy import units
    from astropy_healpix import lonlat_to_healpix

    config = sky_config(tmp_path, write(tmp_path / "in.parquet", sky_rows(300)))
    pipeline.train(config)
    pipeline.predict(config)
    nside = int(Run(config).result("predict").summary["tiles"].split()[-1])
    for path in config.output.glob("predictions/tile-*"):
        ra, dec = (pq.read_table(path)[name].to_numpy() * units.deg for name in ("ra", "dec"))
        assert set(lonlat_to_healpix(ra, dec, nside, order="nested")) == {int(path.stem[5:])}


def test_another_catalog_gets_the_model_that_held_its_cells_out_or_the_mean(
    finished, box, tmp_path
):
    def applied(name, model, shift):
        columns = {"id": box["id"], "x": box["x"] + shift, "y": box["y"], "z": box["z"]}
        position = {"x": "x", "y": "y", "z": "z"} | ({} if shift else {"periodic": 140})
        catalog = {
            "files": write(tmp_path / f"{name}.parquet", columns),
            "id": "id",
            "position": position,
        }
        config = Config(
            output=tmp_path / name,
            catalog=catalog,
            predict={"model": model},
            compute={"processes": 1},
        )
        return config, predicted(config)

    own, (config, same) = predictions(finished.output), applied("same", finished.output, 0)
    np.testing.assert_array_equal(same["fold"], own["fold"])
    np.testing.assert_array_equal(eta(same), eta(own))
    assert not same["has_shape"].any() and not (config.output / "models").exists()
    assert pipeline.run(config)["detection_sigma"] is None

    _, elsewhere = applied("elsewhere", finished.output, 500)
    each = []
    for fold in 0, 1:
        twins = shutil.copytree(finished.output / "models", tmp_path / f"twins-{fold}")
        shutil.copy(twins / f"fold-{fold}.safetensors", twins / f"fold-{1 - fold}.safetensors")
        vouch_for(twins)
        each.append(eta(applied(f"by-{fold}", twins, 500)[1]))
    assert set(elsewhere["fold"]) == {-1}
    np.testing.assert_allclose(eta(elsewhere), np.mean(each, axis=0), atol=1e-5)
    config.graph.k = 5
    with pytest.raises(InputError, match="trained with 16"):
        pipeline.predict(config)
