"""From 3D axes to ellipticities, and lensing."""

import numpy as np

SHAPE_NOISE = 0.25  # the rms of each component, before the largest are cut off
WAVES = 24


def projected_angle_rad(axis: np.ndarray, sky_axes: np.ndarray) -> np.ndarray:
    """The angle of [n, 3] axes, from the first of `sky_axes` [n or 1, 3, 3] toward the second."""
    first, second = ((sky_axes[:, i] * axis).sum(axis=1) for i in (0, 1))
    return np.arctan2(second, first) % np.pi


def ellipticity(angle_rad: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Complex, of the kind `shear`, with a size that does not depend on the angle."""
    return 0.9 * np.tanh(rng.rayleigh(SHAPE_NOISE, len(angle_rad)) / 0.9) * np.exp(2j * angle_rad)


def lensed(e: np.ndarray, shear: np.ndarray | complex) -> np.ndarray:
    return (e + shear) / (1 + np.conj(shear) * e)


class Lens:
    """A lensing potential of plane waves, one to five degrees long, the same at all redshifts."""

    def __init__(self, shear_rms: float, seed: int) -> None:
        rng = np.random.default_rng([seed, 1])
        directions = rng.normal(size=(WAVES, 3))
        wavenumber = 360 / rng.uniform(1, 5, WAVES)
        self.waves = directions * (wavenumber / np.linalg.norm(directions, axis=1))[:, None]
        self.phases = rng.uniform(0, 2 * np.pi, WAVES)
        # A wave's shear has a mean square of (amplitude k²)² / 30 in each component.
        self.amplitudes = shear_rms * np.sqrt(30 / WAVES) / wavenumber**2

    def apply(self, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For [n, 3, 3] local axes: the deflected directions, and the shear as `north-east`."""
        deflection, shear = np.zeros((2, len(axes)), complex)
        for wave, phase, amplitude in zip(self.waves, self.phases, self.amplitudes):
            north, east, up = (axes.reshape(-1, 3) @ wave).reshape(-1, 3).T
            across, angle = north + 1j * east, (up + phase).astype(np.float32)
            deflection -= amplitude * np.sin(angle) * across
            shear -= amplitude / 2 * np.cos(angle) * across**2
        return displaced(axes, deflection), shear


def displaced(axes: np.ndarray, offset_rad: np.ndarray) -> np.ndarray:
    """Directions moved by complex offsets, north + i east."""
    return (
        axes[:, 2] + offset_rad.real[:, None] * axes[:, 0] + offset_rad.imag[:, None] * axes[:, 1]
    )
