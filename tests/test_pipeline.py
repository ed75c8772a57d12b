"""Staleness, and what is and is not lost."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import (
    assert_same_predictions,
    eta,
    predicted,
    predictions,
    sky_config,
    sky_rows,
    write,
)

from delta_hpc import Config, InputError, Interrupted, pipeline
from delta_hpc.catalog import ingest, sort
from delta_hpc.cluster import signals
from delta_hpc.graph import build
from delta_hpc.graph.survey_tiles import SurveyTiles
from delta_hpc.layout import FOLDERS, Layout
from delta_hpc.plan import describe_plan
from delta_hpc.status import describe_status


def stamps(config):
    records = {stage: config.output / folder / "_stage.json" for stage, folder in FOLDERS.items()}
    return {
        stage: (path.stat().st_ino, path.stat().st_mtime_ns)
        for stage, path in records.items()
        if path.exists()
    }


def redone(config, action=pipeline.run):
    before = stamps(config)
    action(config)
    return [stage for stage, stamp in stamps(config).items() if before.get(stage) != stamp]


def test_compute_settings_make_nothing_stale(copied):
    pipeline.ingest(copied)
    copied.compute.memory_gb, copied.graph.tile_size, copied.slurm.nodes = 3, 100, 7
    assert redone(copied) == []


def test_a_new_seed_redoes_what_depends_on_it_and_keeps_the_old_models(copied, finished):
    pipeline.ingest(copied)
    copied.train.seed = 1
    (copied.output / "predictions/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"models .* are stale"):
        pipeline.report(copied)
    assert redone(copied, pipeline.train) == ["train"]
    assert not any(
        (copied.output / name).exists() for name in ("predictions", "metrics.json", "report.html")
    )
    assert redone(copied) == ["predict", "evaluate", "report"]
    old = "fold-0.safetensors"
    assert (copied.output / "previous/models-1" / old).read_bytes() == (
        finished.output / "models" / old
    ).read_bytes()
    assert (copied.output / "previous/predictions-1/notes.txt").read_text() == "mine"


def test_changed_files_redo_only_what_their_contents_change(tmp_path):
    config = sky_config(tmp_path, write(tmp_path / "in.parquet", sky_rows()))
    pipeline.train(config)
    write(tmp_path / "in.parquet", sky_rows(unused=np.ones(40)))
    assert redone(config, pipeline.train) == ["ingest"]
    write(tmp_path / "in.parquet", sky_rows(e1=np.full(40, 0.1)))
    assert redone(config, pipeline.train) == ["ingest", "train"]
    write(tmp_path / "in.parquet", sky_rows(seed=1))
    assert redone(config, pipeline.train) == ["ingest", "graph", "train"]


def test_bad_input_loses_nothing(copied, finished):
    copied.catalog.where = ["x < -5"]
    with pytest.raises(InputError, match="No galaxy is left"):
        pipeline.run(copied)
    assert_same_predictions(copied.output, finished.output)
    assert "ingest: No galaxy is left" in describe_status(copied)


def test_a_purged_chunk_is_rebuilt_and_a_corrupt_one_is_refused(copied, finished):
    pipeline.ingest(copied)
    (copied.output / "graph/store.zarr/neighbours/0.0").unlink()
    shutil.rmtree(copied.output / "predictions")
    assert redone(copied, pipeline.predict) == ["graph", "predict"]
    assert_same_predictions(copied.output, finished.output)
    chunk = copied.output / "catalog/store.zarr/position/0.0"
    chunk.write_bytes(bytes(8) + chunk.read_bytes()[8:])
    shutil.rmtree(copied.output / "predictions")
    with pytest.raises(InputError, match=r"position/0\.0 is damaged"):
        pipeline.predict(copied)


def test_a_folder_with_someone_elses_results_is_refused(box_settings, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        pipeline.run(Config(output=tmp_path, **box_settings))
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_a_second_run_on_one_output_is_refused(copied):
    with pipeline.claim(copied.output), pytest.raises(InputError, match="Another run"):
        pipeline.run(copied)


def test_ingest_and_graph_resume_where_they_stopped(tmp_path, monkeypatch):
    config = sky_config(
        tmp_path,
        write(tmp_path / "in.parquet", sky_rows(500)),
        rest={"compute": {"memory_gb": 0.5}},
    )
    monkeypatch.setattr(ingest.ingest, "__defaults__", (50, 100))  # rows of a chunk and of a batch
    for module, name, stage, tasks in (
        (sort, "_describe", pipeline.ingest, 10),
        (build, "find_neighbours", pipeline.graph, 10),
    ):
        calls, work = [], getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, calls=calls, work=work: calls.append(1) or work(*a)
        )
        monkeypatch.setattr(signals, "requested", lambda calls=calls: len(calls) >= 4)
        with pytest.raises(Interrupted):
            stage(config)
        monkeypatch.setattr(signals, "requested", lambda: False)
        stage(config)
        assert len(calls) == tasks


def test_tiles_and_parts_add_up_to_one_pass_and_are_never_taken_for_it(copied, finished):
    pipeline.ingest(copied)
    shutil.rmtree(copied.output / "predictions")
    tiles = list(SurveyTiles(Layout(copied).store("ingest")).galaxies)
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
    nside = int(Layout(config).record("predict")["summary"]["tiles"].split()[-1])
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
        each.append(eta(applied(f"by-{fold}", twins, 500)[1]))
    assert set(elsewhere["fold"]) == {-1}
    np.testing.assert_allclose(eta(elsewhere), np.mean(each, axis=0), atol=1e-5)
    config.graph.k = 5
    with pytest.raises(InputError, match="trained with 16"):
        pipeline.predict(config)


def test_plan_writes_nothing_and_foresees_the_disk(box_settings, finished, tmp_path):
    before = describe_plan(
        Config(
            output=tmp_path / "new", **box_settings | {"slurm": {"site": "perlmutter", "nodes": 3}}
        )
    )
    assert "12 GPU rank" in before and "(estimated)" in before and not (tmp_path / "new").exists()
    after = dict(line.split(maxsplit=1) for line in describe_plan(finished).splitlines())
    files = [path for path in finished.output.rglob("*") if path.is_file()]
    assert "(measured)" in after["halo"] and int(after["files"].split()[1]) == pytest.approx(
        len(files), rel=0.3
    )
