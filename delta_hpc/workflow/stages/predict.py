"""Predict: a Parquet file for each survey tile."""

from __future__ import annotations

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from delta_hpc.console import say
from delta_hpc.constants import constants_of
from delta_hpc.errors import InputError
from delta_hpc.workflow.stage import Disk, Placement, Request, Size, Stage, Summary, Values

if TYPE_CHECKING:
    from delta_hpc.workflow.job import Job
    from delta_hpc.workflow.run import Run

# Both IDs, the coordinates, the shape and its weight, the angle, kappa and the row.
ROW_BYTES = 2 * 8 + 3 * 8 + 3 * 4 + 8 + 4 + 4
ELLIPTICITY_BYTES = 2 * 4
FILE_BYTES = 2500  # Parquet's headers


def settings(run: Run) -> Values:
    slope = run.config.catalog.magnification_slope if run.config.catalog.position.sky else None
    own: Values = {"applying other models": run.config.predict.model is not None}
    if slope is not None:
        own["catalog.magnification_slope"] = slope
    return run.method.graph_settings | own


def inputs(run: Run) -> Values:
    from delta_hpc.data.schema import Column

    about = run.attributes
    return {
        **run.result_input("train"),
        **run.catalog_inputs(*(column for column in Column if column != Column.TRUTH)),
        **run.randoms_input(),
        **run.randoms_input(spare=True),
        "the shapes' frame or kind": asdict(about.shape) if about.shape else None,
        "the list of groups or bins": [about.safe_group_column, about.groups, about.bins],
    }


def constants(run: Run) -> Values:
    own = "predict", "graph/direct.py", "graph/radial.py", "models/amplitudes.py"
    return run.method.prediction_constants | constants_of(*own, "graph/selection.py")


def check(run: Run, request: Request) -> None:
    from delta_hpc.data.survey_tiles import SurveyTiles

    if run.config.predict.model:
        learnt, given = run.trained().properties, run.attributes.properties
        if [name.lower() for name in learnt] != [name.lower() for name in given]:
            raise InputError(
                f"The models of predict.model take the inputs {learnt}, but this catalog gives "
                f"{given}. A property of text must have the same classes in both."
            )
    if request.tiles:
        tiles = SurveyTiles(run.store("ingest"))
        if unknown := sorted(set(request.tiles) - set(tiles.galaxies)):
            raise InputError(
                f"--tiles: {unknown} hold no galaxies. The tiles are {tiles.describe()}: "
                f"{textwrap.shorten(str(list(tiles.galaxies)), 400)}."
            )


def work(job: Job) -> Summary:
    from delta_hpc.checksums import matches_receipt
    from delta_hpc.data.survey_tiles import SurveyTiles, survey_tile_file
    from delta_hpc.predict.about import About

    request, world = job.request, job.world
    tiles = SurveyTiles(job.run.store("ingest"))
    paths = {tile: job.folder / survey_tile_file(tile) for tile in tiles.galaxies}

    def choose() -> list[int]:
        asked = sorted(set(request.tiles or tiles.galaxies))
        mine = tiles.share(asked, request.part, request.parts)
        return [tile for tile in mine if not matches_receipt(paths[tile])]

    if wanted := world.once(choose):
        from delta_hpc.predict.export import write_predictions
        from delta_hpc.predict.survey import Survey

        run = job.run
        trained = run.trained()
        survey = Survey(
            tiles,
            run.randoms(),
            run.randoms(spare=True),
            run.config.catalog.magnification_slope,
            models_are_its_own=run.config.predict.model is None,
        )
        with job.setup(trained.architecture) as setup:
            write_predictions(setup, trained, job.folder, survey, wanted)

    def conclude() -> Summary:
        if missing := [path for path in paths.values() if not path.exists()]:
            say(
                f"  {len(missing)} of {len(paths)} tiles are still missing; "
                f"the others are in {job.folder}"
            )
            return None
        return About.read(job.folder).in_brief()

    return world.once(conclude)


def progress(folder: Path) -> str:
    from delta_hpc.data.survey_tiles import SURVEY_TILE_FILES

    return f"{len(list(folder.glob(SURVEY_TILE_FILES)))} tiles written"


def disk(size: Size) -> Disk:
    from delta_hpc.data.survey_tiles import most_survey_tiles

    ellipticities = ["ia"]
    if size.method.neighbourhood.wide:
        ellipticities.append("linear")
    if size.method.start == "mocks":
        ellipticities.append("fixed")
    row_bytes = ROW_BYTES + ELLIPTICITY_BYTES * len(ellipticities)
    files = most_survey_tiles(size.galaxies)
    return Disk(row_bytes * size.galaxies + FILE_BYTES * files, files + 1)


STAGE = Stage(
    name="predict",
    help="Write the predictions that are missing.",
    folder="predictions",
    work=work,
    placement=Placement.ARRAY,
    needs=("ingest", "graph", "train"),
    settings=settings,
    inputs=inputs,
    constants=constants,
    check=check,
    disk=disk,
    progress=progress,
)
