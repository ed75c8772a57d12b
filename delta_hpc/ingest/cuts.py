"""The `where` cuts. They are parsed, never evaluated as code."""

import operator
import re
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.constants import scientific
from delta_hpc.errors import InputError
from delta_hpc.ingest import missing, values
from delta_hpc.ingest.tally import Tally

# Among integers, such as counts of particles, these may be values: see `missing.Placeholders`.
POSSIBLE_COUNTS = scientific([999, 9999, 99999])

_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,"'()\[\]<>=!&|]+)"""
_CUT = re.compile(
    rf"""\s*(?P<column>"[^"]+"|[\w.+/-]+(?:\[\w+\]|\(\w+\)|\.\w+)*)\s*(?:&\s*(?P<mask>\d{{1,18}})\s*)?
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
_NUMBERS_SEEN, _WORDS_SEEN = "numbers for the cut ", "words for the cut "


def _number(word: str) -> int | float | None:
    if word.lower() in ("true", "false"):
        return 1 if word.lower() == "true" else 0
    for parse in int, float:
        try:
            number = parse(word)
        except ValueError:
            continue
        return number if number == number else None  # nothing compares with NaN
    return None


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Cut:
    text: str
    column: str
    mask: int | None
    test: str
    words: tuple[str, ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Cut":
        found = _CUT.fullmatch(text)
        if not found:
            raise InputError(
                f"where: cannot read the cut {text!r}. Write one comparison in each, such as "
                '"Z > 0.1", "TYPE == GALAXY", "TYPE in [EXP, DEV]" or "MASKBITS & 6 == 0".'
            )
        words = re.findall(_VALUE, found["value"] or found["values"])
        mask = int(found["mask"]) if found["mask"] else None
        test = found["test"] or found["member"]
        return Cut(text, found["column"].strip('"'), mask, test, tuple(words))

    def apply(
        self,
        array: pa.Array,
        placeholders: missing.Placeholders,
        *,
        has_sentinels: bool = True,
        is_coordinate: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a value, and which pass the comparison. A kept row must do both."""
        numbers = [_number(word) for word in self.words]
        if None in numbers:
            if self.test in _ORDERINGS or self.mask is not None:
                raise self._needs_a_number()
            present, equal = self._equals_words(array, placeholders.tally)
            return present, equal if self.test in ("==", "in") else ~equal
        column, present = self._numeric(array)
        if column.dtype.kind == "f":  # a cut at 1e42 shows that huge values are ordinary here
            is_huge = any(abs(number or 0) >= missing.HUGE for number in numbers)
            present &= np.isfinite(column) if is_huge else missing.is_number(column)
        if self.mask is not None:
            if column.dtype.kind == "f":
                raise InputError(f"the cut {self.text!r} needs integers in {self.column!r}.")
            column = column.astype(np.int64) & self.mask
        elif is_coordinate:
            present &= ~placeholders.find(self.column, column, present)
        elif has_sentinels:
            present &= ~self._sentinels(column, present, placeholders)
        if self.test in _ORDERINGS:
            return present, _ORDERINGS[self.test](column, numbers[0])
        equal = reduce(operator.or_, (column == number for number in numbers))
        return present, equal if self.test in ("==", "in") else ~equal

    def _sentinels(
        self, column: np.ndarray, present: np.ndarray, placeholders: missing.Placeholders
    ) -> np.ndarray:
        if self.test in ("==", "in"):  # a sentinel passes only where the cut asks for it
            named = np.array([_number(word) for word in self.words], float)
            if missing.is_sentinel(named).any():
                return np.zeros(len(column), bool)
        found = missing.is_sentinel(column)
        if column.dtype.kind == "f":
            return found
        unsure = np.zeros(len(column), bool)
        unsure[found] = np.isin(column[found], POSSIBLE_COUNTS)
        certain = found & ~unsure
        return certain | placeholders.find(self.column, column, present & ~certain)

    def _needs_a_number(self) -> InputError:
        return InputError(
            f"the cut {self.text!r} needs a number for {self.column!r}, or true or false. "
            "A cut cannot compare two columns."
        )

    def _asks_for_blanks(self, words: list[str]) -> bool:
        """As a sentinel does, missing text passes only where the cut names it."""
        if self.test not in ("==", "in"):
            return False
        for word in words:
            if word and word in missing.BLANK_WORDS:
                raise InputError(
                    f"the cut {self.text!r} names {word!r}, which is read as a missing value. "
                    'To keep the rows whose text is missing, write "" in its place.'
                )
        return "" in words

    def _equals_words(self, array: pa.Array, tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        words = [word.strip("\"'") for word in self.words]
        truths = [values.as_truth(word) for word in words]
        present = _to_numpy(array.is_valid())
        asks_for_blanks = self._asks_for_blanks(words)
        if None not in truths:
            truth = values.text_as_truth(array) if values.is_text(array) else array
            if truth is not None and pa.types.is_boolean(truth.type):
                return present, _to_numpy(pc.is_in(truth, pa.array(truths)))
        if not present.any():
            kept = np.full(len(array), asks_for_blanks)
            return kept, kept
        if not values.is_text(array):
            raise self._needs_a_number()
        equal = _to_numpy(pc.is_in(array, pa.array(words)))
        only_numbers = not equal.any() and values.holds_numbers(array)
        tally.count((_NUMBERS_SEEN if only_numbers else _WORDS_SEEN) + self.text, 1)
        if asks_for_blanks:
            return np.ones(len(array), bool), equal | ~present
        return present, equal

    def check(self, tally: Tally) -> None:
        """Text files have no types: only all their rows show that a column holds numbers."""
        if tally.counts[_NUMBERS_SEEN + self.text] and not tally.counts[_WORDS_SEEN + self.text]:
            raise self._needs_a_number()

    def _numeric(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The values and which are not null.

        They keep the column's type: an ID keeps its digits, and float32's 0.1 equals 0.1.
        """
        if values.is_text(array):
            array = values.text_as_numbers(self.column, array, exact=True)
        present = _to_numpy(array.is_valid()).copy()
        if pa.types.is_boolean(array.type):
            array = array.cast(pa.int8())
        if pa.types.is_integer(array.type):
            return array.fill_null(0).to_numpy(), present
        if pa.types.is_floating(array.type):
            return _to_numpy(array), present
        return values.numbers(self.column, array), present
