"""The graph stage: the neighbour table and wide quadrupoles, chunk by chunk."""

from pathlib import Path

import numpy as np

from delta_hpc.cluster.ranks import World
from delta_hpc.cluster.tasks import Pool
from delta_hpc.data import store
from delta_hpc.data.columns import Columns
from delta_hpc.data.schema import WIDE_TERMS, Attributes, Column
from delta_hpc.graph.candidates import choose_finder
from delta_hpc.graph.close_shells import shell_count
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.selection import selection_around, wide_quadrupoles
from delta_hpc.graph.shells import SHELLS
from delta_hpc.graph.wide import shell_kernel

TASK_BYTES = 2 * 10**8


def row_types(neighbourhood: Neighbourhood, with_randoms: bool) -> dict[Column, store.RowType]:
    """The columns of a graph store."""
    columns = {
        Column.NEIGHBOURS: store.RowType((neighbourhood.k,), np.int32),
        Column.DENSITY: store.RowType((), np.float32),
    }
    if neighbourhood.wide:
        shells = shell_count(neighbourhood.close)
        columns[Column.WIDE] = store.RowType((WIDE_TERMS, shells), np.float32)
    if with_randoms:
        columns[Column.SELECTION] = store.RowType((2, SHELLS), np.float32)
    return columns


def build_graph(
    targets: Columns,
    path: Path,
    neighbourhood: Neighbourhood,
    world: World,
    threads: int,
    search: str,
    tracers: Columns | None = None,
    randoms: Columns | None = None,
) -> str:
    """Write the graph store of `targets` among `tracers`, or among themselves.

    With `randoms`, the selection that they show is taken out.

    Chunks that are already there, and whole, are kept. Returns the name of the search used.
    """
    attributes = Attributes(targets.rows, targets.chunk_rows)
    columns = row_types(neighbourhood, with_randoms=randoms is not None)
    world.once(lambda: store.create(path, attributes, columns))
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
        shell_columns = set(columns) & {Column.WIDE, Column.SELECTION}
        if all(graph.has_chunk(name, chunk) for name in shell_columns):
            return
        position = targets.take(Column.POSITION, rows)
        selection = None
        if randoms:
            selection = selection_around(position, randoms, neighbourhood, kernel)
            graph.write_chunk(Column.SELECTION, chunk, selection)
        wide = wide_quadrupoles(position, tracers or targets, neighbourhood, selection, kernel)
        graph.write_chunk(Column.WIDE, chunk, wide)

    with world.together():
        Pool(threads).map("finding neighbours", build_chunk, world.share(targets.chunks))
    return finder.name
