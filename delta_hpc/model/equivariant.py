"""The default model. Its prediction turns and mirrors exactly with the neighbourhood."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from delta_hpc.graph.tiles import HOPS
from delta_hpc.graph.wide import SHELLS
from delta_hpc.model.egnn import Layer, Network, linear, mix, pass_messages
from delta_hpc.ops.interface import Ops

SOFTENING = 0.05  # Mpc/h: about a galaxy's size, below which separations say nothing
EDGE_INPUTS = 3


def scaled_quadrupoles(wide: Tensor) -> Tensor:
    """[2, n, shells], in units of their Poisson noise, so that any density gives order one."""
    count, quadrupole = wide[:, 0], wide[:, 1:].transpose(0, 1)
    return (quadrupole * (1 + count).rsqrt()).contiguous()


class EquivariantNetwork(Network):
    tidal: Tensor

    def __init__(self, ops: Ops, width: int, mean: Sequence[float], spread: Sequence[float]) -> None:
        super().__init__(ops, width, mean, spread)
        gain = 3**0.5  # keeps the variance
        self.edge = nn.ParameterList(linear(2 * width + EDGE_INPUTS, width, gain) for _ in range(HOPS))
        self.hidden = nn.ParameterList(linear(2 * width, width, gain) for _ in range(HOPS - 1))
        self.update = nn.ParameterList(linear(width, width, gain) for _ in range(HOPS - 1))
        self.strength = linear(width, width, gain)
        self.mixing = linear(width + SHELLS, width, gain, bias=False)
        self.gate_hidden = linear(2 * width + SHELLS, width, gain)
        self.gate = nn.Parameter(torch.zeros(width + 1, width))
        # The linear tidal fit, from which training starts: the zero gates add nothing to it yet.
        self.register_buffer("tidal", torch.zeros(SHELLS))
        # A constant that absorbs an additive bias in training, and is left out of predictions.
        self.constant = nn.Parameter(torch.zeros(1, 2))
        with torch.no_grad():
            for edge in self.edge:  # a few edge inputs must hold their own among many node features
                edge[2 * width : -1] *= (2 * width / EDGE_INPUTS) ** 0.5

    def inputs(self, tile: Data) -> tuple[Tensor, dict[str, Any]]:
        logs = tile.squares.add_(SOFTENING**2).log_().mul_(0.25)
        k = tile.neighbours.shape[1]
        return logs, {
            "spin2": tile.spin2.mul_(k**-0.5),
            "quadrupoles": scaled_quadrupoles(tile.wide),
            "crowding": tile.wide[:, 0].log1p().mul_(0.25),
        }

    def latent(self, tile: Data) -> tuple[Tensor, Tensor]:
        k = tile.spin2.shape[1]
        # relu(x) / k = relu(x / k): scaling the weights turns the sums into means for free.
        layers = [Layer(e / k, *rest) for e, *rest in zip(self.edge, self.hidden, self.update)]
        h, sums = pass_messages(self.ops, tile, self.embedding, layers, (self.edge[-1], self.strength))
        return h, mix(self.ops, [sums, tile.quadrupoles], self.mixing)

    def linear_part(self, tile: Data) -> Tensor:
        return tile.quadrupoles @ self.tidal

    def forward(self, tile: Data) -> Tensor:
        h, z = self.latent(tile)
        rows, (z1, z2) = tile.sizes[0], z.unbind()
        power = torch.log1p(z1 * z1 + z2 * z2)
        hidden = self.ops.dense([h, power, tile.crowding], self.gate_hidden, rows, relu=True)
        gates = self.ops.dense([hidden], self.gate, rows)
        return (gates * z).sum(dim=2) * 0.25 + self.linear_part(tile)
