"""Run by test_training, alone or under torchrun: saves one step's loss and gradient."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from delta_hpc import load_config
from delta_hpc.cluster import ranks
from delta_hpc.engine.backend import choose_ops, randomise
from delta_hpc.engine.budget import Budget
from delta_hpc.engine.schedule import Recipe
from delta_hpc.engine.train import Setup
from delta_hpc.graph.folds import FoldMap
from delta_hpc.layout import Layout
from delta_hpc.model.spec import Architecture


@dataclass(frozen=True)
class Lopsided(ranks.World):
    def share(self, count):
        """85%, 15% and nothing."""
        edges = [0, count * 85 // 100, count, count] if self.size > 1 else [0, count]
        return range(edges[self.rank], edges[self.rank + 1])


def gradients(config, world):
    stores, found = [Layout(config).store(stage) for stage in ("ingest", "graph")], {}
    setup = Setup(*stores, choose_ops("cpu"), Budget(10**6 if world.size == 1 else 400), world)
    for kind in "equivariant", "paper":
        recipe, cells = Recipe.of(kind, "full-batch", 1, 0, 0), FoldMap.of(stores[0], 2).split(0)
        trainer, reductions = setup.trainer(Architecture(kind, 16, [], []), recipe, cells), []
        randomise(trainer.network, 0)
        trainer.weights.copy_(
            torch.nn.utils.parameters_to_vector(trainer.network.parameters()).detach()
        )
        if world.size > 1:
            hook = lambda seen, bucket: seen.append(1) or allreduce_hook(None, bucket)  # noqa: E731
            trainer.reducer._module.register_comm_hook(reductions, hook)
        gradient, sums = trainer.gradient(validate=True)
        found |= {f"{kind} {i}": part.numpy() for i, part in enumerate(trainer._views(gradient))}
        found |= {f"{kind} sums": np.array(sums), "reductions": len(reductions)}
    return found


if __name__ == "__main__":
    joined = Lopsided(**vars(ranks.join("cpu")))
    result = gradients(load_config(sys.argv[1]), joined)
    if joined.leads:
        np.savez(sys.argv[2], **result)
