"""What every computation with a model needs."""

from dataclasses import dataclass

from delta_hpc.cluster.ranks import World
from delta_hpc.graph.scene import Scene
from delta_hpc.ops.interface import Ops
from delta_hpc.training.budget import Budget


@dataclass(frozen=True)
class Setup:
    scene: Scene
    ops: Ops
    budget: Budget
    world: World
