"""Reaching every tensor of a tile, whatever dataclasses and tuples a model keeps them in."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor


def map_tensors(holder: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `holder` with each tensor changed."""
    if isinstance(holder, Tensor):
        return change(holder)
    if is_dataclass(holder) and not isinstance(holder, type):
        values = {field.name: getattr(holder, field.name) for field in fields(holder)}
        return replace(holder, **map_tensors(values, change))
    if isinstance(holder, dict):
        return {name: map_tensors(value, change) for name, value in holder.items()}
    if isinstance(holder, list | tuple):
        build = getattr(holder, "_make", type(holder))  # a named tuple has `_make`
        return build(map_tensors(value, change) for value in holder)
    return holder


def tensors_in(holder: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(holder, note)
    return found
