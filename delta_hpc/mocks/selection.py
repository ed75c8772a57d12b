"""What the survey observes. Galaxies and randoms both pass through these same functions."""

import numpy as np

from delta_hpc.geometry.distances import comoving_distance, distance_table, redshift_at
from delta_hpc.hashing import scramble
from delta_hpc.mocks.settings import Survey

ERROR_REACH = 5  # standard deviations
DEEPEST_REDSHIFT = 5.0  # where the universe ends, however large the redshift errors are


class Selection:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._distances = survey, distance_table("desi")

    def distance(self, redshift: float) -> float:
        """In Mpc/h."""
        return float(comoving_distance(np.array([redshift]), self._distances)[0])

    def distance_range(self) -> tuple[float, float]:
        """In Mpc/h: from where a redshift error can bring an object into the survey."""
        survey = self.survey
        reach = ERROR_REACH * survey.redshift_error * (1 + survey.redshift_max)
        return (
            self.distance(max(survey.redshift_min - reach, 0)),
            self.distance(min(survey.redshift_max + reach, DEEPEST_REDSHIFT)),
        )

    def measured_redshift(self, distance: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """`normal` holds a standard normal number for each object."""
        redshift = redshift_at(distance, self._distances)
        return redshift + self.survey.redshift_error * (1 + redshift) * normal

    def redshift_completeness(self, redshift: np.ndarray) -> np.ndarray:
        """The chance that an object with this measured redshift is kept."""
        survey = self.survey
        inside = (redshift >= survey.redshift_min) & (redshift <= survey.redshift_max)
        falloff = np.exp(-((redshift / (survey.falloff_redshift or np.inf)) ** 2))
        return np.where(inside, falloff, 0)

    def sky_completeness(self, ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
        """The chance that an object seen in this direction gets a spectrum."""
        amplitude = self.survey.stripe_amplitude
        striped = (1 + amplitude * self.stripes(dec_deg)) / (1 + amplitude)
        return np.where(self.is_open(ra_deg, dec_deg), striped, 0)

    def stripes(self, dec_deg: np.ndarray) -> np.ndarray:
        """1 where the survey is most complete, and -1 where it is least."""
        return np.cos(2 * np.pi * dec_deg / self.survey.stripe_period_deg)

    def is_open(self, ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
        """Inside the footprint, and not in a hole."""
        survey = self.survey
        inside = _from_ra_zero_deg(ra_deg) <= survey.ra_width_deg / 2
        inside &= (dec_deg >= survey.dec_min_deg) & (dec_deg <= survey.dec_max_deg)
        half_degree = (2 * ra_deg).astype(np.int64) * 1000 + (2 * (dec_deg + 90)).astype(np.int64)
        return inside & (scramble(half_degree, survey.seed) >= survey.masked * 2**31)

    def outside_deg(self, ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
        """A lower bound on the angle to the footprint. It is 0 inside."""
        survey = self.survey
        beyond_ra_deg = np.clip(_from_ra_zero_deg(ra_deg) - survey.ra_width_deg / 2, 0, 90)
        sideways_rad = np.arcsin(np.sin(np.radians(beyond_ra_deg)) * np.cos(np.radians(dec_deg)))
        beyond_dec_deg = np.maximum(survey.dec_min_deg - dec_deg, dec_deg - survey.dec_max_deg)
        return np.maximum(np.degrees(sideways_rad), beyond_dec_deg)

    def area_sr(self) -> float:
        """Of the footprint, with its holes."""
        low, high = self._sin_dec_range()
        return np.radians(self.survey.ra_width_deg) * (high - low)

    def scatter(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """RA and Dec in degrees, evenly over the footprint and its holes."""
        ra_deg = self.survey.ra_width_deg * (rng.random(count) - 0.5) % 360
        return ra_deg, np.degrees(np.arcsin(rng.uniform(*self._sin_dec_range(), count)))

    def _sin_dec_range(self) -> tuple[float, float]:
        low, high = np.sin(np.radians([self.survey.dec_min_deg, self.survey.dec_max_deg]))
        return low, high


def _from_ra_zero_deg(ra_deg: np.ndarray) -> np.ndarray:
    """For RA from 0 to 360."""
    return np.minimum(ra_deg, 360 - ra_deg)
