"""From cleaned batches to the store: an out-of-core sort along the Hilbert curve."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from delta_hpc.ingest import ids, match, repeats, runs
from delta_hpc.ingest.batches import COORDINATES, PROPERTY, Batches
from delta_hpc.ingest.properties import Input
from delta_hpc.ingest.scan import PIECE_SHIFT

MAX_PILE = 1_000_000
CELL_SAMPLE = scientific(65_536)
MOST_CELLS = scientific(16_384)
_BUCKETS_PER_TASK = 16


class _Task(NamedTuple):
    """Whole chunks to write: `rows` rows, after the first `skip` in a range of keys."""

    first_chunk: int
    skip: int
    rows: int
    keys: runs.KeyRange


class Sorted(NamedTuple):
    """What only the sorted rows can tell."""

    with_shape: int
    effective_shapes: float  # (sum of weights)² / sum of squared weights
    largest_weight: float
    missing_ids: int
    missing_properties: dict[str, int]
    repeated_positions: int
    repeated_examples: list[list[float]]


@dataclass(frozen=True)
class Sorter:
    work: Path
    path: Path
    batches: Batches
    rows: int
    space: Space
    corner: np.ndarray  # of a cube around all galaxies
    side: float
    cells: Cells
    distances: np.ndarray | None
    first_rows: np.ndarray  # of each piece, over all files
    matched: list[Path]
    inputs: list[Input]
    group_names: dict[str, str]  # by the label in the files

    @property
    def _groups(self) -> list[str]:
        return sorted(set(self.group_names.values()))

    @property
    def _runs(self) -> list[Path]:
        return [self.work / f"sorted-{i}.arrow" for i in range(len(self.batches))]

    def _position(self, coordinates: np.ndarray) -> np.ndarray:
        if self.distances is None:
            return coordinates
        ra, dec, redshift = coordinates.T
        return unit_vectors(ra, dec) * comoving_distance(redshift, self.distances)[:, None]

    def sort_batch(self, batch: int) -> dict[str, Any]:
        table = self.batches.load(batch)
        if self.matched:
            table = match.attach(table, runs.read_range(self.matched, self.batches.serials[batch]))
        if "id" in table.column_names:
            identifiers = ids.cast(table["id"], self.batches.id_type)
        else:
            piece, row = np.divmod(runs.column(table, "serial"), 1 << PIECE_SHIFT)
            identifiers = pa.array(self.first_rows[piece] + row)
        table = runs.with_column(table, "id", identifiers)
        if self.group_names:
            numbers = [self._groups.index(name) for name in self.group_names.values()]
            labels = pc.index_in(table["group"], pa.array(list(self.group_names)))
            codes = pc.take(pa.array(numbers, pa.int8()), labels)
            table = runs.with_column(table, "group", codes.combine_chunks())
        coordinates = runs.matrix(table, *COORDINATES)
        keys = hilbert_keys(self._position(coordinates), self.corner, self.side)
        runs.write_sorted(self._runs[batch], table.drop_columns("serial"), keys)
        # Sampled by position, so that the order of the input cannot change the cells.
        sample = runs.hashed(keys) <= runs.MAX_KEY * min(1, CELL_SAMPLE / self.rows)
        return {
            "cells": np.unique(self.cells.of(coordinates[sample])).tolist(),
            "missing_ids": identifiers.null_count,
        }

    def _arrays(self, table: pa.Table, cells: Cells, missing_ids: bool) -> dict[Column, np.ndarray]:
        """The store's columns, from sorted rows of the work folder."""
        coordinates = runs.matrix(table, *COORDINATES)
        arrays = {Column.POSITION: self._position(coordinates), Column.CELL: cells.of(coordinates)}
        if self.space.sky:
            arrays[Column.COORDINATES] = coordinates
        if self.batches.id_type == "string":
            arrays[Column.ID] = table["id"].fill_null("").to_numpy().astype(np.dtypes.StringDType())
        else:
            arrays[Column.ID] = table["id"].fill_null(0).to_numpy()
        if missing_ids:
            arrays[Column.ID_MISSING] = table["id"].is_null().to_numpy()
        if self.inputs:
            arrays[Column.PROPERTIES] = np.stack([each.of(table) for each in self.inputs], axis=1)
        if "weight" in table.column_names:
            arrays[Column.E] = runs.matrix(table, "e1", "e2")
            arrays[Column.WEIGHT] = runs.column(table, "weight")
        if "truth1" in table.column_names:
            arrays[Column.TRUTH] = runs.matrix(table, "truth1", "truth2")
        if "group" in table.column_names:
            arrays[Column.GROUP] = runs.column(table, "group")
        return arrays

    def write_chunks(self, task: _Task) -> dict[str, Any]:
        catalog = store.Store(self.path)
        table = runs.read_range(self._runs, task.keys)
        properties = dict.fromkeys(PROPERTY + each.property_name for each in self.inputs)
        order = runs.order(runs.column(table, "key"), table, [*COORDINATES, *properties, "id"])
        described = []
        stop = task.skip + task.rows
        for chunk, start in enumerate(range(task.skip, stop, catalog.chunk_rows), task.first_chunk):
            rows = table.take(order[start : min(start + catalog.chunk_rows, stop)])
            arrays = self._arrays(rows, catalog.attributes.cells, Column.ID_MISSING in catalog)
            for column, values in arrays.items():
                catalog.write_chunk(column, chunk, values)
            described.append(_describe(chunk, arrays))
        # The row before the task's first may be at the same position.
        repeated = _repeated_positions(table, order[max(task.skip - 1, 0) : stop])
        examples = np.unique(repeated, axis=0)[: repeats.EXAMPLES].tolist()
        return {"chunks": described, "repeated": len(repeated), "examples": examples}

    def _tasks(self, chunk_rows: int, task_rows: int) -> list[_Task]:
        """Whole chunks for each task, with the narrowest range of keys that holds them."""
        starts = runs.splitters(self._runs, _BUCKETS_PER_TASK * -(-self.rows // task_rows))
        below = np.zeros(len(starts), np.int64)  # rows with a key below each start
        up_to = np.zeros(len(starts), np.int64)
        for path in self._runs:
            keys = runs.column(runs.read(path), "key")
            below += keys.searchsorted(starts)
            up_to += keys.searchsorted(starts, "right")
        if (up_to - below).max() > MAX_PILE:
            raise InputError(
                f"Over {MAX_PILE:,} galaxies, which is the limit, lie at one position. "
                "It is likely a placeholder: cut it with catalog.where."
            )
        ends = [*(start - 1 for start in starts[1:]), runs.MAX_KEY]
        tasks = []
        for row in range(0, self.rows, task_rows):
            count = min(task_rows, self.rows - row)
            first, last = below.searchsorted([row, row + count - 1], "right") - 1
            skip = row - below[first]
            tasks.append(_Task(row // chunk_rows, skip, count, (starts[first], ends[last])))
        return tasks

    def run(
        self, pool: Pool, chunk_rows: int, batch_rows: int, shape: ShapeConvention | None
    ) -> Sorted:
        """Write the store."""
        found = pool.map("ordering rows", self.sort_batch, range(len(self.batches)))
        sample = np.array([cell for batch in found for cell in batch["cells"]], np.int64)
        most_cells = min(max(self.rows // 8, 64), MOST_CELLS)
        cells = self.cells.at(self.cells.finest_level(sample, most_cells))
        missing_ids = sum(batch["missing_ids"] for batch in found)
        names = [each.name for each in self.inputs]
        attributes = Attributes(
            self.rows, chunk_rows, self.space, cells, shape, names, groups=self._groups
        )
        no_rows = self._arrays(runs.read(self._runs[0])[:0], cells, missing_ids > 0)
        row_types = {
            column: store.RowType(values.shape[1:], values.dtype)
            for column, values in no_rows.items()
        }
        store.create(self.path, attributes, row_types)

        tasks = self._tasks(chunk_rows, max(1, batch_rows // chunk_rows) * chunk_rows)
        written = pool.map("writing the store", self.write_chunks, tasks)
        chunks = [chunk for task in written for chunk in task["chunks"]]
        census = np.concatenate([chunk["census"] for chunk in chunks])
        known, mean, spread = _combine(np.array([chunk["moments"] for chunk in chunks]))
        store.write_index(self.path, Index.BOUNDS, np.array([chunk["bounds"] for chunk in chunks]))
        store.write_index(self.path, Index.CENSUS, census)
        store.write_attributes(
            self.path,
            replace(attributes, property_mean=mean.tolist(), property_spread=spread.tolist()),
        )
        missing = (self.rows - known).astype(int).tolist()
        totals = Census.from_array(census)
        squared_weight = sum(chunk["squared_weight"] for chunk in chunks)
        return Sorted(
            with_shape=int(totals.shapes.sum()),
            effective_shapes=float(totals.weight.sum() ** 2 / (squared_weight or 1)),
            largest_weight=max(chunk["largest_weight"] for chunk in chunks),
            missing_ids=missing_ids,
            missing_properties={each.property_name: n for each, n in zip(self.inputs, missing)},
            repeated_positions=sum(task["repeated"] for task in written),
            repeated_examples=[example for task in written for example in task["examples"]],
        )


def _repeated_positions(table: pa.Table, order: np.ndarray) -> np.ndarray:
    """[n, 3]: the coordinates of the rows that have those of the row before them in `order`."""
    same_key = np.flatnonzero(np.diff(runs.column(table, "key")[order]) == 0)
    coordinates = table.select(COORDINATES)
    earlier = runs.matrix(coordinates.take(order[same_key]), *COORDINATES)
    later = runs.matrix(coordinates.take(order[same_key + 1]), *COORDINATES)
    return later[(earlier == later).all(axis=1)]


def _describe(chunk: int, arrays: dict[Column, np.ndarray]) -> dict[str, Any]:
    """A chunk's bounding box, census and weights, and each property's count, mean and variance."""
    cell = arrays[Column.CELL]
    weight = arrays.get(Column.WEIGHT, np.zeros(len(cell)))
    census = Census.of_chunk(chunk, cell, weight)
    moments = []
    for values in arrays.get(Column.PROPERTIES, np.empty((0, 0))).T:
        known = values[np.isfinite(values)].astype(np.float64)
        moments.append([len(known), known.mean(), known.var()] if len(known) else [0, 0, 0])
    return {
        "bounds": bounding_box(arrays[Column.POSITION]).tolist(),
        "census": census.to_array().tolist(),
        "moments": moments,
        "squared_weight": float(np.square(weight, dtype=np.float64).sum()),
        "largest_weight": float(weight.max()),
    }


def _combine(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each property's count, mean and spread from each chunk's count, mean and variance."""
    counts, means, variances = moments.reshape(len(moments), -1, 3).transpose(2, 0, 1)
    shares = counts / np.maximum(counts.sum(0), 1)
    mean = (shares * means).sum(0)
    spread = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(0))
    return counts.sum(0), mean, np.where(spread > 1e-7 * np.abs(mean), spread, 1.0)
