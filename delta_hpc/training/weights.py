"""A model's weights during training: the current ones, their running average, and the best."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from delta_hpc.models.interface import Model, Step


class Weights:
    """Each set is one flat vector on the CPU, where every rank makes the same update."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.current = self._of_model()
        self.average = self.current.clone()
        self.best = self.current.clone()
        self.parameters = [nn.Parameter(view) for view in self.views(self.current)]
        self.restart_optimiser()

    def _of_model(self) -> Tensor:
        return parameters_to_vector(self.model.parameters()).detach().cpu()

    def views(self, flat: Tensor) -> list[Tensor]:
        """A flat vector, in the shapes of the model's parameters."""
        shapes = [parameter.shape for parameter in self.model.parameters()]
        pieces = flat.split([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes)]

    def take_from_model(self) -> None:
        for flat in self.current, self.average, self.best:
            flat.copy_(self._of_model())

    def put_in_model(self, flat: Tensor) -> None:
        vector_to_parameters(flat.to(self.model.device, copy=True), self.model.parameters())

    def restart_optimiser(self) -> None:
        self.optimiser = self.model.optimiser(self.parameters)

    def update(self, gradient: Tensor, step: Step) -> None:
        for parameter, view in zip(self.parameters, self.views(gradient)):
            parameter.grad = view
        for group in self.optimiser.param_groups:
            group["lr"] = self.model.learning_rate(step)
        self.optimiser.step()
        self.average.lerp_(self.current, 1 - self.model.memory(step))

    def _named(self) -> dict[str, Tensor]:
        buffers = {f"buffer.{name}": value for name, value in self.model.named_buffers()}
        return {"weights": self.current, "average": self.average, "best": self.best} | buffers

    def to_arrays(self) -> dict[str, np.ndarray]:
        """What a checkpoint keeps."""
        tensors = self._named()
        for number, parameter in enumerate(self.parameters):
            for name, value in self.optimiser.state[parameter].items():
                tensors[f"optimiser.{number}.{name}"] = value
        return {name: value.cpu().numpy() for name, value in tensors.items()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        named = self._named()
        for key, array in arrays.items():
            if key in named:
                named[key].copy_(torch.tensor(array))
            else:
                _, number, name = key.split(".")
                self.optimiser.state[self.parameters[int(number)]][name] = torch.tensor(array)
