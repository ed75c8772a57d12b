"""Count the work of a full-batch step on 4 to 512 GPU ranks, from a run's real partition.

bench_ranks.py OUTPUT      after `delta-hpc graph`
"""

import sys
from pathlib import Path

import numpy as np
from harness import heading, row

from delta_hpc.data.folds import FoldMap
from delta_hpc.data.store import Store
from delta_hpc.data.subsets import Subset, split_rows
from delta_hpc.graph.margins import find_margin
from delta_hpc.graph.scene import Scene
from delta_hpc.training.budget import GPU_TILE_ROWS
from delta_hpc.training.shares import WORK, balanced_cuts, work


def rank_work(scene, rows):
    sizes, chunks = np.zeros(3), set()
    for targets in split_rows(rows, GPU_TILE_ROWS):
        margin = find_margin(scene, targets)
        sizes += margin.sizes[:3]
        reached = np.concatenate([targets, margin.rows])
        chunks |= set(np.unique(reached // scene.tracers.graph.chunk_rows).tolist())
    return sizes @ WORK, sizes.sum(), len(chunks)


if __name__ == "__main__":
    catalog, graph = (
        Store(Path(sys.argv[1]) / name / "store.zarr") for name in ("catalog", "graph")
    )
    scene = Scene.of(catalog, graph)
    training = Subset(catalog, FoldMap.of(catalog, 2).split(0).training, with_shapes=True)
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
    one = rank_work(scene, rows)
    for size in 4, 32, 128, 512:
        cuts = balanced_cuts(
            len(rows), size, lambda e: np.array([work(scene, s) for s in np.split(rows, e[1:-1])])
        )
        works, edges, chunks = np.array([rank_work(scene, s) for s in np.split(rows, cuts[1:-1])]).T
        ratios = works.max() / works.mean(), works.sum() / one[0], edges.sum() / one[1]
        row(
            size,
            *(f"{r:.2f}x" for r in ratios),
            f"{chunks.max() / catalog.chunks:.0%}",
            f"{one[0] / works.max():.0f}x",
        )
