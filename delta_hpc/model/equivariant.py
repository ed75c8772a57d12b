"""The default model. Its prediction turns and mirrors exactly with the neighbourhood.

eta = sum_c g_c z_c / sqrt(1 + |z_c|²)  +  sum_p 2 sigmoid(g_p) T_p

z_c are the latent spin-2 vectors, and T_p the inner and outer parts of a linear fit of the wide
quadrupoles. The gates g start at 0, where the model is that fit. The signal is about 1% of the
noise, so the form spends few parameters: a gate can turn the tidal field off, as a satellite
needs, without having to cancel it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from delta_hpc.graph.halos import HOPS
from delta_hpc.graph.wide import SHELLS
from delta_hpc.model.egnn import Layer, Network, linear, mix, pass_messages
from delta_hpc.ops.interface import Ops

SOFTENING = 0.05  # Mpc/h: about a galaxy's size, below which separations say nothing
EDGE_INPUTS = 3
INNER_SHELLS = 2
# The optimiser moves every weight at about one rate, so these set how fast each part learns.
LATENT_GAIN, GATE_GAIN, TIDAL_GATE_GAIN = 2.0, 0.125, 10.0


def rescaling(kappa_squared: Any, gain: Any, saturation: Any) -> Any:
    """The calibration's factor on eta. It changes no angle, and keeps the order of the kappas."""
    return gain * (1 + abs(saturation) * kappa_squared) ** -0.5


class EquivariantNetwork(Network):
    tidal: Tensor
    calibration: Tensor

    def __init__(
        self, ops: Ops, width: int, mean: Sequence[float], spread: Sequence[float]
    ) -> None:
        super().__init__(ops, width, mean, spread)
        unit, gentle = 3**0.5, 0.5  # gains that keep the variance, and that start smooth
        self.edge = nn.ParameterList(
            linear(2 * width + EDGE_INPUTS, width, unit) for _ in range(HOPS)
        )
        self.hidden = nn.ParameterList(linear(2 * width, width, unit) for _ in range(HOPS - 1))
        self.update = nn.ParameterList(linear(width, width, gentle) for _ in range(HOPS - 1))
        self.strength = linear(width, width, unit)
        self.mixing = linear(width, width, unit, bias=False)
        self.gate_hidden = linear(2 * width + SHELLS, width, gentle)
        self.gate = nn.Parameter(torch.zeros(width + 1, width))
        self.tidal_gate = nn.Parameter(torch.zeros(width + 1, 2))
        self.register_buffer("tidal", torch.zeros(SHELLS))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))  # set after training
        # A constant that absorbs an additive bias in training, and is left out of predictions.
        self.constant = nn.Parameter(torch.zeros(2, 1))
        with torch.no_grad():
            for edge in self.edge:  # at first an edge's own separation matters most
                edge[: 2 * width] *= gentle / unit
                edge[2 * width : -1] *= 2 * (2 * width / EDGE_INPUTS) ** 0.5

    def inputs(self, tile: Data) -> tuple[Tensor, dict[str, Any]]:
        rows, softened = tile.sizes[0], tile.squares.add_(SOFTENING**2)
        # Near neighbours start with more say, on the scale of the nearest one, at any density.
        square = softened[:rows, :, 0].contiguous()
        nearness = (square + square[:, :1]).reciprocal_().mul_(tile.neighbours[:rows] >= 0)
        nearness.div_(nearness.sum(dim=1, keepdim=True).add_(1e-30)).sqrt_()
        wide = tile.wide.permute(1, 2, 0).contiguous()
        count = wide[0].add_(1)
        return softened.log_().mul_(0.25), {
            "spin2": tile.spin2.mul_(nearness[:, :, None]),
            # [2, shells, n], in units of their Poisson noise
            "quadrupoles": wide[1:] * count.rsqrt(),
            "crowding": count.log_().mul_(0.25).T.contiguous(),
        }

    def latent(self, tile: Data) -> tuple[Tensor, Tensor]:
        k = tile.spin2.shape[1]
        # relu(x) / k = relu(x / k): scaling the weights turns the sums into means for free.
        layers = [Layer(e / k, *rest) for e, *rest in zip(self.edge, self.hidden, self.update)]
        h, sums = pass_messages(
            self.ops, tile, self.embedding, layers, (self.edge[-1], self.strength)
        )
        return h, mix(self.ops, [sums], LATENT_GAIN * self.mixing)

    def linear_fit(self, tile: Data) -> Tensor:
        """[2, n]: the classical yardstick, which is also where training starts."""
        return self.tidal @ tile.quadrupoles

    def forward(self, tile: Data) -> Tensor:
        h, z = self.latent(tile)
        rows, (z1, z2) = tile.sizes[0], z.unbind()
        power = torch.addcmul(z1 * z1, z2, z2).add_(1)
        hidden = self.ops.dense([h, power.log(), tile.crowding], self.gate_hidden, rows, relu=True)
        gates = self.ops.dense([hidden], GATE_GAIN * self.gate, rows)
        near = (gates * power.rsqrt() * z).sum(dim=2)
        tidal_gates = torch.addmm(self.tidal_gate[-1:].T, self.tidal_gate[:-1].T, hidden.T)
        inner = torch.arange(SHELLS, device=z.device) < INNER_SHELLS
        parts = (2 * self.tidal * torch.stack([inner, ~inner])) @ tile.quadrupoles
        eta = near + (parts * torch.sigmoid(TIDAL_GATE_GAIN * tidal_gates)).sum(dim=1)
        return eta * rescaling(eta.square().sum(dim=0), *self.calibration)
