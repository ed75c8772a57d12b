"""The graph stage: the neighbour table and wide quadrupoles, chunk by chunk."""

from pathlib import Path

import numpy as np

from delta_hpc.catalog import store
from delta_hpc.catalog.columns import Columns
from delta_hpc.cluster.ranks import World
from delta_hpc.cluster.tasks import Pool
from delta_hpc.graph.candidates import choose_finder
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.search import find_neighbours
from delta_hpc.graph.wide import SHELLS, shell_kernel, wide_quadrupoles

TASK_BYTES = 2 * 10**8


def build_graph(
    catalog: Columns, path: Path, around: Neighbourhood, world: World, threads: int, search: str
) -> str:
    """Write the graph store, skipping chunks that exist. Returns the name of the search used."""
    arrays: dict[str, store.ArraySpec] = {
        "neighbours": ((around.k,), np.int32),
        "density": ((), np.float32),
    }
    if around.wide:
        arrays["wide"] = (3, SHELLS), np.float32
    if world.leads:
        store.create(path, {"rows": catalog.rows, "chunk_rows": catalog.chunk_rows}, arrays)
    world.barrier()
    graph, finder = store.Store(path, writable=True), choose_finder(search, world.gpu)
    kernel = shell_kernel(world.device if around.wide else "cpu")

    def build_chunk(chunk: int) -> None:
        rows = catalog.chunk_span(chunk)
        if not graph.has_chunk("neighbours", chunk):
            table, density = find_neighbours(catalog, rows, around.k, around.max_distance, finder)
            graph.write_chunk("density", chunk, density)
            graph.write_chunk("neighbours", chunk, table)
        if around.wide and not graph.has_chunk("wide", chunk):
            wide = wide_quadrupoles(catalog, rows, around.max_distance, kernel=kernel)
            graph.write_chunk("wide", chunk, wide)

    with world.together():
        Pool(threads).map("finding neighbours", build_chunk, world.share(catalog.chunks))
    return finder.name
