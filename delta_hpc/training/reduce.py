"""One all-reduce a step, through DistributedDataParallel, for gradients and sums alike."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from delta_hpc.cluster.ranks import World


class _Closing(nn.Module):
    """The last backward pass of a step. It touches every weight, so DDP reduces all of them.

    Tiles run on the bare model beforehand, as under `no_sync`, so a rank may have any number of
    tiles, or none. The step's sums ride along as the gradient of `carrier`.
    """

    def __init__(self, model: nn.Module, sums: int, like: Tensor) -> None:
        super().__init__()
        self.weights = nn.ParameterList(model.parameters())
        self.carrier = nn.Parameter(like.new_zeros(sums))

    def forward(self, sums: Tensor) -> Tensor:
        every = torch.cat([weight.flatten()[:1] for weight in self.weights])
        return self.carrier @ sums + 0 * every.sum()


class Reducer:
    def __init__(self, model: nn.Module, world: World, sums: int) -> None:
        self.size = world.size
        like = next(model.parameters())
        self._closing = self._module = _Closing(model, sums, like)
        if world.size > 1:
            self._module = DistributedDataParallel(self._closing)  # type: ignore[assignment]
            # DDP reorders its bucket after the first pass. A resumed run must not see that.
            for _ in range(2):
                self.total(like.new_zeros(sums))

    def total(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The flat gradient since the last call, and `sums`, over all ranks and on the CPU."""
        self._module(sums.to(self._closing.carrier)).backward()
        parameters = *self._closing.weights, self._closing.carrier
        gradients = [p.grad.flatten() for p in parameters if p.grad is not None]
        flat = torch.cat(gradients).cpu() * self.size  # DDP averages
        self._closing.zero_grad()
        return flat[: -len(sums)], flat[-len(sums) :]
