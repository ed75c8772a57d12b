"""The two stores of randoms: an out-of-core sort of every catalog's points."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from delta_hpc.cluster.tasks import Pool
from delta_hpc.data import store
from delta_hpc.data.columns import bounding_box
from delta_hpc.data.schema import RANDOMS, SPARE_RANDOMS, Attributes, Column, Index
from delta_hpc.ingest import runs
from delta_hpc.ingest.galaxies import CATALOG, Galaxies
from delta_hpc.ingest.placing import Placing
from delta_hpc.ingest.sort import ChunkTask, chunk_tasks
from delta_hpc.ingest.tracer_weights import steady

STORES = RANDOMS, SPARE_RANDOMS
_AXES = "x", "y", "z"
ROW_TYPES = {
    Column.POSITION: store.RowType((3,), np.float64),
    Column.TRACER_WEIGHT: store.RowType((), np.float32),
    Column.STAND_IN: store.RowType((), bool),
}


class Points(NamedTuple):
    position: np.ndarray  # [n, 3] in Mpc/h
    weight: np.ndarray  # [n] in any unit that all the points of a catalog share


@dataclass(frozen=True)
class RunWriter:
    """Writes one catalog's points as sorted runs."""

    work: Path
    placing: Placing
    catalog: int

    def write(self, task: int, points: Iterable[Points]) -> list[dict[str, Any]]:
        """A run for each of `STORES`. Returns what `write_stores` must know of them."""
        written = []
        for name, (position, weight) in zip(STORES, points):
            if not len(weight):
                continue
            catalog = np.full(len(weight), self.catalog, np.int8)
            table = pa.table(dict(zip(_AXES, position.T)) | {"weight": weight, CATALOG: catalog})
            file = f"{Path(name).stem}-{self.catalog}-{task}.arrow"
            runs.write_sorted(self.work / file, table, self.placing.keys(position))
            sums = {"rows": len(weight), "weight": float(weight.sum())}
            written.append({"store": name, "catalog": self.catalog, "file": file, **sums})
        return written


@dataclass(frozen=True)
class _StoreWriter:
    path: Path
    run_files: list[Path]
    weight_scale: np.ndarray  # by catalog
    is_stand_in: np.ndarray  # by catalog

    def write_chunks(self, task: ChunkTask) -> list[Any]:
        """Returns the bounds of each chunk."""
        randoms = store.Store(self.path)
        table = runs.copy_range(self.run_files, task.keys)
        order = runs.order(runs.column(table, "key"), table, [*_AXES, CATALOG, "weight"])
        order = order[task.skip : task.skip + task.rows]
        bounds = []
        for chunk, start in enumerate(range(0, task.rows, randoms.chunk_rows), task.first_chunk):
            rows = table.take(order[start : start + randoms.chunk_rows])
            position, catalog = runs.matrix(rows, *_AXES), runs.column(rows, CATALOG)
            weight = runs.column(rows, "weight") * self.weight_scale[catalog]
            randoms.write_chunk(Column.POSITION, chunk, position)
            randoms.write_chunk(Column.TRACER_WEIGHT, chunk, weight)
            randoms.write_chunk(Column.STAND_IN, chunk, self.is_stand_in[catalog])
            bounds.append(bounding_box(position).tolist())
        return bounds


def write_stores(
    pool: Pool,
    work: Path,
    catalog_path: Path,
    catalogs: list[Galaxies],
    written: list[dict[str, Any]],
    placing: Placing,
    chunk_rows: int,
    task_rows: int,
) -> None:
    """From the runs that were `written`. A catalog's share of the weight is its galaxies'."""
    is_stand_in = np.array([each.source.randoms is None for each in catalogs])
    for name in STORES:
        own = [run for run in written if run["store"] == name]
        held = np.zeros(len(catalogs))
        for run in own:
            held[run["catalog"]] += run["weight"]
        wanted = np.where(held > 0, [each.weight for each in catalogs], 0)
        if not wanted.any():
            continue
        rows = sum(run["rows"] for run in own)
        scale = rows * wanted / wanted.sum() / np.where(held > 0, held, 1)
        share = float(np.where(is_stand_in, wanted, 0).sum() / wanted.sum())
        path, files = catalog_path.with_name(name), [work / run["file"] for run in own]
        attributes = Attributes(rows, chunk_rows, placing.space, stand_in_share=share)
        store.create(path, attributes, ROW_TYPES)
        writer = _StoreWriter(path, files, np.array(list(map(steady, scale))), is_stand_in)
        tasks = chunk_tasks(files, rows, chunk_rows, task_rows)
        bounds = pool.map(f"writing {path.stem.replace('_', ' ')}", writer.write_chunks, tasks)
        store.write_index(path, Index.BOUNDS, np.concatenate(bounds))
