"""Launches the Triton kernels. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from delta_hpc.errors import InputError
from delta_hpc.ops import triton_network as kernels
from delta_hpc.ops.interface import Edges

NAME = "Triton kernels"
DENSE_TURNS = 16
MOST_EDGES = 2**31 - 1  # the transposed table numbers them in int32


def _shape(width: int) -> dict[str, int]:
    """Rows and warps of a program: wide rows come in smaller blocks, to stay in registers.

    Without `maxnreg` the assembler spills a few bytes to fit one more block on a multiprocessor.
    """
    warps = 4 if width <= 32 else 8
    return {"BLOCK": max(16, 512 // width), "num_warps": warps, "num_stages": 1, "maxnreg": 255}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        kernel[grid](*arguments, **constants)


def _blocks(rows: int, block: int) -> int:
    return -(-rows // block)


def edges(table: Tensor, inputs: Tensor, senders: int) -> Edges:
    if table.numel() > MOST_EDGES:
        raise InputError(
            f"A tile has {table.numel():,} edges, and the limit is {MOST_EDGES:,}. "
            "Lower graph.tile_size."
        )
    ordered, outgoing = table.flatten().sort(stable=True)
    every = torch.arange(senders + 1, dtype=table.dtype, device=table.device)
    return Edges(table, inputs, torch.searchsorted(ordered, every, out_int32=True), outgoing.int())


def dense_forward(
    inputs: Sequence[Tensor], weight: Tensor, residual: Tensor | None, relu: bool, out: Tensor
) -> None:
    (rows, width), shape = out.shape, _shape(out.shape[1])
    depths = [x.shape[1] for x in inputs] + [0] * (3 - len(inputs))
    launch(
        kernels.dense_forward,
        (_blocks(rows, shape["BLOCK"]),),
        *[*inputs, out, out][:3],  # `out` stands in for what is absent, and is never read
        weight,
        out if residual is None else residual,
        out,
        rows,
        **dict(zip(("K1", "K2", "K3"), depths)),
        N=width,
        BIAS=len(weight) > sum(depths),
        RELU=relu,
        RESIDUAL=residual is not None,
        **shape,
    )


def dense_backward(
    inputs: Sequence[Tensor],
    weight: Tensor,
    rectified: Tensor | None,
    d_out: Tensor,
    d_inputs: Sequence[Tensor | None],
) -> Tensor:
    (rows, width), shape = d_out.shape, _shape(d_out.shape[1])
    programs, parts, first = _blocks(rows, shape["BLOCK"] * DENSE_TURNS), [], 0
    for x, d_x in zip(inputs, d_inputs):
        depth = x.shape[1]
        partial = weight.new_empty(programs, depth + 1, width)
        launch(
            kernels.dense_backward,
            (programs, _blocks(depth, 16)),
            x,
            weight[first:],
            d_out if rectified is None else rectified,
            d_out,
            partial if d_x is None else d_x,
            partial,
            rows,
            K=depth,
            N=width,
            RELU=rectified is not None,
            NEEDS_X=d_x is not None,
            TURNS=DENSE_TURNS,
            **shape,
        )
        d_weight, d_bias = partial.sum(dim=0).split([depth, 1])
        parts.append(d_weight)
        first += depth
    return torch.cat([*parts, d_bias])[: len(weight)]


def _constants(edges: Edges, weight: Tensor, second: tuple[Tensor, ...]) -> dict[str, Any]:
    inputs, width = weight.shape
    return {
        "K": edges.table.shape[1],
        "C": width,
        "F": inputs,
        "SPIN2": len(second) // 2,
        **_shape(width),
    }


def _forward(ab: Tensor, edges: Edges, weight: Tensor, out: Tensor, *second: Tensor) -> None:
    rows, constants = out.shape[-2], _constants(edges, weight, second)
    layers = edges.inputs, weight, *(second or (weight, weight))
    grid = (_blocks(rows, constants["BLOCK"]),)
    launch(kernels.edges_forward, grid, ab, edges.table, *layers, out, rows, **constants)


def _backward(
    ab: Tensor, edges: Edges, weight: Tensor, d_out: Tensor, *second: Tensor
) -> tuple[Tensor, ...]:
    rows, constants = d_out.shape[-2], _constants(edges, weight, second)
    d_ab, programs = torch.zeros_like(ab), _blocks(rows, constants["BLOCK"])
    shared = edges.inputs, weight, *(second or (weight, weight)), d_out
    partials = [weight.new_empty(programs, *matrix.shape) for matrix in (weight, *second[:1])]
    incoming, outgoing = (ab, edges.table, *shared), (ab, edges.starts, edges.outgoing, *shared)
    launch(kernels.receivers_backward, (programs,), *incoming, d_ab, partials[0], rows, **constants)
    if second:
        launch(
            kernels.second_layer_backward, (programs,), *incoming, partials[1], rows, **constants
        )
    grid = (_blocks(len(ab), constants["BLOCK"]),)
    launch(kernels.senders_backward, grid, *outgoing, d_ab, rows, len(ab), **constants)
    return d_ab, *(partial.sum(dim=0) for partial in partials)


def _for_each_node(ab: Tensor, edges: Edges) -> Tensor:
    if len(ab) != 1 or edges.starts is None:
        return ab
    return ab.expand(len(edges.starts) - 1, -1).contiguous()


def neighbour_sum_forward(ab: Tensor, edges: Edges, weight: Tensor, out: Tensor) -> None:
    _forward(_for_each_node(ab, edges), edges, weight, out)


def neighbour_sum_backward(
    ab: Tensor, edges: Edges, weight: Tensor, d_out: Tensor
) -> tuple[Tensor, ...]:
    d_ab, d_weight = _backward(_for_each_node(ab, edges), edges, weight, d_out)
    return d_ab.sum_to_size(ab.shape), d_weight


def spin2_sum_forward(
    ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor, out: Tensor
) -> None:
    _forward(ab, edges, weight, out, v, spin2)


def spin2_sum_backward(
    ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor, d_out: Tensor
) -> tuple[Tensor, ...]:
    return _backward(ab, edges, weight, d_out, v, spin2)
