"""Cutting the training rows among ranks by work: small shares differ widely in their halos."""

from collections.abc import Callable

import numpy as np

from delta_hpc.catalog.columns import Columns
from delta_hpc.graph.halos import halo

# Multiply-adds, in vectors of 16, of the default model's forward pass on a row within 0, 1 and 2
# hops: the readout and head; the second layer and two projections; the first layer.
_EDGE, _LAYER = 5, 16
WORK = np.array(
    [16 * (_EDGE + _LAYER + 2) + 3 * _LAYER + 39, 16 * _EDGE + 5 * _LAYER, 16 * _EDGE + 4 * _LAYER]
)
ROUNDS = 2
EVEN_SHARE_ROWS = 2**18  # larger shares differ by a few percent without any help


def work(graph: Columns, rows: np.ndarray) -> int:
    return int(WORK @ halo(graph, rows)[1][:3]) if len(rows) else 0


def balanced_edges(count: int, ranks: int, works: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """[ranks + 1] edges of runs of `count` rows. `works` gives each run's work for some edges."""
    edges = np.arange(ranks + 1) * count // ranks
    if 1 < ranks <= count <= ranks * EVEN_SHARE_ROWS:
        for _ in range(ROUNDS):
            before = np.append(0, works(edges).cumsum())
            even = np.linspace(0, before[-1], ranks + 1)[1:-1]
            edges[1:-1] = np.interp(even, before, edges).round()
    return edges
