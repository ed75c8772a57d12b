"""`delta-hpc init` and the presets."""

import numpy as np
import pytest
import yaml
from astropy.table import Table
from support import SHARED, ingested, needs_shared, sky_rows, write

from delta_hpc import InputError, load_config, pipeline
from delta_hpc.commands.init import propose_config
from delta_hpc.ingest.presets import presets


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
    assert preset["title"] in text and ingested(config)[1]["with_shape"] == 40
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
