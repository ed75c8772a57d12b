"""The graph stage: the neighbour table and wide quadrupoles, chunk by chunk."""

from pathlib import Path

import numpy as np

from delta_hpc.cluster.ranks import World
from delta_hpc.cluster.tasks import Pool
from delta_hpc.data import store
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import WIDE_TERMS, Attributes, Column
from delta_hpc.graph.candidates import choose_finder
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.wide import SHELLS, shell_kernel, wide_quadrupoles

TASK_BYTES = 2 * 10**8


def row_types(neighbourhood: Neighbourhood) -> dict[Column, store.RowType]:
    """The columns of a graph store."""
    columns = {
        Column.NEIGHBOURS: store.RowType((neighbourhood.k,), np.int32),
        Column.DENSITY: store.RowType((), np.float32),
    }
    if neighbourhood.wide:
        columns[Column.WIDE] = store.RowType((WIDE_TERMS, SHELLS), np.float32)
    return columns


def build_graph(
    targets: Columns,
    path: Path,
    neighbourhood: Neighbourhood,
    world: World,
    threads: int,
    search: str,
    tracers: Columns | None = None,
) -> str:
    """Write the graph store of `targets` among `tracers`, or among themselves.

    Chunks that are already there, and whole, are kept. Returns the name of the search used.
    """
    attributes = Attributes(targets.rows, targets.chunk_rows)
    world.once(lambda: store.create(path, attributes, row_types(neighbourhood)))
    graph = store.Store(path)
    finder = choose_finder(search, world.gpu)
    kernel = shell_kernel(world.device if neighbourhood.wide else "cpu")
    k, max_distance = neighbourhood.k, neighbourhood.max_distance

    def build_chunk(chunk: int) -> None:
        rows = targets.rows_of_chunk(chunk)
        searched = (graph.has_chunk(name, chunk) for name in (Column.NEIGHBOURS, Column.DENSITY))
        if not all(searched):
            table, density = find_neighbours(targets, rows, k, max_distance, finder, tracers)
            graph.write_chunk(Column.DENSITY, chunk, density)
            graph.write_chunk(Column.NEIGHBOURS, chunk, table)
        if neighbourhood.wide and not graph.has_chunk(Column.WIDE, chunk):
            wide = wide_quadrupoles(targets, rows, max_distance, kernel=kernel, tracers=tracers)
            graph.write_chunk(Column.WIDE, chunk, wide)

    with world.together():
        Pool(threads).map("finding neighbours", build_chunk, world.share(targets.chunks))
    return finder.name
