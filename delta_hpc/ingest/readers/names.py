"""From a column's name in a config to its place in a file.

A name is a column (`RA`), an element of a vector (`e[0]`) or a field of a struct (`shape.e1`).
"""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.errors import InputError

MAX_COLUMNS = 10_000
_LAST_STEP = re.compile(r"(?P<rest>.+)(?:\[(?P<index>\d{1,9})\]|\.(?P<field>[^.\[\]]+))", re.DOTALL)
_COLUMN_NUMBER = re.compile(r"\(\d+\)$")  # halo finders write Xc(6)


class Place(NamedTuple):
    column: str  # as the file spells it
    steps: tuple[int | str, ...] = ()  # elements and fields within it
    mask: str | None = None  # the column in which astropy saved its mask

    @property
    def columns(self) -> list[str]:
        return [self.column, self.mask] if self.mask else [self.column]


def find_column(wanted: str, names: Collection[str]) -> str | None:
    """The exact name, or else the one that differs only in case or by a column number."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"it has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    lower = wanted.lower()
    matches = (
        [name for name in names if name == wanted]
        or [name for name in names if name.lower() == lower]
        or [name for name in names if _COLUMN_NUMBER.sub("", name).lower() == lower]
    )
    if len(matches) > 1:
        raise InputError(f"the column {wanted!r} could be any of {matches}. Make the name unique.")
    return matches[0] if matches else None


def find_place(wanted: str, names: Collection[str]) -> Place | None:
    steps: list[int | str] = []
    while (column := find_column(wanted, names)) is None:
        last = _LAST_STEP.fullmatch(wanted)
        if last is None:
            return None
        steps.insert(0, last["field"] or int(last["index"]))
        wanted = last["rest"]
    return Place(column, tuple(steps), find_column(f"{column}.mask", names))


@lru_cache(maxsize=64)  # the files of one survey have the same columns
def count_found(wanted: tuple[str, ...], names: tuple[str, ...]) -> int:
    return sum(1 for name in wanted if find_place(name, names))


@lru_cache(maxsize=64)
def require_places(wanted: tuple[str, ...], names: tuple[str, ...]) -> dict[str, Place]:
    places = {}
    for column in wanted:
        place = find_place(column, names)
        if place is None:
            lowered = {name.lower()[:200]: name for name in names}
            close = [lowered[name] for name in difflib.get_close_matches(column.lower(), lowered)]
            shown = ", ".join(repr(name[:40]) for name in close or names[:30])
            raise InputError(
                f"there is no column {column!r}. "
                f"{'The closest are' if close else 'Its columns include'}: {shown}."
            )
        places[column] = place
    return places


def complete_tables(tables: Mapping[str, Sequence[str]], wanted: tuple[str, ...]) -> list[str]:
    """The tables that have every column."""
    return [t for t, names in tables.items() if count_found(wanted, tuple(names)) == len(wanted)]


def several_tables(tables: Sequence[str]) -> InputError:
    return InputError(f"the tables {list(tables)} all have these columns. Name one with `table`.")


def element_index(name: str, steps: Sequence[int | str], shape: Sequence[int]) -> tuple[int, ...]:
    """The index that `steps` name within a row of this shape. A vector of one needs none."""
    padded = [*steps, *[0 for length in shape[len(steps) :] if length == 1]]
    index = tuple(step for step in padded if isinstance(step, int))
    if len(index) == len(padded) == len(shape) and all(i < n for i, n in zip(index, shape)):
        return index
    if not shape:
        raise InputError(f"{name!r} names an element, but that column holds one value a row.")
    first = re.sub(r"(\[\d+\])+$", "", name) + "[0]" * len(shape)
    raise InputError(
        f"the column of {name!r} holds {' x '.join(map(str, shape))} values in each row. "
        f"Name one of them, counting from 0, as in {first!r}."
    )


def numpy_element(name: str, values: np.ndarray, steps: Sequence[int | str]) -> np.ndarray:
    """[rows]: what `steps` name within an array that has a row for each galaxy."""
    remaining = list(steps)
    while remaining and isinstance(remaining[0], str) and values.dtype.names:
        values = values[_field(name, str(remaining.pop(0)), values.dtype.names)]
    for index in element_index(name, remaining, values.shape[1:]):
        values = values[:, index]
    return values


def arrow_element(name: str, array: pa.Array, steps: Sequence[int | str]) -> pa.Array:
    """What `steps` name within Arrow's structs and lists. A list that is too short gives null."""
    for step in steps:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(step, str) and pa.types.is_struct(array.type):
            array = pc.struct_field(array, [_field(name, step, [f.name for f in array.type])])
        elif isinstance(step, int) and "list" in str(array.type).partition("<")[0]:
            if pa.types.is_fixed_size_list(array.type):
                element_index(name, [step], [array.type.list_size])
            long_enough = pc.greater(pc.list_value_length(array), step).fill_null(False)
            found = pc.list_element(array.filter(long_enough), step)
            present = long_enough.to_numpy(zero_copy_only=False)
            array = found.take(pa.array(present.cumsum() - 1, mask=~present))
        else:
            raise InputError(f"{name!r} names no element of a column that holds {array.type}.")
    if pa.types.is_fixed_size_list(array.type) and array.type.list_size == 1:
        return arrow_element(name, array, [0])
    if array.type.num_fields:
        inner = f".{array.type[0].name}" if pa.types.is_struct(array.type) else "[0]"
        raise InputError(
            f"the column {name!r} holds {array.type}. Name one value, as in {name + inner!r}."
        )
    return array


def _field(name: str, wanted: str, fields: Sequence[str]) -> str:
    found = find_column(wanted, fields)
    if found is None:
        raise InputError(f"there is no field {wanted!r} for {name!r}. The fields are {fields}.")
    return found


def masked(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Null where astropy's mask column is true. In text it is spelled True or False."""
    return pc.if_else(mask.cast(pa.bool_()), None, values)
