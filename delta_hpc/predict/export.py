"""The predict stage: one Parquet file for each survey tile."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.checksums import matches_receipt, with_receipt, write_with_receipt
from delta_hpc.cluster import signals
from delta_hpc.cluster.claim import locked
from delta_hpc.cluster.ranks import World
from delta_hpc.console import progress
from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import Column, Ellipticity, Predicted, ellipticity_columns
from delta_hpc.data.subsets import split_rows
from delta_hpc.data.survey_tiles import SurveyTiles, survey_tile_file
from delta_hpc.errors import DeltaError
from delta_hpc.files import UNFINISHED_SUFFIX, json_text
from delta_hpc.geometry import frames
from delta_hpc.models.trained import TrainedModels
from delta_hpc.predict.about import ABOUT, About
from delta_hpc.predict.ensemble import Ensemble
from delta_hpc.predict.response import measure_response, why_not_cleaned
from delta_hpc.training.setup import Setup

PREDICTION_REVISION = scientific(1)
ROW_GROUP_ROWS = 2**19
# Floats barely compress, and trying would take as long as the model.
_PARQUET_OPTIONS = {
    "compression": "none",
    "use_dictionary": [Predicted.FOLD.value],
    "write_statistics": False,
}


def _measure_about(ensemble: Ensemble, world: World, tiles: SurveyTiles) -> About:
    observed, space = ensemble.targets.attributes.shape, ensemble.targets.space
    learnt = ensemble.trained.shape
    if observed:
        frame = observed.frame
    elif ensemble.trained.fold_map.grid.sky == space.sky:
        frame = learnt.frame
    else:
        frame = space.frame
    reason = why_not_cleaned(observed, learnt)
    response = None if reason else measure_response(ensemble, world, learnt.kind)
    return About(
        frame=frame,
        kind="angle" if learnt.angles_only else learnt.kind,
        tiles=tiles.describe(),
        response=response,
        not_cleaned=None if response else reason or "no galaxy has a shape",
    )


def _agree_on_about(ensemble: Ensemble, world: World, tiles: SurveyTiles, folder: Path) -> About:
    """The tasks of a job array may each measure it. All use what the first of them wrote."""
    path = folder / ABOUT

    def write_unless_written(about: About) -> None:
        with locked(folder / f".about{UNFINISHED_SUFFIX}", wait=True):
            if not matches_receipt(path):
                write_with_receipt(path, json_text(about.to_json()).encode())

    if not world.once(lambda: matches_receipt(path)):
        measured = _measure_about(ensemble, world, tiles)
        world.once(lambda: write_unless_written(measured))
    return About.read(folder)


def _ids(catalog: Columns, rows: np.ndarray) -> pa.Array:
    ids = catalog.take(Column.ID, rows)
    missing = catalog.take(Column.ID_MISSING, rows) if Column.ID_MISSING in catalog else None
    if ids.dtype.kind == "T":
        return pa.array(ids.astype(object), pa.string(), mask=missing)
    return pa.array(ids, mask=missing)


def _table(ensemble: Ensemble, rows: np.ndarray, about: About) -> pa.Table:
    catalog = ensemble.targets
    folds = ensemble.folds(rows)
    prediction = ensemble.predict(rows, folds)
    if not np.isfinite(prediction.eta).all():
        raise DeltaError("A prediction is not finite. Run `delta-hpc doctor`, and report this.")
    eta = frames.convert(prediction.eta, about.frame)
    has_shape = np.zeros(len(rows), bool)
    if Column.WEIGHT in catalog:
        has_shape = catalog.take(Column.WEIGHT, rows) > 0
    ellipticities = dict(prediction.ellipticities)
    if response := about.response:
        residual = catalog.take(Column.E, rows) - ellipticities[Ellipticity.IA]
        clean = residual / np.float32(1 - response.r_ia / response.r_e)
        ellipticities[Ellipticity.CLEAN] = np.where(has_shape[:, None], clean, np.nan)

    columns = {
        Predicted.ID: _ids(catalog, rows),
        **dict(zip(catalog.space.coordinates, catalog.coordinates(rows).T)),
        Predicted.FOLD: folds.astype(np.int8),
        Predicted.HAS_SHAPE: has_shape,
        Predicted.ANGLE_RAD: frames.to_angle(eta),
        Predicted.KAPPA: np.sqrt(eta[:, 0] ** 2 + eta[:, 1] ** 2),
    }
    for name, e in ellipticities.items():
        columns |= dict(zip(ellipticity_columns(name), frames.convert(e, about.frame).T))
    columns[Predicted.ROW] = rows.astype(np.int32)
    metadata = {"frame": about.frame, "delta_hpc": json.dumps(about.to_json())}
    return pa.table(columns, metadata=metadata)


def _write_survey_tile(ensemble: Ensemble, rows: np.ndarray, about: About, path: Path) -> None:
    tables = (_table(ensemble, some, about) for some in split_rows(rows, ROW_GROUP_ROWS))
    first = next(tables)
    with (
        with_receipt(path) as scratch,
        pq.ParquetWriter(scratch, first.schema, **_PARQUET_OPTIONS) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write_predictions(
    setup: Setup, trained: TrainedModels, folder: Path, tiles: SurveyTiles, wanted: list[int]
) -> None:
    """Write the survey tiles `wanted`, shared among the ranks. A file appears once it is whole."""
    ensemble, world = Ensemble(setup, trained), setup.world
    about = _agree_on_about(ensemble, world, tiles, folder)
    mine = tiles.share(wanted, world.rank, world.size)
    with world.together(), progress("predicting tiles", len(mine)) as advance:
        for tile in mine:
            signals.check()
            _write_survey_tile(ensemble, tiles.rows(tile), about, folder / survey_tile_file(tile))
            advance()
