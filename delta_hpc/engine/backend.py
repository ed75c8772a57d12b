"""Choosing the operations for a device, and checking its kernels before they are trusted."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from delta_hpc.catalog.columns import in_memory
from delta_hpc.cluster.resources import keep_freed_memory
from delta_hpc.errors import DeltaError, InputError
from delta_hpc.geometry.space import Space
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.tiles import cut_tile
from delta_hpc.graph.wide import SHELLS
from delta_hpc.model import von_mises
from delta_hpc.model.egnn import Network
from delta_hpc.model.spec import Architecture
from delta_hpc.ops.fused import FusedOps
from delta_hpc.ops.interface import Ops
from delta_hpc.ops.plain import PlainOps

TOLERANCE = 1e-3
_CHECK_ROWS = 90


def choose_ops(device: str, kernels: str = "fused") -> Ops:
    if kernels == "plain":
        return PlainOps()
    if device == "cpu":
        from delta_hpc.ops import cpu

        return FusedOps(cpu)
    try:
        from delta_hpc.ops import cuda
    except ImportError as error:
        raise InputError(
            f"The GPU kernels need Triton ({error}). Install this package's gpu extra."
        ) from error
    return FusedOps(cuda)


def randomise(network: Network, seed: int) -> None:
    """Give every weight a size that matters: gates that start at 0 would hide any fault."""
    generator = torch.Generator().manual_seed(seed)
    for name, value in network.state_dict().items():
        if not name.startswith("property"):
            value.copy_(torch.randn(value.shape, generator=generator) / len(value) ** 0.5)


def _outputs(network: Network, around: Neighbourhood, seed: int) -> list[Tensor]:
    rng, rows = np.random.default_rng(seed), _CHECK_ROWS
    table = np.maximum(rng.integers(-rows // 8, rows, (rows, around.k)), -1).astype(np.int32)
    properties = rng.normal(size=(rows, len(network.property_mean))).astype(np.float32)
    space = Space(sky=False)
    catalog = in_memory(space, position=2 * rng.random((rows, 3)), properties=properties)
    graph = in_memory(space, neighbours=table, wide=rng.random((rows, 3, SHELLS), np.float32))
    randomise(network, seed)
    eta = network(network.prepare(cut_tile(catalog, graph, np.arange(rows // 2))))
    target = torch.tensor(rng.normal(size=eta.shape)).to(eta)
    von_mises.loss(eta, target).sum().backward()
    gradients = [p.grad for p in network.parameters() if p.grad is not None]
    network.zero_grad()
    return [value.detach().double().cpu() for value in (eta, *gradients)]


def check_kernels(
    ops: Ops, device: str, architecture: Architecture, around: Neighbourhood
) -> float:
    """Compare a network's output and every gradient with the plain operations in float64."""
    count = len(architecture.property_mean)
    architecture = Architecture(architecture.kind, architecture.width, [0] * count, [1] * count)
    fast, plain = architecture.build(ops).to(device), architecture.build(PlainOps()).double()
    errors = []
    # Rounding can flip a ReLU on one tile, but a faulty kernel fails on all.
    for seed in range(3):
        pairs = zip(_outputs(fast, around, seed), _outputs(plain, around, seed), strict=True)
        errors.append(np.max([(a - b).norm() / (b.norm() + 1e-12) for a, b in pairs]))
        if errors[-1] < TOLERANCE:
            return float(errors[-1])
    raise DeltaError(
        f"The {ops.name} on {device} differ from the plain operations by {np.min(errors):.1e}, so "
        "nothing was computed with them. Set compute.kernels=plain or compute.device=cpu to go "
        "on, and report the output of `delta-hpc doctor`."
    )


@contextmanager
def one_thread() -> Iterator[None]:
    """A rank has one core: threads would only fight over tiles this small."""
    keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
