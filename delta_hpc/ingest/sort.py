"""From cleaned parts to the store: an out-of-core sort along the Hilbert curve."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.cluster.tasks import Pool
from delta_hpc.constants import scientific
from delta_hpc.data import store
from delta_hpc.data.columns import bounding_box
from delta_hpc.data.schema import Attributes, Census, Column, Index, ShapeConvention
from delta_hpc.errors import InputError
from delta_hpc.geometry.cells import Cells
from delta_hpc.geometry.curve import hilbert_keys
from delta_hpc.geometry.distances import comoving_distance
from delta_hpc.geometry.space import Space, unit_vectors
from delta_hpc.ingest import ids, match, runs
from delta_hpc.ingest.parts import Parts
from delta_hpc.ingest.scan import PIECE_SHIFT

MAX_PILE = 1_000_000
CELL_SAMPLE = scientific(65_536)
MOST_CELLS = scientific(16_384)
_BUCKETS_PER_TASK = 16


@dataclass(frozen=True)
class Sorter:
    work: Path
    path: Path
    parts: Parts
    rows: int
    space: Space
    corner: np.ndarray  # of a cube around all galaxies
    side: float
    cells: Cells
    distances: np.ndarray | None
    first_rows: np.ndarray  # of each piece, over all files
    matched: list[Path]
    properties: list[str]
    groups: list[str]

    @property
    def _runs(self) -> list[Path]:
        return [self.work / f"sorted-{i}.arrow" for i in range(len(self.parts))]

    def _position(self, coordinates: np.ndarray) -> np.ndarray:
        if self.distances is None:
            return coordinates
        ra, dec, redshift = coordinates.T
        return unit_vectors(ra, dec) * comoving_distance(redshift, self.distances)[:, None]

    def sort_part(self, part: int) -> dict[str, Any]:
        table = self.parts.load(part)
        if self.matched:
            table = match.attach(table, runs.read_range(self.matched, self.parts.serials[part]))
        if "id" in table.column_names:
            identifiers = ids.cast(table["id"], self.parts.id_type)
        else:
            piece, row = np.divmod(runs.column(table, "serial"), 1 << PIECE_SHIFT)
            identifiers = pa.array(self.first_rows[piece] + row)
        table = runs.with_column(table, "id", identifiers)
        if self.groups:
            codes = pc.index_in(table["group"], pa.array(self.groups)).cast(pa.int8())
            table = runs.with_column(table, "group", codes.combine_chunks())
        coordinates = runs.matrix(table, "c0", "c1", "c2")
        keys = hilbert_keys(self._position(coordinates), self.corner, self.side)
        runs.write_sorted(self._runs[part], table.drop_columns("serial"), keys)
        # Sampled by position, so that the order of the input cannot change the cells.
        sample = runs.hashed(keys) <= runs.MAX_KEY * min(1, CELL_SAMPLE / self.rows)
        return {
            "cells": np.unique(self.cells.of(coordinates[sample])).tolist(),
            "missing_ids": identifiers.null_count,
        }

    def _arrays(self, table: pa.Table, cells: Cells, missing_ids: bool) -> dict[Column, np.ndarray]:
        """The store's columns, from sorted rows of the work folder."""
        coordinates = runs.matrix(table, "c0", "c1", "c2")
        arrays = {Column.POSITION: self._position(coordinates), Column.CELL: cells.of(coordinates)}
        if self.space.sky:
            arrays[Column.COORDINATES] = coordinates
        if self.parts.id_type == "string":
            arrays[Column.ID] = table["id"].fill_null("").to_numpy().astype(np.dtypes.StringDType())
        else:
            arrays[Column.ID] = table["id"].fill_null(0).to_numpy()
        if missing_ids:
            arrays[Column.ID_MISSING] = table["id"].is_null().to_numpy()
        if self.properties:
            names = (f"property {name}" for name in self.properties)
            arrays[Column.PROPERTIES] = runs.matrix(table, *names)
        if "weight" in table.column_names:
            arrays[Column.E] = runs.matrix(table, "e1", "e2")
            arrays[Column.WEIGHT] = runs.column(table, "weight")
        if "truth1" in table.column_names:
            arrays[Column.TRUTH] = runs.matrix(table, "truth1", "truth2")
        if "group" in table.column_names:
            arrays[Column.GROUP] = runs.column(table, "group")
        return arrays

    def write_chunks(self, task: tuple[int, int, int, runs.KeyRange]) -> list[dict[str, Any]]:
        first_chunk, skip, count, keys = task
        catalog = store.Store(self.path)
        table = runs.read_range(self._runs, keys)
        tie_breaks = ["c0", "c1", "c2", *(f"property {p}" for p in self.properties), "id"]
        order = runs.order(runs.column(table, "key"), table, tie_breaks)[skip : skip + count]
        described = []
        for chunk, start in enumerate(range(0, count, catalog.chunk_rows), first_chunk):
            rows = table.take(order[start : start + catalog.chunk_rows])
            arrays = self._arrays(rows, catalog.attributes.cells, Column.ID_MISSING in catalog)
            for column, values in arrays.items():
                catalog.write_chunk(column, chunk, values)
            described.append(_describe(chunk, arrays))
        return described

    def _tasks(self, chunk_rows: int, task_rows: int) -> list[tuple[int, int, int, runs.KeyRange]]:
        """Whole chunks for each task, with the narrowest range of keys that holds them."""
        starts = runs.splitters(self._runs, _BUCKETS_PER_TASK * -(-self.rows // task_rows))
        before = np.zeros((2, len(starts)), np.int64)
        for path in self._runs:
            keys = runs.column(runs.read(path), "key")
            before += [keys.searchsorted(starts), keys.searchsorted(starts, "right")]
        if (before[1] - before[0]).max() > MAX_PILE:
            raise InputError(
                f"Over {MAX_PILE:,} galaxies, which is the limit, lie at one position. "
                "It is likely a placeholder: cut it with catalog.where."
            )
        ends, tasks = [*(start - 1 for start in starts[1:]), runs.MAX_KEY], []
        for row in range(0, self.rows, task_rows):
            count = min(task_rows, self.rows - row)
            first, last = before[0].searchsorted([row, row + count - 1], "right") - 1
            tasks.append(
                (row // chunk_rows, row - before[0, first], count, (starts[first], ends[last]))
            )
        return tasks

    def run(
        self, pool: Pool, chunk_rows: int, batch_rows: int, shape: ShapeConvention | None
    ) -> dict[str, Any]:
        """Write the store. Returns what only the sorted rows can tell."""
        found = pool.map("ordering rows", self.sort_part, range(len(self.parts)))
        sample = np.array([cell for part in found for cell in part["cells"]], np.int64)
        most_cells = min(max(self.rows // 8, 64), MOST_CELLS)
        cells = self.cells.at(self.cells.finest_level(sample, most_cells))
        missing_ids = sum(part["missing_ids"] for part in found)
        attributes = Attributes(
            self.rows, chunk_rows, self.space, cells, shape, self.properties, groups=self.groups
        )
        no_rows = self._arrays(runs.read(self._runs[0])[:0], cells, missing_ids > 0)
        row_types = {
            column: store.RowType(values.shape[1:], values.dtype)
            for column, values in no_rows.items()
        }
        store.create(self.path, attributes, row_types)

        tasks = self._tasks(chunk_rows, max(1, batch_rows // chunk_rows) * chunk_rows)
        written = pool.map("writing the store", self.write_chunks, tasks)
        chunks = [chunk for task in written for chunk in task]
        census = np.concatenate([chunk["census"] for chunk in chunks])
        known, mean, spread = _combine(np.array([chunk["moments"] for chunk in chunks]))
        store.write_index(self.path, Index.BOUNDS, np.array([chunk["bounds"] for chunk in chunks]))
        store.write_index(self.path, Index.CENSUS, census)
        store.write_attributes(
            self.path,
            replace(attributes, property_mean=mean.tolist(), property_spread=spread.tolist()),
        )
        missing = (self.rows - known).astype(int).tolist()
        return {
            "with_shape": int(Census.from_array(census).shapes.sum()),
            "missing_ids": missing_ids,
            "missing_properties": dict(zip(self.properties, missing)),
        }


def _describe(chunk: int, arrays: dict[Column, np.ndarray]) -> dict[str, Any]:
    """A chunk's bounding box and census, and each property's count, mean and variance."""
    cell = arrays[Column.CELL]
    census = Census.of_chunk(chunk, cell, arrays.get(Column.WEIGHT, np.zeros(len(cell))))
    moments = []
    for values in arrays.get(Column.PROPERTIES, np.empty((0, 0))).T:
        known = values[np.isfinite(values)].astype(np.float64)
        moments.append([len(known), known.mean(), known.var()] if len(known) else [0, 0, 0])
    return {
        "bounds": bounding_box(arrays[Column.POSITION]).tolist(),
        "census": census.to_array().tolist(),
        "moments": moments,
    }


def _combine(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each property's count, mean and spread from each chunk's count, mean and variance."""
    counts, means, variances = moments.reshape(len(moments), -1, 3).transpose(2, 0, 1)
    shares = counts / np.maximum(counts.sum(0), 1)
    mean = (shares * means).sum(0)
    spread = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(0))
    return counts.sum(0), mean, np.where(spread > 1e-7 * np.abs(mean), spread, 1.0)
