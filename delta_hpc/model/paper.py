"""The DELTA paper's Appendix A, as its authors ran it. Its head is not equivariant."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch_geometric.data import Data

from delta_hpc.graph.halos import HOPS
from delta_hpc.model.egnn import Layer, Network, linear, mix, pass_messages, with_bias
from delta_hpc.ops.interface import Ops

HEAD_WIDTH = 32
LOG_KAPPA_RANGE = -10.0, 3.0


def _mlp(*widths: int) -> nn.ParameterList:
    return nn.ParameterList(linear(a, b) for a, b in pairwise(widths))


class _Angles(torch.autograd.Function):
    """Eq. 10 on [2, n, C], with a gradient in half the passes over memory of atan2's own."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return torch.atan2(z[1], z[0])

    @staticmethod
    def backward(ctx: Any, d_angles: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        d_z = torch.empty_like(z)
        # The floor keeps it finite for a galaxy whose neighbours give no direction.
        scale = torch.addcmul(z.new_full((), 1e-30), z[0], z[0], out=d_z[1]).addcmul_(z[1], z[1])
        torch.div(d_angles, scale, out=scale)
        torch.addcmul(z.new_zeros(()), scale, z[1], value=-1, out=d_z[0])
        scale.mul_(z[0])
        return d_z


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
        readout = edge, with_bias(edge_out @ strength[:-1], strength[-1:])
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
        return torch.addmm(last[-1], x, last[:-1])[:, 0]

    def forward(self, tile: Data) -> Tensor:
        angles = _Angles.apply(self.latent(tile)[1])
        mu = self._head(self.f_mu, angles)
        kappa = self._head(self.f_kappa, angles).clamp(*LOG_KAPPA_RANGE).exp()
        return torch.stack([mu.cos(), mu.sin()]) * (kappa * (tile.degree[: len(mu), 0] > 0))
