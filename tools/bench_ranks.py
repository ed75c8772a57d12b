"""Count the work of a full-batch step on 4 to 512 GPU ranks, from a run's real partition.

bench_ranks.py OUTPUT      after `delta-hpc graph`
"""

import sys
from pathlib import Path

import numpy as np
from harness import heading, row

from delta_hpc.catalog.store import Store
from delta_hpc.engine.budget import GPU_TILE_ROWS
from delta_hpc.engine.feed import split_rows
from delta_hpc.engine.shares import WORK, balanced_edges, work
from delta_hpc.graph.folds import FoldMap, Selection
from delta_hpc.graph.halos import halo


def rank_work(graph, rows):
    sizes, chunks = np.zeros(3), set()
    for owned in split_rows(rows, GPU_TILE_ROWS):
        reached, within, _ = halo(graph, owned)
        sizes += within[:3]
        chunks |= set(np.unique(reached // graph.chunk_rows).tolist())
    return sizes @ WORK, sizes.sum(), len(chunks)


if __name__ == "__main__":
    catalog, graph = (
        Store(Path(sys.argv[1]) / name / "store.zarr") for name in ("catalog", "graph")
    )
    training = Selection(catalog, FoldMap.of(catalog, 2).split(0)[0], with_shapes=True)
    rows = training.rows(0, len(training))
    print(f"{catalog.rows:,} galaxies in {catalog.chunks} chunks; {len(rows):,} train")
    heading(
        "Ranks",
        "Busiest over mean",
        "All ranks' arithmetic",
        "All ranks' edges",
        "Most chunks read",
        "Projected speed-up",
    )
    one = rank_work(graph, rows)
    for size in 4, 32, 128, 512:
        cuts = balanced_edges(
            len(rows), size, lambda e: np.array([work(graph, s) for s in np.split(rows, e[1:-1])])
        )
        works, edges, chunks = np.array([rank_work(graph, s) for s in np.split(rows, cuts[1:-1])]).T
        ratios = works.max() / works.mean(), works.sum() / one[0], edges.sum() / one[1]
        row(
            size,
            *(f"{r:.2f}x" for r in ratios),
            f"{chunks.max() / catalog.chunks:.0%}",
            f"{one[0] / works.max():.0f}x",
        )
