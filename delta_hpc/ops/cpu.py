"""Hands tensors to the Numba kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from delta_hpc.ops import numba_network as kernels
from delta_hpc.ops.interface import Edges

NAME = "Numba kernels"
_NOTHING = np.empty((0, 0), np.float32)


def _array(tensor: Tensor | None) -> np.ndarray:
    if tensor is None:
        return _NOTHING
    if tensor.dtype != torch.float32:
        raise TypeError(f"the kernels take float32, not {tensor.dtype}")
    return tensor.detach().numpy()


def _three(tensors: Sequence[Tensor | None]) -> tuple[np.ndarray, ...]:
    """Always three arrays, so that Numba compiles one kernel."""
    return (*map(_array, tensors), *[_NOTHING] * (3 - len(tensors)))


def _scratch(*shape: int) -> np.ndarray:
    return torch.empty(shape).numpy()  # torch aligns to a cache line; NumPy does not


def _edge_arguments(ab: Tensor, edges: Edges, weight: Tensor) -> tuple[np.ndarray, ...]:
    padded = np.zeros((3, weight.shape[1]), np.float32)
    padded[: len(weight)] = _array(weight)
    return _array(ab), edges.table.numpy(), _array(edges.inputs), padded


def _edge_scratch(edges: Edges, weight: Tensor) -> np.ndarray:
    return _scratch(3, (kernels.EDGE_ROWS * edges.table.shape[1] + 1) * weight.shape[1])


def edges(table: Tensor, inputs: Tensor, senders: int) -> Edges:
    return Edges(table, inputs)


def dense_forward(
    inputs: Sequence[Tensor], weight: Tensor, residual: Tensor | None, relu: bool, out: Tensor
) -> None:
    kernels.dense_forward(_three(inputs), _array(weight), _array(residual), relu, _array(out))


def dense_backward(
    inputs: Sequence[Tensor],
    weight: Tensor,
    rectified: Tensor | None,
    d_out: Tensor,
    d_inputs: Sequence[Tensor | None],
) -> Tensor:
    blocks = np.split(_array(weight), np.cumsum([x.shape[1] for x in inputs]))
    transposed = torch.tensor(np.concatenate([block.T.ravel() for block in blocks]))
    d_weight = torch.zeros_like(weight)
    kernels.dense_backward(
        _three(inputs),
        _array(transposed),
        _array(rectified),
        _array(d_out),
        _three(d_inputs),
        _array(d_weight),
        _scratch(kernels.DENSE_ROWS, weight.shape[1]),
    )
    return d_weight


def neighbour_sum_forward(ab: Tensor, edges: Edges, weight: Tensor, out: Tensor) -> None:
    kernels.neighbour_sum_forward(*_edge_arguments(ab, edges, weight), _array(out))


def neighbour_sum_backward(
    ab: Tensor, edges: Edges, weight: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor]:
    d_ab, d_weight = torch.zeros_like(ab), torch.zeros(3, weight.shape[1])
    kernels.neighbour_sum_backward(
        *_edge_arguments(ab, edges, weight), *map(_array, (d_out, d_ab, d_weight))
    )
    return d_ab, d_weight[: len(weight)]


def spin2_sum_forward(
    ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor, out: Tensor
) -> None:
    kernels.spin2_sum_forward(
        *_edge_arguments(ab, edges, weight),
        *map(_array, (v, spin2, out)),
        _edge_scratch(edges, weight),
    )


def spin2_sum_backward(
    ab: Tensor, edges: Edges, weight: Tensor, v: Tensor, spin2: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_ab, d_weight, d_v = torch.zeros_like(ab), torch.zeros(3, v.shape[1]), torch.zeros_like(v)
    kernels.spin2_sum_backward(
        *_edge_arguments(ab, edges, weight),
        *map(_array, (v, v[:-1].T.contiguous(), spin2, d_out, d_ab, d_weight, d_v)),
        _edge_scratch(edges, weight),
    )
    return d_ab, d_weight[: len(weight)], d_v
