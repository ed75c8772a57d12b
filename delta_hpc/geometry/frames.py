"""Shape frames. Inside the package, shapes are `north-east` on the sky and `x-y` in a box."""

from typing import Literal

import numpy as np

Frame = Literal["west-north", "east-north", "north-east", "south-east", "x-y"]

# The signs of (e1, e2) relative to the internal frame.
SIGNS: dict[str, tuple[int, int]] = {
    "north-east": (1, 1),
    "west-north": (-1, -1),
    "east-north": (-1, 1),
    "south-east": (1, -1),
    "x-y": (1, 1),
}


def convert(e: np.ndarray, frame: str) -> np.ndarray:
    """Turn [n, 2] ellipticities from `frame` to the internal frame, or back: it is its own inverse.

    >>> convert(np.array([[-0.3, 0.1]]), "west-north")
    array([[ 0.3, -0.1]])
    """
    return e * np.array(SIGNS[frame], e.dtype)


def from_angle(angle_rad: np.ndarray) -> np.ndarray:
    """(cos 2 phi, sin 2 phi) as [n, 2]."""
    return np.stack([np.cos(2 * angle_rad), np.sin(2 * angle_rad)], axis=1)


def to_angle(e: np.ndarray) -> np.ndarray:
    """phi in [0, pi), in float64.

    >>> to_angle(np.array([[1.0, -1e-30], [-1.0, 0.0]]))
    array([0.        , 1.57079633])
    """
    angle_rad = 0.5 * np.arctan2(e[:, 1], e[:, 0], dtype=np.float64)
    angle_rad += np.pi * (angle_rad < 0)
    return np.where(angle_rad < np.pi, angle_rad, 0.0)


def as_complex(e: np.ndarray) -> np.ndarray:
    """e1 + i e2 from [n, 2]."""
    return np.ascontiguousarray(e, np.float64).view(np.complex128)[:, 0]
