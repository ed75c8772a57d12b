"""What describes a whole set of predictions. This module needs no torch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from delta_hpc.formats import VERSION_KEY, Format

PREDICTIONS_FORMAT = Format()
ABOUT = "_about.json"  # Parquet readers skip names that start with _


@dataclass(frozen=True)
class Response:
    """How much of a shear shows in the predicted, and in the observed, ellipticity."""

    r_ia: float
    r_ia_error: float
    r_e: float


@dataclass(frozen=True)
class About:
    frame: str
    kind: str | None  # of the ellipticities: shear, distortion or angle
    tiles: str  # the survey tiles, in words
    response: Response | None
    not_cleaned: str | None  # why there is no response

    def to_json(self) -> dict[str, Any]:
        return PREDICTIONS_FORMAT.stamped(asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        values = PREDICTIONS_FORMAT.read(folder / ABOUT)
        del values[VERSION_KEY]
        if values["response"]:
            values["response"] = Response(**values["response"])
        return cls(**values)
