"""The operations as their equations read. The kernels are checked against these."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from delta_hpc.ops.interface import Edges


def _messages(ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    a, b = ab.chunk(2, dim=1)
    i, slot = torch.nonzero(edges.table[:rows] >= 0, as_tuple=True)
    j = edges.table[i, slot].long()
    nodes = a + b if len(ab) == 1 else a[i] + b[j]
    return i, slot, torch.relu(nodes + edges.inputs[i, slot] @ weight)


class PlainOps:
    name = "plain PyG operations"

    def edges(self, table: Tensor, inputs: Tensor, senders: int) -> Edges:
        return Edges(table, inputs)

    def dense(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        rows: int,
        *,
        relu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = torch.cat([x[:rows] for x in inputs], dim=1)
        y = x @ weight[: x.shape[1]] + weight[x.shape[1] :].sum(0)
        y = torch.relu(y) if relu else y
        return y if residual is None else y + residual[:rows]

    def neighbour_sum(self, ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> Tensor:
        i, _, messages = _messages(ab, edges, weight, rows)
        return scatter(messages, i, dim_size=rows)

    def spin2_sum(
        self, ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor
    ) -> Tensor:
        i, slot, messages = _messages(ab, edges, weight, len(spin2))
        strength = torch.relu(messages @ v[:-1] + v[-1])
        terms = spin2[i, slot].T[:, :, None] * strength
        return scatter(terms, i, dim=1, dim_size=len(spin2))
