"""The message passing that both models share, written once over the fused operations.

Dimensions: n targets, k neighbours, C channels, F edge inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from delta_hpc.ops.interface import Edges, Ops


@dataclass(frozen=True)
class Graph:
    """What message passing needs of a graph."""

    sizes: list[int]  # how many nodes lie within 0, 1, 2, ... hops
    nodes: Tensor  # [nodes, P] each node's inputs, or [1, 1] where all are alike
    edges: Edges
    spin2: Tensor  # [n, k, 2] the direction of each of the targets' edges, at any length

    @property
    def targets(self) -> int:
        return self.sizes[0]


class Layer(NamedTuple):
    edge: Tensor  # [2C + F + 1, C]: the edge MLP's first layer, on (h_i, h_j, E_ij)
    hidden: Tensor  # the node MLP's first layer, on h_i, s_i and any extra inputs
    update: Tensor  # [C + 1, C]: its second layer


def linear(inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = True) -> nn.Parameter:
    """[inputs + 1, outputs] with the bias last, drawn as `torch.nn.Linear` draws it."""
    bound = gain / inputs**0.5
    return nn.Parameter(torch.empty(inputs + bias, outputs).uniform_(-bound, bound))


def with_bias(weight: Tensor, bias: Tensor) -> Tensor:
    """`weight`, with `bias` [1, outputs] added to its own."""
    return weight + pad(bias, (0, 0, len(weight) - 1, 0))


def _project(ops: Ops, h: Tensor, edge: Tensor) -> tuple[Tensor, Tensor]:
    """Split the edge layer into per-node products a | b, and the edge inputs' weight W."""
    width = h.shape[1]
    own, other, per_edge, bias = edge.split([width, width, len(edge) - 2 * width - 1, 1])
    weight = torch.cat([torch.cat([own, bias]), pad(other, (0, 0, 0, 1))], dim=1)
    return ops.dense([h], weight, len(h)), per_edge


def pass_messages(
    ops: Ops,
    graph: Graph,
    embedding: Tensor,
    layers: Sequence[Layer],
    readout: tuple[Tensor, Tensor],
    extra: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Node states [>= n, C] and spin-2 sums [2, n, C]. A layer computes only what it must."""
    h = ops.dense([graph.nodes], embedding, len(graph.nodes))
    for layer, rows in zip(layers, graph.sizes[-2::-1]):
        ab, per_edge = _project(ops, h, layer.edge)
        sums = ops.neighbour_sum(ab, graph.edges, per_edge, rows)
        if len(h) != 1:
            hidden = ops.dense([h, sums, *extra], layer.hidden, rows, relu=True)
            h = ops.dense([hidden], layer.update, rows, residual=h)
        else:  # without properties all nodes start alike, and their one state joins the biases
            own, rest = layer.hidden.split([h.shape[1], len(layer.hidden) - h.shape[1]])
            hidden = ops.dense([sums, *extra], with_bias(rest, h @ own), rows, relu=True)
            h = ops.dense([hidden], with_bias(layer.update, h), rows)
    ab, per_edge = _project(ops, h, readout[0])
    return h, ops.spin2_sum(ab, graph.edges, per_edge, readout[1], graph.spin2)


def mix(ops: Ops, vectors: Sequence[Tensor], weight: Tensor) -> Tensor:
    """[2, n, C]: real combinations of spin-2 vectors. A bias would break the symmetry."""
    rows = vectors[0].shape[1]
    mixed = ops.dense([v.flatten(0, 1) for v in vectors], weight, 2 * rows)
    return mixed.view(2, rows, weight.shape[1])
