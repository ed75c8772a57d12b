"""The ingest stage: survey files in, the sorted store out."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from delta_hpc.cluster.tasks import Pool
from delta_hpc.config import Config, Position
from delta_hpc.constants import scientific
from delta_hpc.data.schema import CHUNK_ROWS
from delta_hpc.data.store import Store
from delta_hpc.errors import InputError
from delta_hpc.geometry.cells import Cells
from delta_hpc.geometry.distances import distance_table
from delta_hpc.geometry.space import Space
from delta_hpc.ingest import close_pairs, extent, ids, positions, repeats, runs, units
from delta_hpc.ingest.batches import Batches
from delta_hpc.ingest.clean import group_names
from delta_hpc.ingest.kept import DROPPED
from delta_hpc.ingest.locate import find_inputs
from delta_hpc.ingest.match import cross_match
from delta_hpc.ingest.presets import check_properties
from delta_hpc.ingest.properties import inputs_of
from delta_hpc.ingest.scan import Job, Scan, plan_scan
from delta_hpc.ingest.shapes import NO_SHAPE, convention
from delta_hpc.ingest.sort import Sorted, Sorter
from delta_hpc.ingest.tally import Tally

INGEST_REVISION = scientific(2)
BATCH_ROWS = 2**19
MAX_GALAXIES = 2_000_000_000  # row numbers are 32-bit
MIN_EFFECTIVE_SHARE = 0.01
_ROW_BYTES, _PROPERTY_BYTES = 700, 40  # measured, while a row is read and cleaned


def task_bytes(config: Config) -> int:
    """What one task needs at the most."""
    return BATCH_ROWS * (_ROW_BYTES + _PROPERTY_BYTES * len(config.properties))


def _plan(config: Config, batch_rows: int) -> dict[str, Scan]:
    found = find_inputs(config)
    line_of_sight = config.catalog.position.line_of_sight
    return {
        key: plan_scan(source, found[key], batch_rows, line_of_sight)
        for key, source in (("catalog.files", config.catalog), ("shapes.files", config.shapes))
        if source
    }


def expected_rows(config: Config) -> dict[str, int]:
    """About how many rows the files of each source hold, by the keys of `input_files`."""
    return {key: scan.expected_rows for key, scan in _plan(config, BATCH_ROWS).items()}


def _write_batches(work: Path, job: Job) -> dict[str, Any]:
    tally = Tally()
    batches = []
    for number, table in enumerate(job.batches(tally, work)):
        name = f"rows-{job.number}-{number}.arrow"
        runs.write(work / name, table)
        serials = runs.column(table, "serial")
        batches.append({"name": name, "serials": [int(serials[0]), int(serials[-1])]})
    return {"tally": vars(tally), "batches": batches}


def _read_catalog(pool: Pool, work: Path, scan: Scan, position: Position) -> tuple[Batches, Tally]:
    results, tally = scan.run(pool, "reading files", partial(_write_batches, work))
    extent.check_units_are_stated_alike(position.columns, tally)
    if position.sky:
        extent.check_redshifts(position, tally)
    written = [batch for result in results for batch in result["batches"]]
    if not written:
        others = " and the other files" if len(scan.files) > 1 else ""
        raise InputError(
            f"No galaxy is left of the {tally.counts['read']:,} rows in {scan.files[0]}{others}. "
            f"Dropped: {tally.under(DROPPED) or 'none'}. Check catalog.where and catalog.position."
        )
    batches = Batches(
        [work / batch["name"] for batch in written],
        [tuple(batch["serials"]) for batch in written],
        ids.common_type(tally.labels.get("id types", [])),
    )
    return batches, tally


def _kept_rows(tally: Tally) -> int:
    return tally.counts["read"] - sum(tally.under(DROPPED).values())


def _geometry(config: Config, tally: Tally) -> dict[str, Any]:
    position = config.catalog.position
    space = Space(position.sky, positions.period(position))
    distances = None
    if space.sky:
        cosmology = config.cosmology
        distances = distance_table(cosmology if isinstance(cosmology, str) else cosmology.omega_m)
        corner = np.full(3, -distances[-1])
        side = 2 * distances[-1]
        cells = Cells(sky=True)
    elif space.period:
        corner = np.zeros(3)
        side = space.period
        cells = Cells(sky=False, side=space.period)
    else:
        columns = positions.viewed_columns(position)
        corner, top = np.array([tally.ranges[positions.RANGE + name] for name in columns]).T
        spans = np.maximum(top - corner, 1e-6)
        side = spans.max()
        cells = Cells(
            sky=False, x0=float(corner[0]), y0=float(corner[1]), side=float(spans[:2].max())
        )
    return {"space": space, "corner": corner, "side": side, "cells": cells, "distances": distances}


def _check_shapes(config: Config, found: Sorted, tally: Tally) -> None:
    shape = config.shape
    if shape is None:
        return
    if not found.with_shape and not config.predict.model:
        raise InputError(
            f"No galaxy has a usable shape in the columns {shape.columns}: "
            f"{tally.under(NO_SHAPE) or 'all matched shapes are missing or have no weight'}."
        )
    if found.effective_shapes < MIN_EFFECTIVE_SHARE * found.with_shape:
        raise InputError(
            f"A few rows swamp the weights in the column {shape.weight!r}, whose largest is "
            f"{found.largest_weight:g}. The effective number of shapes, (sum w)² / sum w², is "
            f"{found.effective_shapes:,.1f} of {found.with_shape:,}, and the limit is "
            f"{MIN_EFFECTIVE_SHARE:.0%}. Cut placeholders with `where`, add the shape noise to "
            "the variance behind the weights, or leave `weight` out."
        )


def _position_summary(position: Position, tally: Tally) -> dict[str, Any]:
    converted = {}
    for column in position.columns:
        stated = set(tally.labels.get(positions.UNITS + column, [])) - {positions.UNSTATED}
        others = [u for u in stated if units.parse(u) not in (units.DEGREE, units.MPC_OVER_H)]
        if others:
            converted[column] = " or ".join(sorted(others))
    turned = position.line_of_sight != "z"
    return {
        "converted_units": converted,
        "viewed_columns": positions.viewed_columns(position) if turned else None,
    }


def ingest(
    config: Config,
    path: Path,
    pool: Pool,
    chunk_rows: int = CHUNK_ROWS,
    batch_rows: int = BATCH_ROWS,
) -> dict[str, Any]:
    """Write the store at `path`, and return the counts of what was read, dropped and kept."""
    catalog, position = config.catalog, config.catalog.position
    check_properties(config)
    scans = _plan(config, batch_rows)
    scan, shape_scan = scans["catalog.files"], scans.get("shapes.files")
    work = path.with_name("work")
    work.mkdir(parents=True, exist_ok=True)
    pool = replace(pool, records=work)

    batches, tally = _read_catalog(pool, work, scan, position)
    inputs = inputs_of(catalog, tally)
    groups = group_names(catalog, tally)
    geometry = _geometry(config, tally)
    if position.sky:
        doubt = extent.check_sky(position, tally, batches, _kept_rows(tally), geometry["distances"])
    else:
        doubt = extent.check_box(position, tally, _kept_rows(tally))
    batches = repeats.drop_repeats(pool, work, batches, catalog, tally)
    rows = _kept_rows(tally)
    if rows > MAX_GALAXIES:
        raise InputError(f"The catalog has {rows:,} galaxies, and the limit is {MAX_GALAXIES:,}.")

    matched: list[Path] = []
    match = None
    if config.shapes and shape_scan:
        matched, match, shape_tally = cross_match(pool, work, batches, config.shapes, shape_scan)
        inputs += inputs_of(config.shapes, shape_tally)

    piece_rows = [tally.counts[f"piece {number}"] for job in scan.jobs for number, _ in job.pieces]
    sorter = Sorter(
        work,
        path,
        batches,
        rows,
        first_rows=np.cumsum([0, *piece_rows]),
        matched=matched,
        inputs=inputs,
        group_names=groups,
        **geometry,
    )
    shape = convention(config.shape) if config.shape else None
    found = sorter.run(pool, chunk_rows, batch_rows, shape)
    _check_shapes(config, found, tally)
    near_repeats, redshift_peak = close_pairs.inspect(Store(path))
    if not catalog.duplicates or catalog.duplicates.keep != "all":
        repeats.check_repeated_positions(rows, found.repeated_positions, found.repeated_examples)
        repeats.check_near_repeats(*near_repeats)

    # Moved away first: half of it must never be taken for finished tasks.
    shutil.rmtree(work.with_name("spent"), ignore_errors=True)
    shutil.rmtree(work.rename(work.with_name("spent")))
    return {
        "files": len(scan.files),
        "empty_files": scan.empty_files,
        "skipped_files": scan.skipped_summary(),
        "shape_files": len(shape_scan.files) if shape_scan else 0,
        "skipped_shape_files": shape_scan.skipped_summary() if shape_scan else {},
        "read": tally.counts["read"],
        "galaxies": rows,
        "dropped": tally.under(DROPPED),
        "with_shape": found.with_shape,
        "effective_shapes": round(found.effective_shapes, 1),
        "no_shape": tally.under(NO_SHAPE),
        "missing_ids": found.missing_ids,
        "missing_properties": found.missing_properties,
        "repeated_positions": found.repeated_positions,
        "redshift_peak": redshift_peak,
        "doubt_about_units": doubt,
        **_position_summary(position, tally),
        "match": match,
    }
