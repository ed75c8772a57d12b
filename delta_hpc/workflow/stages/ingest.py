"""Ingest: from the survey files to the catalog store."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from delta_hpc.constants import constants_of
from delta_hpc.workflow.keys import flattened
from delta_hpc.workflow.stage import Disk, Placement, Size, Stage, Summary, Values

if TYPE_CHECKING:
    from delta_hpc.workflow.job import Job
    from delta_hpc.workflow.run import Run

# A galaxy's rows in the work folder: cleaned, by ID and sorted; and then the match's index.
SCRATCH_ROW_BYTES = 130
MATCH_ROW_BYTES = 170


def settings(run: Run) -> Values:
    """Keys at their defaults are left out, so that a new key does not make old stores stale."""
    config = run.config
    sections = {"catalog", "shapes"}
    if config.catalog.position.sky:
        sections.add("cosmology")
    values = flattened(config.model_dump(mode="json", include=sections, exclude_defaults=True))
    return {key: value for key, value in values.items() if not key.endswith(".files")}


def inputs(run: Run) -> Values:
    """Each file's size and time. Its path is relative, so that a run can move with its data."""
    found = {}
    for key, paths in run.input_files.items():
        for path in paths:
            stat = path.stat()
            found[f"{os.path.relpath(path, run.root)} of {key}"] = stat.st_size, stat.st_mtime_ns
    return found


def work(job: Job) -> Summary:
    from delta_hpc.cluster.dask_ranks import on_ranks
    from delta_hpc.cluster.tasks import Pool, connect
    from delta_hpc.data.schema import STORE
    from delta_hpc.ingest import build

    config = job.run.config
    threads = job.threads(build.task_bytes(config))

    def with_client(client: Any) -> Summary:
        return build.ingest(config, job.folder / STORE, Pool(threads, client))

    def alone() -> Summary:
        with connect(config.compute.dask_scheduler) as client:
            return with_client(client)

    if job.world.size > 1 and not config.compute.dask_scheduler:
        return on_ranks(job.world, threads, with_client)
    return job.world.once(alone)


def disk(size: Size) -> Disk:
    from delta_hpc.data.schema import Column, store_size

    config = size.config
    row_bytes = {Column.POSITION: 3 * 8, Column.CELL: 8, Column.ID: 8}
    if config.catalog.position.sky:
        row_bytes[Column.COORDINATES] = 3 * 8
    if config.properties:
        row_bytes[Column.PROPERTIES] = len(config.properties) * 4
    if config.shape:
        row_bytes |= {Column.E: 2 * 4, Column.WEIGHT: 4}
    if config.catalog.truth:
        row_bytes[Column.TRUTH] = 2 * 4
    if config.catalog.groups:
        row_bytes[Column.GROUP] = 1
    scratch = SCRATCH_ROW_BYTES + (MATCH_ROW_BYTES if config.shapes else 0)
    size_bytes, files = store_size(size.galaxies, row_bytes)
    return Disk(size_bytes, files + 4, scratch * size.galaxies)  # and the two indexes' files


STAGE = Stage(
    name="ingest",
    help="Read the survey files into the catalog store.",
    folder="catalog",
    work=work,
    placement=Placement.THREADS,
    settings=settings,
    inputs=inputs,
    constants=lambda run: constants_of("ingest", "geometry"),
    disk=disk,
)
