"""Tiles: any set of targets, with the margin of tracers that a model's layers reach."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from delta_hpc.data.schema import Column
from delta_hpc.graph.margins import edge_geometry, find_margin
from delta_hpc.graph.scene import Scene
from delta_hpc.graph.selection import subtract_from_edges


@dataclass(frozen=True)
class Tile:
    """Everything that a model may see of n targets. It holds no shapes.

    Its nodes are the targets, and then the tracers one hop away, two hops away, and so on. All but
    the last hop have edges: those are the first m nodes. Offsets are on the axes of the node that
    receives the edge. For a model that allows for the selection, `spin2` and `wide` have it taken
    out, and are weighted by the tracers' weights.
    """

    sizes: list[int]  # how many nodes lie within 0, 1, 2, ... hops: n first, and all last
    neighbours: Tensor  # [m, k] int32 nodes, nearest first; -1 where there is none
    squares: Tensor  # [m, k, 3] squared separations in (Mpc/h)²: 3D, across and along the sight
    spin2: Tensor  # [n, k, 2] cos and sin of twice the angle to each neighbour; 0 without one
    properties: Tensor | None  # [nodes, P] as stored: NaN where missing
    wide: Tensor | None  # [n, 3, shells] as `Column.WIDE`


def cut_tile(scene: Scene, rows: np.ndarray) -> Tile:
    """The tile of the targets `rows`."""
    targets, tracers = scene.targets, scene.tracers
    margin = find_margin(scene, rows)

    def of_nodes(column: Column) -> np.ndarray:
        own = targets.catalog.take(column, rows)
        return np.concatenate([own, tracers.catalog.take(column, margin.rows)])

    position, space = of_nodes(Column.POSITION), tracers.catalog.space
    axes = space.axes(position[: len(margin.neighbours)])
    squares, spin2 = edge_geometry(
        position, margin.neighbours, axes, float(space.period), len(rows)
    )
    if scene.neighbourhood and scene.neighbourhood.selection:
        if Column.SELECTION in targets.graph:
            selection = targets.graph.take(Column.SELECTION, rows)
            subtract_from_edges(spin2, squares, selection, scene.neighbourhood.rings)
        if Column.TRACER_WEIGHT in tracers.catalog:
            spin2 *= of_nodes(Column.TRACER_WEIGHT)[margin.neighbours[: len(rows)], None]
    properties = wide = None
    if Column.PROPERTIES in targets.catalog:
        properties = torch.from_numpy(of_nodes(Column.PROPERTIES))
    if Column.WIDE in targets.graph:
        wide = torch.from_numpy(targets.graph.take(Column.WIDE, rows))
    return Tile(
        sizes=margin.sizes,
        neighbours=torch.from_numpy(margin.neighbours),
        squares=torch.from_numpy(squares),
        spin2=torch.from_numpy(spin2),
        properties=properties,
        wide=wide,
    )
