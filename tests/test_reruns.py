"""What is stale and why, what a refusal leaves, and what is kept."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from support import (
    SKY_SHAPE,
    assert_same_predictions,
    changed,
    command,
    predictions,
    redone,
    saved,
    sky_config,
    sky_rows,
    snapshot,
    vouch_for,
    write,
)

from delta_hpc import DeltaError, InputError, Interrupted, constants, load_config, pipeline
from delta_hpc.cluster import signals
from delta_hpc.commands.status import describe_status
from delta_hpc.commands.summary import summarise
from delta_hpc.models import kinds
from delta_hpc.training.trainer import Trainer
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.table import STAGES

CUT = {"catalog": {"where": ["ra > 10.2"]}}
KIND = {"catalog": {"shape": SKY_SHAPE | {"kind": "shear"}}}
SEED = {"train": {"seed": 1}}
RESULTS = "predictions", "metrics.json", "report.html"


def status(config):
    return dict(line.split(maxsplit=1) for line in describe_status(config).splitlines() if line)


def results(config):
    files = snapshot(config.output)
    return {p: v for p, v in files.items() if p.relative_to(config.output).parts[0] in RESULTS}


def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda _: pytest.fail("it trained again"))


@pytest.mark.parametrize(
    ("action", "change", "message"),
    [
        (pipeline.report, CUT, "models .* are stale .*catalog.where was not set"),
        (pipeline.evaluate, SEED, "train.seed was 0, and is now 1"),
        (pipeline.run, {"train": {"folds": 32}, "catalog": {"where": ["id < 9"]}}, "folds"),
        (lambda c: pipeline.predict(c, tiles=[10**9]), KIND, "no galaxies"),
        (lambda c: pipeline.predict(c, part=(0, 2)), {"catalog": {"id": None}}, "cannot redo"),
        (pipeline.explain, {"catalog": {"id": None}, "explain": {"shapley_ids": ["x"]}}, "IDs"),
        (pipeline.run, {"catalog": {"files": ["nothing.fits"]}}, "nothing.fits"),
    ],
    ids=["cut", "seed", "folds", "tiles", "part", "ids", "files"],
)
def test_a_command_that_refuses_changes_nothing(action, change, message, small):
    before = snapshot(small.output)
    with pytest.raises(InputError, match=message):
        action(changed(small, **change))
    assert snapshot(small.output) == before


def test_a_command_that_refuses_makes_no_output_folder(small):
    shutil.rmtree(small.output)
    with pytest.raises(InputError, match=r"models .* are missing"):
        pipeline.report(small)
    assert not small.output.exists()


def test_bad_input_loses_nothing_and_status_has_its_cause(small):
    before, bad = snapshot(small.output), changed(small, catalog={"where": ["ra < -5"]})
    with pytest.raises(InputError, match="No galaxy is left"):
        pipeline.run(bad)
    assert "ingest: No galaxy is left" in describe_status(bad)
    (small.output / "failure.json").unlink()
    assert snapshot(small.output) == before


def test_results_stay_until_their_replacements_exist(small, monkeypatch):
    before, config = results(small), changed(small, **CUT)
    pipeline.train(config)
    assert results(small) == before
    assert "earlier settings or inputs: predictions/, metrics.json" in summarise(config, "train")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(signals, "requested", lambda: len(list(small.output.glob("*/*/tile-*"))) > 1)
        pipeline.run(config)
    assert results(small) == before
    assert redone(config) == ["predict", "evaluate", "report"]
    assert len(predictions(config.output)["id"]) < 200
    assert "earlier" not in summarise(config, "train") and not list(small.output.glob("partial"))


def test_a_file_of_the_users_own_is_never_removed(small):
    (small.output / "predictions/notes.txt").write_text("mine")
    pipeline.run(changed(small, **SEED))
    assert (small.output / "previous/predictions-1/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "change", [SEED, CUT, {"train": {"steps": 1}}], ids=["seed", "cut", "steps"]
)
def test_earlier_models_are_kept_with_their_config_and_metrics_and_found_again(
    change, small, small_run, monkeypatch
):
    other, kept = changed(small, **change), small.output / "previous"
    first_metrics = json.loads((small.output / "metrics.json").read_text())
    other_metrics = pipeline.run(other)
    assert (other_metrics != first_metrics) == (change is CUT)  # on noise, the linear fit is kept
    forbid_training(monkeypatch)
    for _ in range(2):
        assert pipeline.run(small) == first_metrics
        assert_same_predictions(small.output, small_run / "run")
        assert (
            Run(small).trained().fits
            == Run(changed(small, output=small_run / "run")).trained().fits
        )
        assert pipeline.evaluate(other) == other_metrics
    assert sorted(path.name for path in kept.iterdir()) == ["models-1", "models-2"]
    for name, config, metrics in ("1", small, first_metrics), ("2", other, other_metrics):
        assert json.loads((kept / f"models-{name}/metrics.json").read_text()) == metrics
        beside = load_config(kept / f"models-{name}/config.resolved.yaml")
        assert (beside.train, beside.catalog.where) == (config.train, config.catalog.where)


def test_an_unfinished_training_is_found_again_too(small, monkeypatch):
    first, steps, step = changed(small, train={"steps": 9}), [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer: steps.append(1) or step(trainer))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(signals, "requested", lambda: len(steps) >= 5)
        pipeline.train(first)
    pipeline.train(changed(small, **SEED))
    steps.clear()
    pipeline.train(first)
    assert len(steps) == 2 * 10 - 5


def test_status_names_the_key_or_file_that_changed(small):
    assert [line.split()[0] for line in status(small).values()].count("done") == 6
    found = status(changed(small, **SEED, graph={"k": 5}))
    assert found["ingest"].startswith("done") and "graph.k was 16, and is now 5" in found["graph"]
    assert "train.seed was 0, and is now 1" in found["train"]
    assert found["evaluate"].startswith("stale")
    assert (
        "catalog.where was not set, and is now ['ra > 10.2']"
        in (status(changed(small, **CUT))["ingest"])
    )
    write(small.output.with_name("in.parquet"), sky_rows(200, seed=1))
    assert "in.parquet of catalog.files has changed" in status(small)["ingest"]
    more = [*small.catalog.files, write(small.output.with_name("more.parquet"), sky_rows(1))]
    assert (
        "more.parquet of catalog.files is new"
        in (status(changed(small, catalog={"files": more}))["ingest"])
    )


def test_status_reports_on_a_finished_run_without_its_inputs(small, tmp_path):
    path = saved(small, tmp_path)
    small.output.with_name("in.parquet").unlink()
    text = command("status", path).stdout
    assert text.count(" done ") == 6 and "in.parquet" in text
    assert "catalog.where was not set" in status(changed(small, **CUT))["ingest"]


def test_status_reports_on_an_applied_run_without_its_models(small, tmp_path):
    applied = sky_config(tmp_path, small.catalog.files, rest={"predict": {"model": small.output}})
    pipeline.predict(applied)
    shutil.rmtree(small.output)
    assert status(applied)["predict"].startswith("done")


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"compute": {"memory_gb": 3}, "graph": {"tile_size": 99}, "slurm": {"nodes": 7}}, []),
        ({"graph": {"k": 16, "max_distance": 40}, "train": {"schedule": "growing"}}, []),
        ({"explain": {"repeats": 9}}, []),
        ({"catalog": {"where": ["ra > 0"]}}, ["ingest", "report"]),
        ({"catalog": {"truth": SKY_SHAPE}}, ["ingest", "evaluate", "report"]),
        ({"catalog": {"magnification_slope": 1}}, ["predict", "evaluate", "report"]),
        ({"bins": {"redshift": [0, 1]}}, ["ingest", "predict", "evaluate", "report"]),
        ({"graph": {"k": 5}}, ["graph", "train", "predict", "evaluate", "report"]),
    ],
    ids=["compute", "defaults", "explain", "idle cut", "truth", "slope", "bins", "k"],
)
def test_a_setting_redoes_only_the_stages_whose_results_it_changes(change, stages, small):
    assert redone(changed(small, **change)) == stages


def test_setting_the_kind_of_the_shapes_needs_no_training(small, tmp_path, monkeypatch):
    forbid_training(monkeypatch)
    config = changed(small, **KIND)
    assert pipeline.evaluate(config)["shape_response"] == 1
    assert Run(config).trained().shape.kind == "shear" and not list(config.output.glob("previous"))


def test_changed_files_redo_only_what_their_contents_change(tmp_path):
    config = sky_config(tmp_path, write(tmp_path / "in.parquet", sky_rows()))
    pipeline.train(config)
    write(tmp_path / "in.parquet", sky_rows(unused=np.ones(40)))
    assert redone(config, pipeline.train) == ["ingest"]
    write(tmp_path / "in.parquet", sky_rows(e1=np.full(40, 0.1)))
    assert redone(config, pipeline.train) == ["ingest", "train"]
    write(tmp_path / "in.parquet", sky_rows(seed=1))
    assert redone(config, pipeline.train) == ["ingest", "graph", "train"]


def test_a_purged_graph_is_rebuilt_and_nothing_else_is(small):
    shutil.rmtree(small.output / "graph")
    assert status(small)["train"].startswith("done") and redone(small) == ["graph"]


def test_other_amplitudes_in_the_models_make_the_predictions_stale(small, tmp_path):
    applied = sky_config(tmp_path, small.catalog.files, rest={"predict": {"model": small.output}})
    pipeline.predict(applied)
    path = small.output / "models/models.json"
    description = json.loads(path.read_text())
    description["fits"][0]["amplitude"] += 1
    path.write_text(json.dumps(description))
    vouch_for(path.parent)
    assert redone(applied, pipeline.predict) == ["predict"]


def marked_constants():
    """Each one's file, its name there, and its name in a record."""
    for path in sorted(constants.PACKAGE.rglob("*.py")):
        for name in constants.constants_in(path):
            of_a_model = path.parent == kinds.FOLDER and path.stem != "amplitudes"
            yield path, name, f"{path.stem}.{name}" if of_a_model else name


