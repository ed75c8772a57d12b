"""Autograd over a device's kernels. Backward passes recompute, so nothing is kept per edge."""

from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from delta_hpc.ops.interface import Edges

# The kernels address memory without bounds checks: the CPU's in vectors of 16 floats, and the
# GPU's in blocks whose sides are powers of two.
NARROWEST = 16
MOST_DENSE_INPUTS = 3


def _kernel_width(width: int) -> int:
    """The narrowest width of the kernels that holds `width`."""
    return max(NARROWEST, 1 << (width - 1).bit_length())


def _require(holds: bool, operation: str, need: str, *tensors: Tensor) -> None:
    if not holds:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise ValueError(f"ops.{operation} needs {need}, but got the shapes {shapes}.")


def _check_edges(operation: str, ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> None:
    inputs, width = weight.shape
    _require(width == _kernel_width(width), operation, "16, 32, 64, ... channels", weight)
    _require(ab.shape[1] == 2 * width, operation, "ab twice as wide as weight", ab, weight)
    matching = inputs in (1, 3) and inputs == edges.inputs.shape[2]
    _require(matching, operation, "1 or 3 edge inputs, each with its weights", edges.inputs, weight)
    enough = rows <= len(edges.table) and (len(ab) == 1 or len(ab) >= rows)
    _require(enough, operation, f"edges and ab for {rows} rows", edges.table, ab)


def _widened(
    inputs: Sequence[Tensor], weight: Tensor, residual: Tensor | None
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """The same layer, padded with zeros wherever the kernels would write whole vectors."""
    *blocks, bias = weight.tensor_split(list(accumulate(x.shape[1] for x in inputs)))
    widened = list(inputs)
    for i, x in enumerate(inputs):
        if x.requires_grad:
            extra = -x.shape[1] % NARROWEST
            widened[i] = pad(x, (0, extra))
            blocks[i] = pad(blocks[i], (0, 0, 0, extra))
    more_outputs = 0, _kernel_width(weight.shape[1]) - weight.shape[1]
    weight = pad(torch.cat([*blocks, bias]), more_outputs)
    return widened, weight, None if residual is None else pad(residual, more_outputs)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        device: ModuleType,
        rows: int,
        relu: bool,
        weight: Tensor,
        residual: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        out = weight.new_empty(rows, weight.shape[1])
        device.dense_forward(inputs, weight, residual, relu, out)
        ctx.device, ctx.residual_rows = device, None if residual is None else len(residual)
        ctx.save_for_backward(weight, out if relu else None, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, rectified, *inputs = ctx.saved_tensors
        d_out, rows = d_out.contiguous(), len(d_out)
        d_inputs = [
            torch.empty_like(x) if needed else None
            for x, needed in zip(inputs, ctx.needs_input_grad[5:])
        ]
        for d_input in d_inputs:
            if d_input is not None and len(d_input) > rows:
                d_input[rows:] = 0
        d_weight = ctx.device.dense_backward(inputs, weight, rectified, d_out, d_inputs)
        d_residual = None
        if ctx.residual_rows is not None:
            d_residual = torch.cat(
                [d_out, d_out.new_zeros(ctx.residual_rows - rows, d_out.shape[1])]
            )
        return None, None, None, d_weight, d_residual, *d_inputs


class _NeighbourSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, device: ModuleType, edges: Edges, rows: int, ab: Tensor, weight: Tensor
    ) -> Tensor:
        out = ab.new_empty(rows, weight.shape[1])
        device.neighbour_sum_forward(ab, edges, weight, out)
        ctx.device, ctx.edges = device, edges
        ctx.save_for_backward(ab, weight)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        ab, weight = ctx.saved_tensors
        gradients = ctx.device.neighbour_sum_backward(ab, ctx.edges, weight, d_out.contiguous())
        return None, None, None, *gradients


class _Spin2Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        device: ModuleType,
        edges: Edges,
        spin2: Tensor,
        ab: Tensor,
        weight: Tensor,
        v: Tensor,
    ) -> Tensor:
        out = ab.new_empty(2, len(spin2), weight.shape[1])
        device.spin2_sum_forward(ab, edges, weight, v, spin2, out)
        ctx.device, ctx.edges = device, edges
        ctx.save_for_backward(ab, weight, v, spin2)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        ab, *rest = ctx.saved_tensors
        gradients = ctx.device.spin2_sum_backward(ab, ctx.edges, *rest, d_out.contiguous())
        return None, None, None, *gradients


class FusedOps:
    """`Ops` on the kernels of `device`, which is the module `cpu` or `cuda`."""

    def __init__(self, device: ModuleType) -> None:
        self.device = device
        self.name = device.NAME

    def edges(self, table: Tensor, inputs: Tensor, senders: int) -> Edges:
        return self.device.edges(table.contiguous(), inputs.contiguous(), senders)

    def dense(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        rows: int,
        *,
        relu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        width = weight.shape[1]
        bias_rows = len(weight) - sum(x.shape[1] for x in inputs)
        fitting = len(inputs) <= MOST_DENSE_INPUTS and bias_rows in (0, 1)
        _require(fitting, "dense", "up to 3 inputs, with a weight row each", *inputs, weight)
        _require(all(len(x) >= rows for x in inputs), "dense", f"{rows} rows", *inputs)
        if residual is not None:
            fitting = len(residual) >= rows and residual.shape[1] == width and not relu
            _require(fitting, "dense", "a residual like its output, and no relu", residual, weight)
            residual = residual.contiguous()
        ragged = any(x.requires_grad and x.shape[1] % NARROWEST for x in inputs)
        if ragged or width != _kernel_width(width):
            inputs, weight, residual = _widened(inputs, weight, residual)
        inputs = [x.contiguous() for x in inputs]
        out = _Dense.apply(self.device, rows, relu, weight.contiguous(), residual, *inputs)
        return out if out.shape[1] == width else out[:, :width]

    def neighbour_sum(self, ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> Tensor:
        _check_edges("neighbour_sum", ab, edges, weight, rows)
        return _NeighbourSum.apply(self.device, edges, rows, ab.contiguous(), weight.contiguous())

    def spin2_sum(
        self, ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor
    ) -> Tensor:
        _check_edges("spin2_sum", ab, edges, weight, len(spin2))
        width = weight.shape[1]
        _require(v.shape == (width + 1, width), "spin2_sum", "v of [C + 1, C]", v, weight)
        tensors = (tensor.contiguous() for tensor in (spin2, ab, weight, v))
        return _Spin2Sum.apply(self.device, edges, *tensors)
