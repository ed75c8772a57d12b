"""From a column as it was saved to numbers, angles, text or IDs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.errors import InputError

_BLANKS = pa.array(["", "--", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "nan", "NaN"])
TRUE_WORDS, FALSE_WORDS = ("true", "t", "1"), ("false", "f", "0")
_SENTINELS = np.array(
    [-99, -99.9, -99.99, -99.999]
    + [sign * nines for sign in (-1, 1) for nines in (999, 999.9, 9999, 99999, 999999)],
    np.float32,
)
_HUGE = 1e19
_SEXAGESIMAL = (
    r"^(?P<sign>[+\-\x{2212}]?)(?P<whole>\d+)(?P<mark>[:hd° ])\s*(?P<minutes>\d+\.?\d*)"
    r"""(?:[:m'\x{2032} ]\s*(?P<seconds>\d+\.?\d*))?[ms'"\x{2032}\x{2033}]?$"""
)


def plain(column: pa.ChunkedArray) -> pa.Array:
    """One array without a dictionary. Text is trimmed, and null where it is blank."""
    array = column.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if any(word in str(array.type) for word in ("string", "binary")) and not array.type.num_fields:
        array = pc.utf8_trim(array.cast(pa.string()), " \t\0")
        array = pc.if_else(pc.is_in(array, _BLANKS), None, array)
    return array


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type)


def _text_to_float(name: str, array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.float64())
    except pa.ArrowInvalid as error:
        words = pc.utf8_lower(array)
        if pc.all(pc.is_in(words.drop_null(), pa.array(TRUE_WORDS + FALSE_WORDS))).as_py():
            return pc.if_else(words.is_valid(), pc.is_in(words, pa.array(TRUE_WORDS)), None)
        value = str(error).partition("string: ")[2].partition(" as a scalar")[0][:60]
        raise InputError(
            f"the column {name!r} holds {value}, which is not a number. "
            "Write numbers with a decimal point and no units or separators."
        ) from error


def numbers(name: str, array: pa.Array) -> np.ndarray:
    """float64, with NaN for nulls."""
    if is_text(array):
        array = _text_to_float(name, array)
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the column {name!r} holds {array.type}, not numbers.") from error


def without_sentinels(values: np.ndarray) -> np.ndarray:
    """NaN in place of infinities and of the -99, 999999 or 1e20 that surveys write for 'none'."""
    large = np.flatnonzero(np.abs(values) >= 99)
    if len(large) == 0:
        return values
    suspects = np.clip(values[large], -_HUGE, _HUGE)
    missing = np.isin(suspects.astype(np.float32), _SENTINELS) | (np.abs(suspects) == _HUGE)
    values = values.copy()
    values[large[missing]] = np.nan
    return values


def measured(name: str, array: pa.Array) -> np.ndarray:
    return without_sentinels(numbers(name, array))


def degrees(name: str, array: pa.Array, *, hours: bool) -> np.ndarray:
    """Decimal degrees, or sexagesimal text, which is in hours if `hours` unless marked `d`."""
    if not is_text(array):
        return numbers(name, array)
    try:
        return array.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        parts = pc.extract_regex(array, _SEXAGESIMAL)
    values = numbers(name, pc.if_else(parts.is_valid(), None, array)).copy()
    rows = parts.is_valid().to_numpy(zero_copy_only=False)
    sign, whole, mark, minutes, seconds = parts.filter(rows).flatten()
    whole, minutes = numbers(name, whole), numbers(name, minutes)
    seconds = numbers(name, pc.utf8_lpad(seconds, 1, "0"))
    mark = mark.to_numpy(zero_copy_only=False)
    in_hours = (mark == "h") | (hours & (mark != "d") & (mark != "°"))
    wrong = (minutes > 60) | (seconds > 60) | (in_hours & (whole + minutes / 60 > 24))
    if wrong.any():
        raise InputError(
            f"the column {name!r} holds {array.filter(rows)[int(wrong.argmax())].as_py()!r}, "
            f"which is not {'hours' if hours else 'degrees'}, minutes and seconds."
        )
    negative = pc.is_in(sign, pa.array(["-", "\u2212"])).to_numpy(zero_copy_only=False)
    size = (whole + minutes / 60 + seconds / 3600) * np.where(in_hours, 15, 1)
    values[rows] = np.where(negative, -size, size)
    return values


def identifiers(name: str, array: pa.Array, *, from_text: bool) -> pa.Array:
    """int64, uint64 or text: whichever keeps every ID exactly."""
    if pa.types.is_floating(array.type):
        values = numbers(name, array)
        exact_below = 2.0 ** (np.finfo(f"f{array.type.byte_width}").nmant + 1)
        inexact = (np.abs(values) >= exact_below) | (np.abs(values - np.trunc(values)) > 0)
        if inexact.any():
            raise InputError(
                f"the ID column {name!r} holds floats such as {values[inexact][0]:.17g}, which "
                "may have lost digits. Save it as integers or text, or leave `id` out."
            )
        return pa.array(values, from_pandas=True).cast(pa.int64())
    if pa.types.is_uint64(array.type):
        return array
    if pa.types.is_integer(array.type) or pa.types.is_null(array.type):
        return array.cast(pa.int64())
    text = labels(name, array)
    return as_integers(text) if from_text else text


def as_integers(text: pa.Array) -> pa.Array:
    """Integers, if writing them out gives the same text back: 007 stays text."""
    for integer in pa.int64(), pa.uint64():
        try:
            values = text.cast(integer)
        except pa.ArrowInvalid:
            continue
        if values.cast(pa.string()) == text:
            return values
    return text


def labels(name: str, array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.string())
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the column {name!r} holds {array.type}, not one value a row.") from error