def test_every_scientific_constant_has_its_own_name_and_belongs_to_a_stage(small):
    claimed = set()
    for kind in kinds.kinds():
        run = Run(changed(small, model={"kind": kind}))
        claimed |= {name for stage in STAGES.values() for name in stage.constants(run)}
        claimed |= set(run.method.of_first_release().training_constants)
    assert sorted(claimed) == sorted(name for _, _, name in marked_constants())


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("KNOTS", ["graph", "train", "predict", "evaluate"]),
        ("SOFTENING", ["train", "predict"]),
        ("PATIENCE_STEPS", ["train"]),
        ("HEAD_WIDTH", []),
        ("FRAME_SIGMA", ["evaluate"]),
    ],
)
def test_a_scientific_constant_makes_its_stages_stale(name, stale, small, monkeypatch):
    [path] = [path for path, each, _ in marked_constants() if each == name]
    monkeypatch.setitem(constants.constants_in(path), name, constants.Constant(1234, False))
    assert [stage for stage, line in status(small).items() if name in line] == stale


@pytest.mark.parametrize(("name", "applies"), [("KNOTS", 0), ("SOFTENING", 0), ("WEIGHT_DECAY", 1)])
def test_models_are_applied_only_under_the_constants_that_they_predict_by(
    name, applies, small, tmp_path, monkeypatch
):
    [marked] = [
        constants.constants_in(path) for path, each, _ in marked_constants() if each == name
    ]
    monkeypatch.setitem(marked, name, marked[name]._replace(value=1234))
    applied = sky_config(tmp_path, small.catalog.files, rest={"predict": {"model": small.output}})
    with nullcontext() if applies else pytest.raises(InputError, match=name):
        pipeline.predict(applied)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f():\n    return scientific(1)", "line 2: give scientific.1. a name"),
        ("A = scientific(1) + scientific(2)", "a name of its own"),
        ("A = scientific(2**3)", "write out the value"),
    ],
)
def test_a_mark_that_cannot_be_read_is_refused(source, message, tmp_path):
    (tmp_path / "good.py").write_text("A: float = constants.scientific(0.5)")
    assert constants.constants_in(tmp_path / "good.py")["A"].value == 0.5
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(DeltaError, match=message):
        constants.constants_in(tmp_path / "bad.py")


def test_a_stray_copy_of_a_tile_is_not_scored(small):
    before = pipeline.evaluate(small)
    tile = next(small.output.glob("predictions/tile-*"))
    shutil.copy(tile, tile.with_stem(f"{tile.stem}-copy"))
    shutil.rmtree(small.output / "evaluation")
    assert pipeline.evaluate(small) == before
