"""What a model sees around a galaxy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Neighbourhood:
    k: int
    max_distance: float | None  # Mpc/h
    wide: bool  # whether it uses the wide quadrupoles
