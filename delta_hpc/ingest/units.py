"""Units as files spell them, and which unit a column is read in.

The file's unit is honoured, the config may state one, and the two must agree.
"""

import math
import re
from functools import cache
from typing import NamedTuple

from delta_hpc.constants import scientific
from delta_hpc.errors import InputError

ANGLE, LENGTH, LENGTH_OVER_H, OTHER = "an angle", "a length", "a length over h", "other"
# Spellings that astropy does not know, or takes for something else: its "h" is a time.
ANGLE_SPELLINGS = scientific(
    {
        "deg": "d|deg|degs|degrees?|decimal degrees?|°",
        "rad": "rads?|radians?",
        "hour": "h|hrs?|hours?|hourangle|decimal hours?",
    }
)
_DEGREES = {"deg": 1.0, "rad": 180 / math.pi, "hour": 15.0}
_MPC = {"pc": 1e-6, "kpc": 1e-3, "mpc": 1.0, "gpc": 1e3}
_PER_H = r"(?:little)?h(?:100)?(?:\*\*|\^)?-1"
_LENGTH = re.compile(
    rf"(?P<before>{_PER_H})?(?:comoving|c|a)?(?P<unit>[kmg]?pc)(?:com|cm|a)?"
    rf"(?P<after>/(?:little)?h(?:100)?|{_PER_H})?(?:comoving)?"
)
_SKY_FRAME = re.compile(r"[\s,]*[\[(]?\b(?:j2000(?:\.0)?|icrs|fk5)\b[\])]?")


class Unit(NamedTuple):
    kind: str
    size: float  # in degrees, Mpc or Mpc/h

    def agrees(self, other: "Unit") -> bool:
        return self.kind == other.kind and math.isclose(self.size, other.size)


DEGREE = Unit(ANGLE, 1.0)
MPC_OVER_H = Unit(LENGTH_OVER_H, 1.0)


def _common(text: str) -> Unit | None:
    text = _SKY_FRAME.sub("", text.lower()).strip(" \"'[]()")
    for name, spellings in ANGLE_SPELLINGS.items():
        if re.fullmatch(spellings, text):
            return Unit(ANGLE, _DEGREES[name])
    if length := _LENGTH.fullmatch(re.sub(r"[\s.(){}$,]|(?<!\*)\*(?!\*)", "", text)):
        over_h = length["before"] or length["after"]
        return Unit(LENGTH_OVER_H if over_h else LENGTH, _MPC[length["unit"]])
    return None


def is_unit(text: str) -> bool:
    """Whether this field marks its line of a text table as the line of units."""
    if text.strip("\"'") in ("h:m:s", "d:m:s", "mag", "km/s"):
        return True
    return len(text) > 1 and _common(text) is not None  # one letter may be a galaxy's class


@cache
def parse(text: str) -> Unit | None:
    """None if the text names no unit that is known, as "", "---" and "J2000" do not."""
    if (unit := _common(text)) or not re.search(r"[a-z]", text, re.IGNORECASE) or len(text) > 100:
        return unit
    from astropy import units

    for dialect in "generic", "cds":
        parsed = units.Unit(text, format=dialect, parse_strict="silent")
        if isinstance(parsed, units.UnrecognizedUnit) or parsed == units.one:
            continue
        for kind, base in (ANGLE, units.deg), (LENGTH, units.Mpc):
            if parsed.is_equivalent(base):
                return Unit(kind, parsed.to(base))
        if parsed.physical_type != "unknown":  # J2000 would be joules to the 2000th power
            return Unit(OTHER, 1.0)
    return None


def stated_unit(column: str, in_file: str) -> str:
    """The unit that the file gives a column, or that its name ends in, as in `RA [rad]`."""
    in_name = re.search(r"[\[(]([^\[\]()]+)[\])]$", column)
    return in_name[1] if not in_file and in_name and is_unit(in_name[1]) else in_file


def agreed(column: str, in_file: str, in_config: str | None, key: str) -> Unit | None:
    """The unit that the file or the config's `key` states; None if neither does."""
    from_file, from_config = parse(in_file), parse(in_config or "")
    if from_file and from_config and not from_file.agrees(from_config):
        raise InputError(
            f"the file gives the column {column!r} in {in_file}, but {key} is {in_config}. "
            "Correct whichever is wrong."
        )
    return from_file or from_config


def degrees_per_unit(column: str, in_file: str, unit: Unit) -> float:
    if unit.kind != ANGLE:
        raise InputError(f"the file gives the column {column!r} in {in_file}, which is no angle.")
    return unit.size


def mpc_over_h_per_unit(column: str, in_file: str, unit: Unit, h: float | None) -> float:
    if unit.kind not in (LENGTH, LENGTH_OVER_H):
        raise InputError(f"the file gives the column {column!r} in {in_file}, which is no length.")
    if unit.kind == LENGTH and h is None:
        raise InputError(
            f"the file gives the column {column!r} in {in_file}, without h. Give position.h, as "
            f"in h: 0.7; or h: 1 if the values are in fact in {in_file}/h."
        )
    if unit.kind == LENGTH_OVER_H and h is not None:
        raise InputError(
            f"position.h is for lengths in Mpc or kpc, but {column!r} is read in "
            f"{in_file or 'Mpc/h'}. Give position.unit, or remove h."
        )
    return unit.size * (h or 1.0)
