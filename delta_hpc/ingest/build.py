"""The ingest stage: survey files in, the sorted store out."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from delta_hpc.cluster.tasks import Pool
from delta_hpc.config import Catalog, Config
from delta_hpc.constants import scientific
from delta_hpc.data.schema import CHUNK_ROWS, ShapeConvention
from delta_hpc.errors import InputError
from delta_hpc.geometry.cells import Cells
from delta_hpc.geometry.distances import distance_table
from delta_hpc.geometry.space import Space
from delta_hpc.ingest import ids, runs
from delta_hpc.ingest.clean import DROPPED, NO_SHAPE, check_units
from delta_hpc.ingest.locate import input_files
from delta_hpc.ingest.match import cross_match
from delta_hpc.ingest.parts import Parts
from delta_hpc.ingest.presets import check_properties
from delta_hpc.ingest.scan import Job, plan_jobs
from delta_hpc.ingest.sort import Sorter
from delta_hpc.ingest.tally import Tally

INGEST_REVISION = scientific(1)
BATCH_ROWS = 2**19
MAX_GALAXIES = 2_000_000_000  # row numbers are 32-bit


def task_bytes(config: Config) -> int:
    """What one task needs at the most."""
    return BATCH_ROWS * (700 + 40 * len(config.properties))


def expected_rows(config: Config) -> dict[str, int]:
    """About how many rows the files of each source hold, by the keys of `input_files`."""
    sources = {"catalog.files": config.catalog, "shapes.files": config.shapes}
    rows = {}
    for key, files in input_files(config).items():
        if source := sources[key]:
            jobs, _ = plan_jobs(source, files, BATCH_ROWS)
            rows[key] = sum(piece.expected_rows for job in jobs for _, piece in job.pieces)
    return rows


def _read(work: Path, job: Job) -> dict[str, Any]:
    tally, parts = Tally(), []
    for number, table in enumerate(job.batches(tally, work)):
        name, serials = f"rows-{job.number}-{number}.arrow", runs.column(table, "serial")
        runs.write(work / name, table)
        parts.append({"name": name, "serials": [int(serials[0]), int(serials[-1])]})
    return {"tally": vars(tally), "parts": parts}


def _without_duplicates(
    pool: Pool, work: Path, parts: Parts, catalog: Catalog, tally: Tally
) -> Parts:
    search = ids.DuplicateSearch(work, parts.paths, parts.id_type, catalog.duplicates)
    pool.map("hashing IDs", search.hash_part, range(len(parts)))
    found = pool.map("checking IDs", search.search_range, range(len(parts)))
    repeated = sum(result["rows"] for result in found)
    if repeated and not catalog.duplicates:
        examples = sorted(example for result in found for example in result["examples"])[:3]
        raise InputError(
            f"catalog.id: in the column {catalog.id!r}, {repeated:,} rows repeat the ID of "
            f"another, such as {', '.join(map(str, examples))}. Cut them with catalog.where, "
            "or say which to keep: catalog.duplicates: {keep: first}, "
            "or {keep: highest, by: COLUMN}."
        )
    tally.count(DROPPED + "repeated ID", repeated)
    return replace(parts, repeated=search.losers) if repeated else parts


def _geometry(config: Config, tally: Tally) -> dict[str, Any]:
    position = config.catalog.position
    space = Space(position.sky, position.periodic or 0.0)
    distances = None
    if space.sky:
        cosmology = config.cosmology
        distances = distance_table(cosmology if isinstance(cosmology, str) else cosmology.omega_m)
        corner, side, cells = np.full(3, -distances[-1]), 2 * distances[-1], Cells(sky=True)
    elif space.period:
        corner, side, cells = np.zeros(3), space.period, Cells(sky=False, side=space.period)
    else:
        corner, top = np.array([tally.ranges[f"coordinate {name}"] for name in position.columns]).T
        extent = np.maximum(top - corner, 1e-6)
        side = extent.max()
        cells = Cells(
            sky=False, x0=float(corner[0]), y0=float(corner[1]), side=float(extent[:2].max())
        )
    return {"space": space, "corner": corner, "side": side, "cells": cells, "distances": distances}


def ingest(
    config: Config,
    path: Path,
    pool: Pool,
    chunk_rows: int = CHUNK_ROWS,
    batch_rows: int = BATCH_ROWS,
) -> dict[str, Any]:
    """Write the store at `path`, and return the counts of what was read, dropped and kept."""
    catalog, shapes = config.catalog, config.shapes
    check_properties(config)
    inputs = input_files(config)
    files = inputs["catalog.files"]
    jobs, empty_files = plan_jobs(catalog, files, batch_rows)
    shape_files = inputs.get("shapes.files", [])
    shape_jobs = plan_jobs(shapes, shape_files, batch_rows)[0] if shapes else []
    work = path.with_name("work")
    work.mkdir(parents=True, exist_ok=True)
    pool = replace(pool, records=work)

    tally, found = Tally(), []
    for result in pool.map("reading files", partial(_read, work), jobs):
        tally.add(result["tally"])
        found += result["parts"]
    check_units(catalog, tally)
    if not found:
        raise InputError(
            f"No galaxy is left of the {tally.counts['read']:,} rows in {files[0]}"
            f"{' and the other files' * (len(files) > 1)}. "
            f"Dropped: {tally.under(DROPPED) or 'none'}. "
            "Check catalog.where and catalog.position."
        )
    parts = Parts(
        [work / part["name"] for part in found],
        [tuple(part["serials"]) for part in found],
        ids.common_type(tally.labels.get("id types", [])),
    )
    if catalog.id:
        parts = _without_duplicates(pool, work, parts, catalog, tally)
    rows = tally.counts["read"] - sum(tally.under(DROPPED).values())
    if rows > MAX_GALAXIES:
        raise InputError(f"The catalog has {rows:,} galaxies, and the limit is {MAX_GALAXIES:,}.")
    matched, match = cross_match(pool, work, parts, shapes, shape_jobs) if shapes else ([], None)

    piece_rows = [tally.counts[f"piece {number}"] for job in jobs for number, _ in job.pieces]
    sorter = Sorter(
        work,
        path,
        parts,
        rows,
        first_rows=np.cumsum([0, *piece_rows]),
        matched=matched,
        properties=config.properties,
        groups=tally.labels.get("groups", []),
        **_geometry(config, tally),
    )
    shape = config.shape
    convention = ShapeConvention(shape.frame, shape.kind, bool(shape.angle)) if shape else None
    summary = sorter.run(pool, chunk_rows, batch_rows, convention)
    if shape and not summary["with_shape"] and not config.predict.model:
        raise InputError(
            f"No galaxy has a usable shape in the columns {shape.columns}: "
            f"{tally.under(NO_SHAPE) or 'all matched shapes are missing or have no weight'}."
        )
    # Moved away first: half of it must never be taken for finished tasks.
    shutil.rmtree(work.with_name("spent"), ignore_errors=True)
    shutil.rmtree(work.rename(work.with_name("spent")))
    return summary | {
        "files": len(files),
        "empty_files": empty_files,
        "shape_files": len(shape_files),
        "read": tally.counts["read"],
        "galaxies": rows,
        "dropped": tally.under(DROPPED),
        "no_shape": tally.under(NO_SHAPE),
        "match": match,
    }
