"""The default model. Its prediction turns and mirrors exactly with the neighbourhood.

eta = sum_c g_c z_c / sqrt(1 + |z_c|²)  +  sum_p 2 sigmoid(g_p) T_p

z_c are the latent spin-2 vectors, and T_p the inner and outer parts of a linear fit of the wide
quadrupoles. The gates g start at 0, where the model is that fit. The signal is about 1% of the
noise, so the form spends few parameters: a gate can turn the tidal field off, as a satellite
needs, without having to cancel it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from delta_hpc.constants import scientific, training_only
from delta_hpc.data.schema import WIDE_COUNT, WIDE_QUADRUPOLE
from delta_hpc.graph.margins import HOPS
from delta_hpc.graph.shells import SHELLS
from delta_hpc.graph.tiles import Tile
from delta_hpc.models import calibration
from delta_hpc.models.architecture import Architecture
from delta_hpc.models.calibration import KappaSums
from delta_hpc.models.egnn import Graph, Layer, linear, mix, pass_messages
from delta_hpc.models.interface import Model, Shapes, Step, TrainingData, TrainingTile
from delta_hpc.models.kinds import Defaults
from delta_hpc.models.optimiser import Shampoo
from delta_hpc.ops.interface import Ops

DEFAULTS = Defaults(k=16, max_distance=40.0, wide=True)
REVISION = scientific(1)
SOFTENING = scientific(0.05)  # Mpc/h: about a galaxy's size, below which separations say nothing
INNER_SHELLS = scientific(2)
EDGE_INPUTS = 3
# The optimiser moves every weight at about one rate, so these set how fast each part learns.
LATENT_GAIN = scientific(2.0)
GATE_GAIN = scientific(0.125)
TIDAL_GATE_GAIN = scientific(10.0)

RATE = training_only(0.015)
WEIGHT_DECAY = training_only(0.1)
WARM_UP_STEPS = training_only(10)
LONGEST_MEMORY = training_only(0.99)


@dataclass(frozen=True)
class Inputs:
    graph: Graph
    quadrupoles: Tensor  # [2, copies * shells, n]
    crowding: Tensor  # [n, shells] a logarithm of each shell's count


class EquivariantModel(Model):
    has_baseline = True
    tidal: Tensor  # [copies * shells] the linear fit
    calibration: Tensor  # the gain and the saturation, which are set after training

    def __init__(self, ops: Ops, architecture: Architecture) -> None:
        super().__init__(ops, architecture)
        width = architecture.width
        # Each quadrupole counts over its Poisson noise, so that no cluster swamps the fit. A ring's
        # also counts as it is, since a tide is linear in the density.
        self.copies = 2 if architecture.rings else 1
        self.started_coefficients = self.copies * SHELLS
        unit = 3**0.5  # the gain that keeps the variance
        gentle = 0.5  # one that starts smooth
        self.embedding = linear(self.node_inputs, width)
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
        self.register_buffer("tidal", torch.zeros(self.copies * SHELLS))
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        # A constant that absorbs an additive bias in training, and is left out of predictions.
        self.constant = nn.Parameter(torch.zeros(2, 1))
        with torch.no_grad():
            for edge in self.edge:  # at first an edge's own separation matters most
                edge[: 2 * width] *= gentle / unit
                edge[2 * width : -1] *= 2 * (2 * width / EDGE_INPUTS) ** 0.5

    def inputs(self, tile: Tile) -> Inputs:
        if tile.wide is None:
            raise ValueError("this model needs a graph with wide quadrupoles")
        targets = tile.sizes[0]
        softened = tile.squares.add_(SOFTENING**2)
        # Near neighbours start with more say, on the scale of the nearest one, at any density.
        square = softened[:targets, :, 0].contiguous()
        nearness = (square + square[:, :1]).reciprocal_().mul_(tile.neighbours[:targets] >= 0)
        nearness.div_(nearness.sum(dim=1, keepdim=True).add_(1e-30)).sqrt_()
        spin2 = tile.spin2.mul_(nearness[:, :, None])
        edges = self.ops.edges(tile.neighbours, softened.log_().mul_(0.25), tile.sizes[-1])

        wide = tile.wide.permute(1, 2, 0).contiguous()
        count = wide[WIDE_COUNT].add_(1)
        quadrupoles = wide[WIDE_QUADRUPOLE] * count.rsqrt(), wide[WIDE_QUADRUPOLE]
        return Inputs(
            graph=Graph(tile.sizes, self.standardised_properties(tile), edges, spin2),
            quadrupoles=torch.cat(quadrupoles[: self.copies], dim=1),
            crowding=count.log_().mul_(0.25).T.contiguous(),
        )

    def _states_and_latent(self, graph: Graph) -> tuple[Tensor, Tensor]:
        k = graph.spin2.shape[1]
        # relu(x) / k = relu(x / k): scaling the weights turns the sums into means for free.
        layers = [
            Layer(edge / k, hidden, update)
            for edge, hidden, update in zip(self.edge, self.hidden, self.update)
        ]
        readout = self.edge[-1], self.strength
        states, sums = pass_messages(self.ops, graph, self.embedding, layers, readout)
        return states, mix(self.ops, [sums], LATENT_GAIN * self.mixing)

    def latent(self, inputs: Inputs) -> Tensor:
        return self._states_and_latent(inputs.graph)[1]

    def baseline(self, inputs: Inputs) -> Tensor:
        return self.tidal @ inputs.quadrupoles

    def forward(self, inputs: Inputs) -> Tensor:
        states, z = self._states_and_latent(inputs.graph)
        targets = inputs.graph.targets
        z1, z2 = z.unbind()
        power = torch.addcmul(z1 * z1, z2, z2).add_(1)
        invariants = [states, power.log(), inputs.crowding]
        hidden = self.ops.dense(invariants, self.gate_hidden, targets, relu=True)
        gates = self.ops.dense([hidden], GATE_GAIN * self.gate, targets)
        near = (gates * power.rsqrt() * z).sum(dim=2)

        tidal_gates = torch.addmm(self.tidal_gate[-1:].T, self.tidal_gate[:-1].T, hidden.T)
        inner = torch.arange(len(self.tidal), device=z.device) % SHELLS < INNER_SHELLS
        tides = (2 * self.tidal * torch.stack([inner, ~inner])) @ inputs.quadrupoles
        eta = near + (tides * torch.sigmoid(TIDAL_GATE_GAIN * tidal_gates)).sum(dim=1)
        return eta * calibration.rescaling(eta.square().sum(dim=0), *self.calibration)

    @torch.no_grad()
    def start(self, data: TrainingData) -> None:
        """Weighted least squares of the directions on the wide quadrupoles and a constant.

        For small kappa, the mean of exp(2i phi) is eta / 2.
        """
        unknowns = len(self.tidal) + len(self.constant)

        def products(tile: TrainingTile) -> Tensor:
            """Of every pair among the regressors and, last, the direction."""
            weight, direction = tile.shapes.weight, tile.shapes.direction
            constant = torch.eye(2).to(weight)[:, :, None].expand(2, 2, len(weight))
            columns = torch.cat([tile.inputs.quadrupoles, constant, direction[:, None]], dim=1)
            return ((columns * weight) @ columns.mT).sum(dim=0)

        training, validation = data.totals(products, (unknowns + 1, unknowns + 1))
        sums = training + validation
        # A unit ridge leaves empty shells at 0, and tames a sample of a few galaxies.
        fit = torch.tensor(2 * np.linalg.solve(sums[:-1, :-1] + np.eye(unknowns), sums[:-1, -1]))
        self.tidal.copy_(fit[: len(self.tidal)])
        self.constant.copy_(fit[len(self.tidal) :, None])

    def loss(self, eta: Tensor, shapes: Shapes) -> Tensor:
        return super().loss(eta + self.constant, shapes)

    def optimiser(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return Shampoo(parameters, RATE, WEIGHT_DECAY)

    def learning_rate(self, step: Step) -> float:
        return RATE * min(1, (step.number + 1) / WARM_UP_STEPS)

    def memory(self, step: Step) -> float:
        return min(LONGEST_MEMORY, step.number / (step.number + 9))

    def calibrate(self, training: KappaSums, validation: KappaSums, learnt: bool) -> float:
        """A network that stops early is too sure at its largest kappa, and too shy elsewhere."""
        if not learnt:  # it is still the linear fit
            return super().calibrate(training, validation, learnt)
        sums = calibration.evenly_mixed(training, validation)
        kappa = sums.mean_kappa
        fitted = calibration.fit_rescaling(kappa, sums.weight, sums.direction_covariance)
        self.calibration.copy_(torch.tensor(fitted))
        return calibration.fit_amplitude(sums, kappa * calibration.rescaling(kappa**2, *fitted))


MODEL = EquivariantModel
