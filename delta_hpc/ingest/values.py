"""From a column as it was saved to numbers, angles, labels or IDs."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.errors import InputError
from delta_hpc.ingest import missing

_BLANKS = pa.array(missing.BLANK_WORDS)
_TRUE_WORDS, _FALSE_WORDS = ["true", "t", "1"], ["false", "f", "0"]
_MINUS = "\u2212"
_SEXAGESIMAL = (
    r"^(?P<sign>[+\-\x{2212}]?)(?P<whole>\d+)(?P<mark>[:hd° ])\s*(?P<minutes>\d+\.?\d*)"
    r"""(?:[:m'\x{2032} ]\s*(?P<seconds>\d+\.?\d*))?[ms'"\x{2032}\x{2033}]?$"""
)


class NotNumbers(InputError):
    """A column that must hold numbers holds other text."""


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array without a dictionary. Text is trimmed, and null where it is blank."""
    array = column
    if isinstance(column, pa.ChunkedArray):  # combining copies even a single chunk
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if any(word in str(array.type) for word in ("string", "binary")) and not array.type.num_fields:
        try:
            array = pc.utf8_trim(array.cast(pa.string()), " \t\0\u00a0")
        except pa.ArrowInvalid as error:
            raise InputError("a column holds bytes that are not UTF-8 text.") from error
        array = pc.if_else(pc.is_in(array, _BLANKS), None, array)
    return array


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type)


def as_truth(word: str) -> bool | None:
    if word.lower() in _TRUE_WORDS + _FALSE_WORDS:
        return word.lower() in _TRUE_WORDS
    return None


def _without_blank_numbers(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, missing.NO_NUMBER), None, text)


def text_as_truth(text: pa.Array) -> pa.Array | None:
    """None unless every value is a word for true or false."""
    words = pc.utf8_lower(text)
    if pc.any(pc.invert(pc.is_in(words.drop_null(), pa.array(_TRUE_WORDS + _FALSE_WORDS)))).as_py():
        return None
    return pc.if_else(words.is_valid(), pc.is_in(words, pa.array(_TRUE_WORDS)), None)


def _cast(text: pa.Array, *types: pa.DataType) -> pa.Array | None:
    """In the first of `types` that takes every value."""
    for kind in types:
        try:
            text[:16].cast(kind)  # Arrow is slow to fail on a long column
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def text_as_numbers(name: str, text: pa.Array, *, exact: bool = False) -> pa.Array:
    """Floats or truth values; with `exact`, integers if all are."""
    types = (pa.int64(), pa.uint64(), pa.float64()) if exact else (pa.float64(),)
    if (parsed := _cast(text, *types)) is not None:
        return parsed
    text = _without_blank_numbers(text)
    if (truth := text_as_truth(text)) is not None:
        return truth
    respelled = pc.replace_substring(text, _MINUS, "-")
    respelled = pc.replace_substring_regex(respelled, r"^([-+]?[\d.]+)[dD]([-+]?\d+)$", r"\1e\2")
    if (parsed := _cast(respelled, *types)) is not None:
        return parsed
    is_number = pc.match_substring_regex(
        respelled, r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)$"
    )
    example = text.filter(pc.invert(is_number))[:1].to_pylist() or text.drop_null()[:1].to_pylist()
    raise NotNumbers(
        f"the column {name!r} holds {example[0][:60]!r}, which is not a number. "
        "Write numbers with a decimal point and no units or separators."
    )


def holds_numbers(text: pa.Array) -> bool:
    """Whether every value of this text is a number or a truth value."""
    try:
        for rows in text[:64], text:
            text_as_numbers("", rows)
    except NotNumbers:
        return False
    return True


def numbers(name: str, array: pa.Array) -> np.ndarray:
    """float64, with NaN for nulls."""
    if is_text(array):
        array = text_as_numbers(name, array)
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the column {name!r} holds {array.type}, not numbers.") from error


def measured(name: str, array: pa.Array) -> np.ndarray:
    """float64, with NaN for whatever is missing."""
    return missing.as_nan(numbers(name, array))


def angles(name: str, array: pa.Array, *, hours: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which of them were sexagesimal text.

    Those come in degrees, and the others as they were saved. Sexagesimal text is in hours if
    `hours`, unless it is marked `d`.
    """
    if not is_text(array) or (decimal := _cast(array, pa.float64())) is not None:
        return measured(name, decimal if is_text(array) else array), np.zeros(len(array), bool)
    fields = pc.extract_regex(array, _SEXAGESIMAL)
    values = measured(name, pc.if_else(fields.is_valid(), None, array)).copy()
    rows = fields.is_valid().to_numpy(zero_copy_only=False)
    sign, whole, mark, minutes, seconds = fields.filter(rows).flatten()
    whole = numbers(name, whole)
    minutes = numbers(name, minutes)
    seconds = numbers(name, pc.utf8_lpad(seconds, 1, "0"))
    mark = mark.to_numpy(zero_copy_only=False)
    in_hours = (mark == "h") | (hours & (mark != "d") & (mark != "°"))
    wrong = (minutes > 60) | (seconds > 60) | (in_hours & (whole + minutes / 60 > 24))
    if wrong.any():
        raise InputError(
            f"the column {name!r} holds {array.filter(rows)[int(wrong.argmax())].as_py()!r}, "
            f"which is not {'hours' if hours else 'degrees'}, minutes and seconds."
        )
    negative = pc.is_in(sign, pa.array(["-", _MINUS])).to_numpy(zero_copy_only=False)
    size = (whole + minutes / 60 + seconds / 3600) * np.where(in_hours, 15, 1)
    values[rows] = np.where(negative, -size, size)
    return values, rows


def _lost_digits(name: str, example: object) -> InputError:
    return InputError(
        f"the ID column {name!r} holds floats such as {example}, which may have lost digits. "
        "Save it as integers or text, or leave `id` out."
    )


def identifiers(name: str, array: pa.Array, *, from_text: bool) -> pa.Array:
    """int64, uint64 or text: whichever keeps every ID exactly."""
    if pa.types.is_floating(array.type):
        values = numbers(name, array)
        exact_below = 2.0 ** (np.finfo(f"f{array.type.byte_width}").nmant + 1)
        inexact = (np.abs(values) >= exact_below) | (np.abs(values - np.trunc(values)) > 0)
        if inexact.any():
            raise _lost_digits(name, f"{values[inexact][0]:.17g}")
        return pa.array(values, from_pandas=True).cast(pa.int64())
    if pa.types.is_uint64(array.type):
        return array
    if pa.types.is_integer(array.type) or pa.types.is_null(array.type):
        return array.cast(pa.int64())
    text = _as_text(name, array)
    if not from_text and not pa.types.is_decimal(array.type):
        return text
    integers = _cast(text, pa.int64(), pa.uint64())
    if integers is not None and integers.cast(pa.string()) == text:  # 007 stays text
        return integers
    # A spreadsheet, or pandas beside a blank, has written integers as floats.
    rounded = pc.match_substring_regex(text, r"^-?\d\.\d+[eE]\+(1[5-9]|2\d)$|^-?\d{17,}\.0$")
    if pc.any(rounded).as_py():
        raise _lost_digits(name, text.filter(rounded)[0])
    return text


def _as_text(name: str, array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.string())
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the column {name!r} holds {array.type}, not one value a row.") from error


def labels(name: str, array: pa.Array) -> pa.Array:
    """Text, with null for NaN."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
    return _as_text(name, array)


def common_labels(found: list[str]) -> dict[str, str]:
    """One spelling for labels that formats write differently: True, T and true; 1.0 and 1."""
    spelling = {label: label for label in found}
    if all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in found):
        spelling = {label: re.sub(r"\.0+$", "", label) for label in found}
    elif all(as_truth(label) is not None for label in found):
        spelling = {label: "true" if as_truth(label) else "false" for label in found}
    return spelling
