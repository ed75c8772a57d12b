"""The network of the DELTA paper's Appendix A, as its authors ran it. Its head is not equivariant."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torch_geometric.data import Data

from delta_hpc.graph.halos import HOPS
from delta_hpc.model.egnn import Layer, Network, linear, mix, pass_messages
from delta_hpc.ops.interface import Ops

HEAD_WIDTH = 32
LOG_KAPPA_RANGE = -10.0, 3.0


def _mlp(*widths: int) -> nn.ParameterList:
    return nn.ParameterList(linear(a, b) for a, b in zip(widths, widths[1:]))


class PaperNetwork(Network):
    def __init__(
        self, ops: Ops, width: int, mean: Sequence[float], spread: Sequence[float]
    ) -> None:
        super().__init__(ops, width, mean, spread)
        self.f_e = _mlp(2 * width + 1, width, width)
        self.f_h = _mlp(2 * width, width, width)
        self.f_w = _mlp(width, width, width)
        self.f_mu = _mlp(width, HEAD_WIDTH, HEAD_WIDTH, 1)
        self.f_kappa = _mlp(width, HEAD_WIDTH, HEAD_WIDTH, 1)

    def inputs(self, tile: Data) -> tuple[Tensor, dict[str, Any]]:
        distance, rows, k = tile.squares[:, :, :1].sqrt(), tile.sizes[0], tile.neighbours.shape[1]
        spin2 = tile.spin2 * distance[:rows] / k  # Eq. 28, and the mean in Eq. 25
        return distance, {
            "spin2": spin2,
            "spin2_total": spin2.sum(dim=1).T[:, :, None].contiguous(),
            "degree": (tile.neighbours >= 0).sum(dim=1, keepdim=True).to(distance.dtype),
        }

    def latent(self, tile: Data) -> tuple[Tensor, Tensor]:
        """Eqs. 18 to 25, with each linear layer that follows an edge's ReLU moved past the sum.

        Its bias then meets the number of neighbours, or the sum of their directions.
        """
        (edge, edge_out), (hidden, update), (strength, strength_out) = self.f_e, self.f_h, self.f_w
        own, message, bias = hidden.split([len(update) - 1, len(update) - 1, 1])
        layer = Layer(edge, torch.cat([own, edge_out @ message, bias]), update)
        readout = edge, edge_out @ strength[:-1] + pad(strength[-1:], (0, 0, len(strength) - 1, 0))
        h, sums = pass_messages(
            self.ops, tile, self.embedding, [layer] * (HOPS - 1), readout, [tile.degree]
        )
        return h, mix(self.ops, [sums, tile.spin2_total], strength_out)

    def first_direction(self, tile: Data) -> Tensor:
        """[2, n]: the unit first latent vector, which pre-training fits."""
        return normalize(self.latent(tile)[1][:, :, 0], dim=0)

    def _head(self, mlp: nn.ParameterList, x: Tensor) -> Tensor:
        *hidden, last = mlp
        for weight in hidden:
            x = self.ops.dense([x], weight, len(x), relu=True)
        return x @ last[:-1, 0] + last[-1]

    def forward(self, tile: Data) -> Tensor:
        z1, z2 = self.latent(tile)[1].unbind()
        # Eq. 10. The shift keeps the gradient finite for a galaxy whose neighbours give no direction.
        angles = torch.atan2(z2, z1 + 1e-15)
        mu = self._head(self.f_mu, angles)
        kappa = self._head(self.f_kappa, angles).clamp(*LOG_KAPPA_RANGE).exp()
        return torch.stack([mu.cos(), mu.sin()]) * (kappa * (tile.degree[: len(mu), 0] > 0))
