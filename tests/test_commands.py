"""The command line, `init`, and the public catalogs."""

import json
import sys

import numpy as np
import pytest
import torch
import yaml
from astropy.table import Table
from support import SHARED, command, needs_shared, predicted, saved, sky_config, sky_rows, write

from delta_hpc import Config, InputError, cli, load_config, pipeline
from delta_hpc.catalog.presets import presets
from delta_hpc.catalog.propose import propose_config
from delta_hpc.layout import Layout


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


def test_from_survey_files_to_cleaned_shapes_with_init(call, tmp_path):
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
        and "e1_clean" in summary
        and "Warning" not in summary
    )
    assert call("status", config, "train.steps=10")[1].count(" done ") == 6


@pytest.mark.parametrize(
    "name", [name for name, preset in presets().items() if "signature" in preset]
)
def test_each_preset_gives_a_config_that_ingests(name, tmp_path):
    def first(column):
        return column if isinstance(column, str) else column[0]

    preset, rows = presets()[name], sky_rows()
    columns = {column: np.ones(40) for column in preset["signature"]}
    columns |= {
        first(c): rows[{"redshift": "z"}.get(key, key)] for key, c in preset["position"].items()
    }
    shape = {
        key: first(c)
        for key, c in preset.get("shape", {}).items()
        if key in ("e1", "e2", "angle", "weight")
    }
    columns |= {c: rows.get(key, 100 * rows["ra"] % 180) for key, c in shape.items()} | {
        "TARGETID": rows["id"]
    }
    for cut in preset.get("where", {}):
        column, test, value = cut.split()[:3]
        value = yaml.safe_load(value.strip("[,"))
        columns[column] = np.full(40, value + 1 if test == ">" else value)
    Table(columns).write(tmp_path / "it.fits")
    partner = {"TARGETID": rows["id"], "RA": rows["ra"], "DEC": rows["dec"]}
    shapes = {"BRICKID": rows["id"], "SHAPE_E1": rows["e1"], "SHAPE_E2": rows["e2"]}
    partner |= (
        shapes if "redshift" in preset["position"] else {"Z": rows["z"], "WEIGHT_FKP": rows["z"]}
    )
    files = [str(tmp_path / "it.fits"), str(write(tmp_path / "partner.parquet", partner))]
    (tmp_path / "config.yaml").write_text(text := propose_config(files))
    config = load_config(tmp_path / "config.yaml")
    pipeline.ingest(config)
    assert (
        preset["title"] in text and Layout(config).record("ingest")["summary"]["with_shape"] == 40
    )
    assert "redshift" in preset["position"] or config.shape.frame == preset["shape"]["frame"]


def test_init_proposes_columns_for_unknown_files_and_leaves_the_frame(tmp_path):
    path = write(tmp_path / "odd: #name\n.parquet", sky_rows(**{"note\noutput: /x": np.ones(40)}))
    (tmp_path / "config.yaml").write_text(propose_config([str(path)]))
    with pytest.raises(InputError, match="never guessed"):
        load_config(tmp_path / "config.yaml")
    config = load_config(tmp_path / "config.yaml", ["catalog.shape.frame=west-north"])
    assert config.catalog.files == [str(path)] and config.catalog.position.columns == [
        "ra",
        "dec",
        "z",
    ]
    with pytest.raises(InputError, match="not known"):
        propose_config([str(path)], ["sdss"])


@needs_shared
@pytest.mark.parametrize("shapes", [[], ["sweep-330m005-340p000.fits"]])
def test_init_on_real_desi_files(shapes, tmp_path):
    files = [str(SHARED / "desi" / name) for name in ("redrock-4-80613-thru20210324.fits", *shapes)]
    (tmp_path / "config.yaml").write_text(propose_config(files))
    config = load_config(tmp_path / "config.yaml")
    assert config.shape.frame == "north-east" and config.shape.kind == "shear"
    if shapes:
        with pytest.raises(InputError, match="footprints do not overlap"):
            pipeline.ingest(config)
    else:  # its one galaxy, spread over two extensions, passes the cuts and is round
        with pytest.raises(InputError, match="'e1 = e2 = 0': 1"):
            pipeline.ingest(config)


@needs_shared
def test_init_on_a_hats_folder():
    proposed = yaml.safe_load(propose_config([str(SHARED / "hats")]))["catalog"]
    assert proposed["position"] == {"ra": "ra", "dec": "dec", "redshift": None} and proposed[
        "files"
    ] == [str(SHARED / "hats")]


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
