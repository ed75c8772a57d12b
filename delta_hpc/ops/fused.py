"""Autograd over a device's kernels. Backward passes recompute, so nothing is kept per edge."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from delta_hpc.ops.interface import Edges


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
        inputs = [x.contiguous() for x in inputs]
        return _Dense.apply(self.device, rows, relu, weight.contiguous(), residual, *inputs)

    def neighbour_sum(self, ab: Tensor, edges: Edges, weight: Tensor, rows: int) -> Tensor:
        return _NeighbourSum.apply(self.device, edges, rows, ab, weight.contiguous())

    def spin2_sum(
        self, ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor
    ) -> Tensor:
        weights = weight.contiguous(), v.contiguous()
        return _Spin2Sum.apply(self.device, edges, spin2.contiguous(), ab, *weights)
