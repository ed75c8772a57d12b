"""Tiles: any set of owned rows, with the halo that the network's layers reach."""

import numpy as np
import torch
from torch_geometric.data import Data

from delta_hpc.catalog.columns import Columns
from delta_hpc.geometry.space import NO_SHEAR, Shear
from delta_hpc.graph.halos import edge_geometry, halo


def cut_tile(catalog: Columns, graph: Columns, owned: np.ndarray, shear: Shear = NO_SHEAR) -> Data:
    """Everything that a model may see of the distinct rows `owned`. It holds no shapes.

    `sizes[h]` rows lie within h hops. `neighbours` and `squares` cover all but the last hop,
    `properties` all rows, and `spin2` and `wide` the owned rows.
    """
    rows, sizes, table = halo(graph, owned)
    position, space = catalog.take("position", rows), catalog.space
    axes = space.axes(position[: len(table)], shear)
    squares, spin2 = edge_geometry(position, table, axes, float(space.period), len(owned))
    arrays = {"rows": rows, "neighbours": table, "squares": squares, "spin2": spin2}
    if "properties" in catalog:
        arrays["properties"] = catalog.take("properties", rows)
    if "wide" in graph:
        arrays["wide"] = graph.take("wide", owned)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Data(num_nodes=len(rows), sizes=sizes, **tensors)
