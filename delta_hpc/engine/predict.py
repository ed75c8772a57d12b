"""The predict stage: one Parquet file for each survey tile."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.cluster import signals
from delta_hpc.console import progress
from delta_hpc.engine.ensemble import Ensemble
from delta_hpc.engine.feed import split_rows
from delta_hpc.engine.response import measure_response, why_not_cleaned
from delta_hpc.engine.train import Setup
from delta_hpc.errors import DeltaError
from delta_hpc.files import atomic, read_json, write_json
from delta_hpc.geometry import frames
from delta_hpc.graph.survey_tiles import SurveyTiles, tile_file
from delta_hpc.model.spec import Models

FORMAT = 1
ROW_GROUP_ROWS = 2**19
ABOUT = "_about.json"


def _about(setup: Setup, ensemble: Ensemble, tiles: SurveyTiles) -> dict[str, Any]:
    shape, space, models = setup.catalog.attrs["shape"], setup.catalog.space, ensemble.models
    frame = models.shape["frame"] if models.fold_map.grid.sky == space.sky else space.frame
    reason = why_not_cleaned(shape, models.shape)
    response = None if reason else measure_response(ensemble, setup.world)
    return {
        "format": FORMAT,
        "frame": shape["frame"] if shape else frame,
        "kind": "angle" if models.shape["angles_only"] else models.shape["kind"],
        "tiles": tiles.describe(),
        "response": response,
        "not_cleaned": None if response else reason or "no galaxy has a shape",
    }


def _table(ensemble: Ensemble, rows: np.ndarray, about: dict[str, Any]) -> pa.Table:
    catalog, frame, folds = ensemble.catalog, about["frame"], ensemble.folds(rows)
    eta, e_ia, linear = (frames.convert(field, frame) for field in ensemble.predict(rows, folds))
    if not np.isfinite(eta).all():
        raise DeltaError("A prediction is not finite. Run `delta-hpc doctor`, and report this.")
    ids = catalog.take("id", rows)
    missing = catalog.take("id_missing", rows) if "id_missing" in catalog else None
    text = ids.dtype.kind == "T"
    coordinates = catalog.take("coordinates" if catalog.space.sky else "position", rows)
    has_shape = (
        catalog.take("weight", rows) > 0 if "weight" in catalog else np.zeros(len(rows), bool)
    )
    columns = {
        "id": pa.array(ids.astype(object) if text else ids, mask=missing),
        **dict(zip(catalog.space.coordinates, coordinates.T)),
        "fold": folds.astype(np.int8),
        "has_shape": has_shape,
        "angle_rad": frames.to_angle(eta),
        "kappa": np.sqrt(eta[:, 0] ** 2 + eta[:, 1] ** 2),
    }
    pairs = {"ia": e_ia, "linear": linear} if ensemble.models.around.wide else {"ia": e_ia}
    if response := about["response"]:
        e = frames.convert(catalog.take("e", rows), frame)
        clean = (e - e_ia) / np.float32(1 - response["r_ia"] / response["r_e"])
        pairs["clean"] = np.where(has_shape[:, None], clean, np.nan)
    for name, e in pairs.items():
        columns |= {f"e1_{name}": e[:, 0], f"e2_{name}": e[:, 1]}
    metadata = {"frame": frame, "delta_hpc": json.dumps(about)}
    return pa.table(columns | {"row": rows.astype(np.int32)}, metadata=metadata)


def write_tiles(
    setup: Setup, models: Models, folder: Path, tiles: SurveyTiles, wanted: list[int]
) -> None:
    """Write the tiles `wanted`, shared among the ranks. A file appears only once it is whole."""
    ensemble, world = Ensemble(setup, models), setup.world
    if not world.once((folder / ABOUT).exists):
        measured = _about(setup, ensemble, tiles)
        world.once(lambda: write_json(folder / ABOUT, measured))
    about, mine = read_json(folder / ABOUT), tiles.share(wanted, world.rank, world.size)
    with world.together(), progress("predicting tiles", len(mine)) as advance:
        for tile in mine:
            signals.check()
            tables = (
                _table(ensemble, rows, about)
                for rows in split_rows(tiles.rows(tile), ROW_GROUP_ROWS)
            )
            first = next(tables)
            # Floats barely compress, and trying would take as long as the network.
            options = {"compression": "none", "use_dictionary": ["fold"], "write_statistics": False}
            with (
                atomic(folder / tile_file(tile)) as scratch,
                pq.ParquetWriter(scratch, first.schema, **options) as writer,
            ):
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table)
            advance()
