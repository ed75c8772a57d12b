"""Fitting one network. Losses are summed on each rank and divided by the global weight."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch_geometric.data import Data

from delta_hpc.cluster import signals
from delta_hpc.cluster.ranks import World
from delta_hpc.engine import shares
from delta_hpc.engine.feed import Feed
from delta_hpc.engine.optimiser import Shampoo
from delta_hpc.engine.reduce import Reducer
from delta_hpc.engine.schedule import Recipe, Schedule
from delta_hpc.errors import DeltaError
from delta_hpc.graph.folds import Selection
from delta_hpc.hashing import scramble
from delta_hpc.model import von_mises
from delta_hpc.model.equivariant import EquivariantNetwork
from delta_hpc.model.paper import PaperNetwork

PAPER_RATE = 1e-3
RATE, WEIGHT_DECAY, WARM_UP_STEPS = 0.015, 0.1, 10
LONGEST_MEMORY = 0.99  # of the running average of the weights, which is what is validated and kept
# The network replaces the linear fit only once it beats it by this many standard errors.
EVIDENCE_SIGMA = 1.5
EFFICIENT_TILE_ROWS = 2**13
# What a step sums over ranks.
LOSS, WEIGHT, VALIDATION_LOSS, VALIDATION_VARIANCE, STOP = range(5)


class Trainer:
    def __init__(
        self, feed: Feed, training: Selection, validation: Selection, recipe: Recipe, world: World
    ) -> None:
        self.feed, self.network, self.world, self.recipe = feed, feed.network, world, recipe
        self.training, self.validation = training, validation
        self.mean_weight = training.weight / len(training)
        self.schedule = Schedule(recipe.first_parts(len(training)))
        self._most_units = self._units = self.schedule.parts
        # The optimiser works on the CPU, on one flat vector that the network is loaded from.
        self.weights = parameters_to_vector(self.network.parameters()).detach().cpu()
        self.average, self.best = self.weights.clone(), self.weights.clone()
        self.matrices = [nn.Parameter(view) for view in self._views(self.weights)]
        self.optimiser = self._new_optimiser()
        self.chosen: dict[str, Any] = {"step": 0, "loss": None}
        self.reducer = Reducer(self.network, world, STOP + 1)
        self._edges = shares.balanced_edges(len(training), world.size, self._works)

    def _works(self, edges: np.ndarray) -> np.ndarray:
        """Each rank counts its own share."""
        rank, works = self.world.rank, np.zeros(self.world.size)
        works[rank] = shares.work(self.feed.graph, self.training.rows(*edges[rank : rank + 2]))
        return self.world.total(works)

    def _views(self, flat: Tensor) -> list[Tensor]:
        shapes = [p.shape for p in self.network.parameters()]
        return [v.view(s) for v, s in zip(flat.split([s.numel() for s in shapes]), shapes)]

    def _new_optimiser(self) -> torch.optim.Optimizer:
        if self.recipe.paper:
            return torch.optim.Adam(self.matrices, PAPER_RATE, foreach=True)
        return Shampoo(self.matrices, RATE, WEIGHT_DECAY)

    def _load(self, flat: Tensor) -> None:
        vector_to_parameters(flat.to(self.feed.device, copy=True), self.network.parameters())

    def _tiles(self, selection: Selection, units: Iterable[int], of: int) -> Iterator[Data]:
        """This rank's share of some of the `of` equal runs of a selection."""
        for unit in units:
            start, stop = (len(selection) * edge // of for edge in (unit, unit + 1))
            share = self.world.share(stop - start)
            if selection is self.training and of == 1:
                share = range(*self._edges[self.world.rank : self.world.rank + 2])
            rows = partial(selection.rows, start + share.start, start + share.stop)
            yield from self.feed.tiles((selection is self.training, unit, of), rows)

    def training_tiles(self, part: int = 0, parts: int = 1) -> Iterator[Data]:
        """Larger parts reuse the tiles of smaller ones, unless those would be mostly halo."""
        affordable = max(1, len(self.training) // (self.world.size * EFFICIENT_TILE_ROWS))
        units = max(self.schedule.parts, min(self._most_units, 1 << affordable.bit_length() - 1))
        if units != self._units:
            self.feed.clear()
            self._units = units
        return self._tiles(
            self.training, range(part * units // parts, (part + 1) * units // parts), units
        )

    def validation_tiles(self) -> Iterator[Data]:
        return self._tiles(self.validation, [0], 1)

    def total(
        self, tiles: Callable[[], Iterable[Data]], term: Callable[[Data], Tensor], size: int
    ) -> Any:
        """The sum of `term` [size] over the tiles of all ranks."""

        @torch.no_grad()
        def local() -> Tensor:
            start = torch.zeros(size, dtype=torch.float64, device=self.feed.device)
            return sum((term(tile) for tile in tiles()), start)

        return self.world.total(self.feed.surviving(local).cpu().numpy())

    def start_from_linear_fit(self) -> None:
        """Weighted least squares on the wide quadrupoles and a constant.

        For small kappa, the mean of exp(2i phi) is eta / 2.
        """
        network = self.network
        if not isinstance(network, EquivariantNetwork):
            return

        def products(tile: Data) -> Tensor:
            constant = torch.eye(2).to(tile.weight)[:, :, None].expand(2, 2, len(tile.weight))
            columns = torch.cat([tile.quadrupoles, constant, tile.direction[:, None]], dim=1)
            return ((columns * (tile.weight / self.mean_weight)) @ columns.mT).sum(dim=0).flatten()

        size = len(network.tidal) + 3
        sums = self.total(self.training_tiles, products, size**2)
        sums = (sums + self.total(self.validation_tiles, products, size**2)).reshape(size, size)
        # A unit ridge leaves empty shells at 0, and tames a sample of a few galaxies.
        fit = torch.tensor(2 * np.linalg.solve(sums[:-1, :-1] + np.eye(size - 1), sums[:-1, -1]))
        with torch.no_grad():
            network.tidal.copy_(fit[:-2])
            network.constant.copy_(fit[-2:, None])
        for flat in self.weights, self.average, self.best:
            flat.copy_(parameters_to_vector(network.parameters()).detach())

    def _loss(self, tile: Data) -> tuple[Tensor, Tensor | None]:
        """Each galaxy's loss, and how far the network has moved from the linear fit."""
        network = self.network
        if isinstance(network, PaperNetwork) and self.schedule.pretraining(self.recipe):
            return (network.first_direction(tile) - tile.direction).square().mean(dim=0), None
        eta = network(tile)
        if not isinstance(network, EquivariantNetwork):
            return von_mises.loss(eta, tile.direction), None
        moved = None if torch.is_grad_enabled() else eta - network.linear_fit(tile)
        return von_mises.loss(eta + network.constant, tile.direction), moved

    def _local_sums(self, validate: bool, train: bool) -> Tensor:
        self.network.zero_grad()
        sums = torch.zeros(STOP + 1, dtype=torch.float64, device=self.feed.device)
        if validate:
            self._load(self.average)
            with torch.no_grad():
                for tile in self.validation_tiles():
                    (loss, moved), weight = self._loss(tile), tile.weight / self.mean_weight
                    sums[VALIDATION_LOSS] += loss @ weight
                    if moved is not None:  # what random angles do to the difference of two losses
                        sums[VALIDATION_VARIANCE] += (moved * weight).square().sum() / 2
        if train:
            self._load(self.weights)
            for tile in self.training_tiles(self.schedule.part(self.recipe), self.schedule.parts):
                weight = tile.weight / self.mean_weight
                if self.recipe.paper:
                    weight = weight * (
                        scramble(tile.rows, self.recipe.seed, self.schedule.step) & 1
                    )
                loss = self._loss(tile)[0] @ weight
                loss.backward()
                sums[LOSS] += loss.detach()
                sums[WEIGHT] += weight.sum()
        sums[STOP] += signals.requested()
        return sums

    def gradient(self, validate: bool = False, train: bool = True) -> tuple[Tensor, list[float]]:
        """The gradient of this step's mean loss, and its sums, over all ranks."""
        local = self.feed.surviving(partial(self._local_sums, validate, train))
        gradient, sums = self.reducer.total(local)
        if not (gradient.isfinite().all() and sums.isfinite().all()):
            raise DeltaError(
                f"The loss or its gradient is not finite at step {self.schedule.step}. "
                "Check the shape weights for extreme values, and run `delta-hpc doctor`."
            )
        return gradient / sums[WEIGHT].clamp(min=1e-30), sums.tolist()

    def _consider(self, sums: list[float]) -> float:
        """Keep the average weights if they validate best so far. Returns their loss."""
        weight = self.validation.weight / self.mean_weight
        loss, error = sums[VALIDATION_LOSS] / weight, sums[VALIDATION_VARIANCE] ** 0.5 / weight
        chosen = self.chosen
        margin = 0 if chosen["step"] else EVIDENCE_SIGMA * error
        if chosen["loss"] is None or loss < chosen["loss"] - margin:
            chosen |= {"step": self.schedule.step, "loss": loss}
            self.best.copy_(self.average)
        return loss

    def _update(self, gradient: Tensor) -> None:
        step, recipe = self.schedule.step, self.recipe
        if step == recipe.pretrain_steps > 0:
            self.optimiser = self._new_optimiser()
        for matrix, view in zip(self.matrices, self._views(gradient)):
            matrix.grad = view
        if not recipe.paper:
            self.optimiser.param_groups[0]["lr"] = RATE * min(1, (step + 1) / WARM_UP_STEPS)
        self.optimiser.step()
        memory = 0 if recipe.paper else min(LONGEST_MEMORY, step / (step + 9))
        self.average.lerp_(self.weights, 1 - memory)

    def step(self) -> tuple[dict[str, Any], bool]:
        """One update, or the validation after the last. Returns its record, and whether to stop."""
        schedule, recipe = self.schedule, self.recipe
        pretraining, train = schedule.pretraining(recipe), not schedule.out_of_steps(recipe)
        validate = schedule.validates(recipe) and not pretraining
        gradient, sums = self.gradient(validate, train)
        # Without shapes to validate on, nothing can show that training helps.
        validation_loss = (
            (self._consider(sums) if len(self.validation) else 0.0) if validate else None
        )
        record = {
            "step": schedule.step,
            "phase": "pretrain" if pretraining else "likelihood",
            "share": 1 / schedule.parts if train else 0,
            "loss": sums[LOSS] / sums[WEIGHT] if sums[WEIGHT] else None,
            "validation_loss": validation_loss if len(self.validation) else None,
        }
        if train:
            self._update(gradient)
            schedule.advance(recipe, validation_loss)
        else:
            schedule.finished = True
        return record, sums[STOP] > 0

    def finish(self) -> None:
        """Leave the kept weights in the network."""
        self._load(self.best if len(self.validation) or not self.recipe.paper else self.weights)

    def snapshot(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        tensors = {"weights": self.weights, "average": self.average, "best": self.best}
        tensors |= {f"buffer.{name}": value for name, value in self.network.named_buffers()}
        for i, matrix in enumerate(self.matrices):
            tensors |= {f"optimiser.{i}.{n}": v for n, v in self.optimiser.state[matrix].items()}
        arrays = {name: value.cpu().numpy() for name, value in tensors.items()}
        return arrays, {"schedule": asdict(self.schedule), "chosen": self.chosen}

    def restore(self, arrays: dict[str, np.ndarray], state: dict[str, Any]) -> None:
        self.schedule, self.chosen = Schedule(**state["schedule"]), state["chosen"]
        for name, array in arrays.items():
            owner, *rest = name.split(".")
            if owner == "optimiser":
                self.optimiser.state[self.matrices[int(rest[0])]][rest[1]] = torch.tensor(array)
            else:
                target = self.network.get_buffer(rest[0]) if rest else getattr(self, owner)
                target.copy_(torch.tensor(array))
