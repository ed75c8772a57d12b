"""The worked examples of docs/architecture.md, put into a copy of the package."""

import json
import os
import shutil

import pyarrow.csv
import pytest
from support import ROOT, blocks, command, predictions, saved


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Runs a command of that copy."""
    folder = tmp_path_factory.mktemp("extended")
    for name in "delta_hpc", "slurm":
        shutil.copytree(ROOT / name, folder / name)
    for text in blocks(ROOT / "docs/architecture.md", "python"):
        (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    table = folder / "delta_hpc/workflow/table.py"
    text = table.read_text().replace("report.STAGE,", "report.STAGE, surest.STAGE,")
    table.write_text(text.replace("TABLE = [", "from .stages import surest\n\nTABLE = ["))
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return lambda *arguments: command(*arguments, cwd=folder, env=environment).stdout


def test_a_new_model_and_a_new_stage_join_every_command(extended, copied, tmp_path):
    arguments = saved(copied, tmp_path), "model.kind=radial", "train.steps=auto"
    extended("submit", *arguments, "--dry-run")
    assert "set -- surest" in (copied.output / "slurm/surest.sbatch").read_text()
    assert "Alignments are detected" in extended("run", *arguments, "compute.processes=2")
    description = json.loads((copied.output / "models/models.json").read_text())
    assert description["neighbourhood"]["k"] == 8 and description["fits"][0]["steps"] == 60
    found, listed = predictions(copied.output), pyarrow.csv.read_csv(copied.output / "surest.csv")
    assert set(listed["id"].to_pylist()) == set(found["id"][found["kappa"].argsort()[-100:]])
    assert "surest    done" in extended("status", *arguments)
    extended("train", *arguments, "train.steps=2")
    extended("predict", *arguments, "train.steps=2")
    assert "the result of predict has changed" in extended("status", *arguments, "train.steps=2")
    assert "report, surest to do" in extended("plan", *arguments, "train.seed=1")


def test_a_new_loss_is_what_training_lowers(extended, copied, finished, box, tmp_path):
    extended("train", saved(copied, tmp_path), "model.kind=by_size")
    first_losses = [
        json.loads((config.output / "models/history.jsonl").read_text().splitlines()[0])["loss"]
        for config in (copied, finished)
    ]
    mean_size = abs(box["e1"] + 1j * box["e2"]).mean()
    assert first_losses[0] / first_losses[1] == pytest.approx(mean_size, rel=0.25)
