"""From 3D axes to ellipticities, and what a shear or a deflection does to them."""

import numpy as np

SHAPE_NOISE = 0.25  # the rms of each component, before the largest are cut off


def projected_angle_rad(axis: np.ndarray, sky_axes: np.ndarray) -> np.ndarray:
    """The angle of [n, 3] axes, from the first of `sky_axes` [n or 1, 3, 3] toward the second."""
    first, second = ((sky_axes[:, i] * axis).sum(axis=1) for i in (0, 1))
    return np.arctan2(second, first) % np.pi


def ellipticity(angle_rad: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Complex, of the kind `shear`, with a size that does not depend on the angle."""
    return 0.9 * np.tanh(rng.rayleigh(SHAPE_NOISE, len(angle_rad)) / 0.9) * np.exp(2j * angle_rad)


def lensed(e: np.ndarray, shear: np.ndarray | complex) -> np.ndarray:
    return (e + shear) / (1 + np.conj(shear) * e)


def displaced(axes: np.ndarray, offset_rad: np.ndarray) -> np.ndarray:
    """Directions moved by complex offsets, north + i east."""
    return (
        axes[:, 2] + offset_rad.real[:, None] * axes[:, 0] + offset_rad.imag[:, None] * axes[:, 1]
    )
