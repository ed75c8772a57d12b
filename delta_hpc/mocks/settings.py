"""The settings of `delta-hpc mock`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from delta_hpc.config import Positive, Section
from delta_hpc.mocks.universe import DENSITY

Share = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[float, Field(ge=0)]


class Mock(Section):
    scenario: Literal["low", "medium", "high", "full", "none"] = "high"
    """The strength of the alignments: the paper's four scenarios, or none."""
    density: Annotated[float, Field(gt=0, le=0.1)] = DENSITY
    """Galaxies per (Mpc/h)³, before any mask or fall-off."""
    seed: Annotated[int, Field(ge=0)] = 1
    """Seeds everything."""
    bias_e1: Annotated[float, Field(ge=-0.3, le=0.3)] = 0.0
    """An additive bias of e1."""


class Box(Mock):
    side: Annotated[float, Field(ge=20, le=1600)] = 400.0
    """Of the periodic box, in Mpc/h."""


class Survey(Mock):
    ra_width_deg: Annotated[float, Field(gt=0, le=360)] = 44.0
    """Of the footprint, which is centred on RA 0."""
    dec_min_deg: Annotated[float, Field(ge=-90)] = -5.0
    """The footprint's southern edge."""
    dec_max_deg: Annotated[float, Field(le=90)] = 30.0
    """Its northern edge."""
    redshift_min: Annotated[float, Field(gt=0)] = 0.05
    """The nearest galaxies."""
    redshift_max: Annotated[float, Field(le=3)] = 0.4
    """The farthest galaxies."""
    falloff_redshift: Positive | None = 0.4
    """The density falls as exp(-(z / this)²). `null` keeps it constant."""
    masked: Share = 0.05
    """The share of the sky lost to holes half a degree wide."""
    velocities: Size = 1.0
    """Scales the redshift-space distortions."""
    redshift_error: Size = 1e-4
    """The rms of Δz / (1 + z). A grism gives about 1e-3."""
    redshift_failures: Share = 0.02
    """The share of spectra with a wrong redshift. `ZWARN` flags them."""
    astrometry_arcsec: Size = 0.1
    """The rms offset between the two surveys, on each axis."""
    shear: Annotated[float, Field(ge=0, le=0.1)] = 0.02
    """The rms of each component of the lensing shear, of shapes and positions alike."""
    bias_e1: Annotated[float, Field(ge=-0.3, le=0.3)] = 0.001
    """An additive bias of e1."""
    without_shape: Share = 0.05
    """The share of galaxies that the shape survey misses."""
    extra_shapes: Annotated[float, Field(ge=0, le=100)] = 2.0
    """Shapes without a redshift, for each galaxy."""

    @model_validator(mode="after")
    def _ranges_are_open(self) -> Self:
        if self.dec_min_deg >= self.dec_max_deg or self.redshift_min >= self.redshift_max:
            raise ValueError("each minimum must lie below its maximum")
        return self


NO_EFFECTS = {
    "falloff_redshift": None,
    **dict.fromkeys(["masked", "velocities", "redshift_error", "redshift_failures"], 0),
    **dict.fromkeys(["astrometry_arcsec", "shear", "bias_e1", "without_shape", "extra_shapes"], 0),
}
