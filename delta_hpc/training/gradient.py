"""The losses and the gradient of one step. Each rank sums its own, and one all-reduce adds them."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from delta_hpc.cluster import signals
from delta_hpc.errors import DeltaError
from delta_hpc.models.interface import Step
from delta_hpc.training.batches import Batches
from delta_hpc.training.reduce import Reducer
from delta_hpc.training.weights import Weights


class StepSums(NamedTuple):
    """Weighted sums over the galaxies of all ranks."""

    loss: float
    weight: float
    validation_loss: float
    # The variance that random angles would give to the validation loss less the start's.
    validation_variance: float
    stop_requests: float  # by signals


class Gradients:
    def __init__(self, weights: Weights, batches: Batches) -> None:
        self.weights = weights
        self.batches = batches
        self.model = weights.model
        self.against_start = False  # whether the best weights are still a start to be beaten
        self.reducer = Reducer(self.model, batches.world, len(StepSums._fields))

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self.model.device)

    @torch.no_grad()
    def _validation_sums(self) -> Tensor:
        """The loss of the average weights, and its variance."""
        loss, variance = self._zeros(1), self._zeros(1)
        for tile in self.batches.tiles_of(self.batches.validation):
            self.weights.put_in_model(self.weights.average)
            eta = self.model(tile.inputs)
            loss += self.model.loss(eta, tile.shapes) @ tile.shapes.weight
            if self.against_start:
                self.weights.put_in_model(self.weights.best)
                moved = (eta - self.model(tile.inputs)) * self.model.shape_gain(tile.shapes)
                variance += (moved * tile.shapes.weight).square().sum() / 2
        return torch.cat([loss, variance])

    def _training_sums(self, step: Step, batch: tuple[int, int]) -> Tensor:
        """The loss of the current weights, and the shapes' weight. It leaves the gradient."""
        self.weights.put_in_model(self.weights.current)
        total_loss, total_weight = self._zeros(1), self._zeros(1)
        for tile in self.batches.training_tiles(*batch):
            losses, weight = self.model.training_loss(tile, step)
            loss = losses @ weight
            loss.backward()
            total_loss += loss.detach()
            total_weight += weight.sum()
        return torch.cat([total_loss, total_weight])

    def _on_this_rank(self, step: Step, batch: tuple[int, int] | None, validate: bool) -> Tensor:
        self.model.zero_grad()
        validation = self._validation_sums() if validate else self._zeros(2)
        training = self._training_sums(step, batch) if batch else self._zeros(2)
        stop = self._zeros(1).fill_(1 if signals.requested() else 0)
        return torch.cat([training, validation, stop])

    def of(
        self, step: Step, batch: tuple[int, int] | None, validate: bool
    ) -> tuple[Tensor, StepSums]:
        """The flat gradient of the mean loss on `batch`, which is (i, of n), and the sums."""
        local = self.batches.feed.surviving(partial(self._on_this_rank, step, batch, validate))
        gradient, totals = self.reducer.total(local)
        if not (gradient.isfinite().all() and totals.isfinite().all()):
            raise DeltaError(
                f"The loss or its gradient is not finite at step {step.number}. "
                "Check the shape weights for extreme values, and run `delta-hpc doctor`."
            )
        sums = StepSums(*totals.tolist())
        return gradient / max(sums.weight, 1e-30), sums
