"""The command line, and the public catalogs."""

import json
import sys

import numpy as np
import pytest
import torch
from support import SHARED, command, needs_shared, predicted, saved, sky_config, sky_rows, write

from delta_hpc import Config
from delta_hpc.commands import cli


@pytest.fixture
def call(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["delta-hpc", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_bad_input_exits_with_status_2_and_one_message(tmp_path):
    config = saved(
        sky_config(tmp_path, write(tmp_path / "in.parquet", sky_rows()), id="nothing"), tmp_path
    )
    done = command("run", config, status=2)
    assert (
        done.stderr.count("delta-hpc:") == 1
        and "no column 'nothing'" in done.stderr
        and "Traceback" not in done.stderr
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_cuda_without_one_is_an_error(call, copied, tmp_path):
    status, _, message = call("run", saved(copied, tmp_path), "compute.device=cuda")
    assert status == 2 and "no GPU" in message


def test_doctor_passes_here():
    report = command("doctor").stdout
    assert "FAIL" not in report and all(
        check in report for check in ("versions", "kernels", "FAISS", "all-reduce")
    )


def test_from_survey_files_to_predictions_with_init(call, tmp_path):
    mock = (
        "mock",
        tmp_path / "a b",
        "--survey",
        "ra_width_deg=8",
        "redshift_max=0.25",
        "scenario=full",
    )
    assert call(*mock)[0] == call(*mock)[0] == 0 and call(*mock, "seed=2")[0] == 2
    status, text, _ = call("init", *tmp_path.glob("a b/desi/*"), tmp_path / "a b/euclid")
    (config := tmp_path / "config.yaml").write_text(text)
    assert status == 0 and "CHECK THE FRAME" in text and "ZWARN == 0" in text
    status, summary, _ = call("run", config, "train.steps=10")
    assert (
        status == 0
        and "Alignments are detected" in summary
        and "The slope of e on e_ia" in summary
        and "Warning" not in summary
    )
    assert call("status", config, "train.steps=10")[1].count(" done ") == 7


@needs_shared
def test_openngc_as_it_is(tmp_path):
    catalog = {
        "files": SHARED / "openngc/NGC.csv",
        "id": "Name",
        "position": {"ra": "RA", "dec": "Dec", "redshift": "Redshift"},
        "where": "Type == G",
        "shape": {"angle": "PosAng", "unit": "deg", "frame": "north-east"},
    }
    found = predicted(Config(output=tmp_path, catalog=catalog))
    assert (len(found["id"]), found["has_shape"].sum()) == (9900, 9885) and np.isfinite(
        found["kappa"]
    ).all()
    assert abs(json.loads((tmp_path / "metrics.json").read_text())["b_mode_sigma"]) < 4


@needs_shared
def test_a_mocks_models_predict_all_of_sdss(finished, tmp_path):
    catalog = {
        "files": SHARED / "sdss_dr7",
        "position": {"ra": "ra", "dec": "dec", "redshift": "z"},
    }
    found = predicted(
        Config(
            output=tmp_path,
            catalog=catalog,
            predict={"model": finished.output},
            compute={"processes": 1},
        )
    )
    assert (
        found["id"].tolist() == list(range(120_606))
        and set(found["fold"]) == {-1}
        and (found["kappa"] > 0).all()
    )
