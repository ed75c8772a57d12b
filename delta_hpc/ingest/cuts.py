"""The `where` cuts. They are parsed, never evaluated as code."""

import operator
import re
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.errors import InputError
from delta_hpc.ingest import values

_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,"'()\[\]<>=!&|]+)"""
_CUT = re.compile(
    rf"""\s*(?P<column>"[^"]+"|[\w.+-]+)\s*(?:&\s*(?P<mask>\d{{1,18}})\s*)?
    (?:(?P<test>==|!=|<=|>=|<|>)\s*(?P<value>{_VALUE})
    |(?<=\s)(?P<member>in|not\ in)\s*
    [\[(]\s*(?P<values>{_VALUE}(?:\s*,\s*{_VALUE})*)\s*[\])])\s*""",
    re.VERBOSE,
)
_ORDERINGS: dict[str, Any] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _number(word: str) -> int | float | None:
    if word.lower() in ("true", "false"):
        return int(word.lower() == "true")
    for parse in int, float:
        try:
            return parse(word)
        except ValueError:
            continue
    return None


@dataclass(frozen=True)
class Cut:
    text: str
    column: str
    mask: int | None
    test: str
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Cut":
        found = _CUT.fullmatch(text)
        if not found:
            raise InputError(
                f"where: cannot read the cut {text!r}. Write one comparison in each, such as "
                '"Z > 0.1", "TYPE == GALAXY", "TYPE in [EXP, DEV]" or "MASKBITS & 6 == 0".'
            )
        words = re.findall(_VALUE, found["value"] or found["values"])
        mask = int(found["mask"]) if found["mask"] else None
        test = found["test"] or found["member"]
        return cls(text, found["column"].strip('"'), mask, test, tuple(words))

    def passes(self, array: pa.Array) -> np.ndarray:
        """A row whose value is missing fails every cut."""
        numbers = [_number(word) for word in self.words]
        present = array.is_valid().to_numpy(zero_copy_only=False)
        if pa.types.is_boolean(array.type):
            numbers = [{"T": 1, "F": 0}.get(w, n) for w, n in zip(self.words, numbers)]
        if None in numbers:
            if not values.is_text(array) or self.test in _ORDERINGS or self.mask is not None:
                raise InputError(f"the cut {self.text!r} needs a number for {self.column!r}.")
            words = pa.array([word.strip("\"'") for word in self.words])
            equal = pc.is_in(array, words).to_numpy(zero_copy_only=False)
        else:
            column = self._numeric(array)
            present = present & (column == column)
            if self.test in _ORDERINGS:
                return present & _ORDERINGS[self.test](column, numbers[0])
            equal = reduce(operator.or_, (column == number for number in numbers))
        return present & (equal if self.test in ("==", "in") else ~equal)

    def _numeric(self, array: pa.Array) -> np.ndarray:
        """In the column's own type: an ID keeps its digits, and float32's 0.1 equals 0.1."""
        array = values.as_integers(array) if values.is_text(array) else array
        if pa.types.is_integer(array.type):
            column = array.fill_null(0).to_numpy()
            return column if self.mask is None else column.astype(np.int64) & self.mask
        if self.mask is not None:
            raise InputError(f"the cut {self.text!r} needs integers in {self.column!r}.")
        if pa.types.is_floating(array.type):
            return array.to_numpy(zero_copy_only=False)
        return values.numbers(self.column, array)
