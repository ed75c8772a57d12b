"""A light cone as two surveys: DESI-like redshifts in FITS, and Euclid-like shapes in Parquet.

It is made one cube of space at a time, with a pair of files for each, so memory does not grow
with its size. The density field repeats every 512 Mpc/h; the galaxies drawn from it never do.
"""

import itertools
from pathlib import Path
from typing import Any

import fitsio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.cluster import resources
from delta_hpc.cluster.tasks import Pool
from delta_hpc.geometry.distances import comoving_distance, distance_table, redshift_at
from delta_hpc.geometry.space import Space, ra_dec_deg
from delta_hpc.hashing import scramble
from delta_hpc.mocks.settings import Survey
from delta_hpc.mocks.shapes import Lens, displaced, ellipticity, lensed, projected_angle_rad
from delta_hpc.mocks.universe import CELL, Galaxies, Universe

FIELD_SIDE = 512.0
CUBE_CELLS = 64
FIRST_TARGETID = 39_627_000_000_000_000
IDS_PER_CUBE = 10**9
MOST_THREADS = 8
_SKY = Space(sky=True)


class _Cone:
    def __init__(self, survey: Survey, folder: Path) -> None:
        self.survey, self.folder, self.distances = survey, folder, distance_table("desi")
        self.universe, self.lens = (
            Universe(FIELD_SIDE, survey.seed),
            Lens(survey.shear, survey.seed),
        )

    def cubes(self) -> list[np.ndarray]:
        """The corners, in cells, of the cubes that may reach the footprint."""
        survey, side = self.survey, CUBE_CELLS * CELL
        near, far = comoving_distance(
            np.array([survey.redshift_min, survey.redshift_max]), self.distances
        )
        reach, radius = int(far // side) + 2, 0.87 * side + 20
        corners = np.array(list(itertools.product(range(-reach, reach), repeat=3)))
        centres = (corners + 0.5) * side
        distance, (ra, dec) = np.linalg.norm(centres, axis=1), ra_dec_deg(centres)
        slack_deg = np.where(
            distance > radius, np.degrees(np.arcsin(np.minimum(radius / distance, 1))), 180
        )
        beyond_ra_deg = np.clip(np.abs((ra + 180) % 360 - 180) - survey.ra_width_deg / 2, 0, 90)
        off_deg = np.degrees(np.arcsin(np.sin(np.radians(beyond_ra_deg)) * np.cos(np.radians(dec))))
        off_deg = np.max([off_deg, survey.dec_min_deg - dec, dec - survey.dec_max_deg], axis=0)
        touching = (distance + radius > near) & (distance - radius < far) & (off_deg < slack_deg)
        return list(corners[touching] * CUBE_CELLS)

    def _observed(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        survey = self.survey
        inside = np.abs((ra + 180) % 360 - 180) <= survey.ra_width_deg / 2
        patch = (2 * ra).astype(np.int64) * 1000 + (2 * (dec + 90)).astype(np.int64)
        open_sky = scramble(patch, survey.seed) >= survey.masked * 2**31
        return inside & open_sky & (dec >= survey.dec_min_deg) & (dec <= survey.dec_max_deg)

    def _selected(
        self, corner: np.ndarray, rng: np.random.Generator
    ) -> tuple[Galaxies, np.ndarray]:
        survey = self.survey
        galaxies = self.universe.cube(corner, CUBE_CELLS, survey.density, rng)
        distance = np.linalg.norm(galaxies.position, axis=1)
        speed = (galaxies.flow * galaxies.position).sum(axis=1) / distance
        redshift = redshift_at(distance + survey.velocities * speed, self.distances)
        redshift += survey.redshift_error * (1 + redshift) * rng.normal(size=len(redshift))
        kept = (redshift >= survey.redshift_min) & (redshift <= survey.redshift_max)
        kept &= rng.random(len(kept)) < np.exp(
            -((redshift / (survey.falloff_redshift or np.inf)) ** 2)
        )
        kept &= self._observed(*ra_dec_deg(galaxies.position))
        return galaxies.where(kept), redshift[kept]

    def _field_shapes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """[2, about count]: positions of shapes without redshifts, anywhere in the footprint."""
        survey, count = self.survey, round(count / (1 - self.survey.masked))
        ra = survey.ra_width_deg * (rng.random(count) - 0.5) % 360
        low, high = np.sin(np.radians([survey.dec_min_deg, survey.dec_max_deg]))
        dec = np.degrees(np.arcsin(rng.uniform(low, high, count)))
        return np.stack([ra, dec])[:, self._observed(ra, dec)]

    def write(self, numbered: tuple[int, np.ndarray]) -> None:
        (number, corner), survey = numbered, self.survey
        rng = np.random.default_rng([survey.seed, 3, *(corner + 2**20)])
        galaxies, redshift = self._selected(corner, rng)
        if not (n := len(galaxies)):
            return
        axes = _SKY.axes(galaxies.position)
        e = ellipticity(projected_angle_rad(galaxies.noisy_axis(survey.scenario, rng), axes), rng)
        direction, shear = self.lens.apply(axes)
        (ra, dec), failed = ra_dec_deg(direction), rng.random(n) < survey.redshift_failures
        redshifts = {
            "TARGETID": FIRST_TARGETID + number * IDS_PER_CUBE + np.arange(n),
            "TARGET_RA": ra,
            "TARGET_DEC": dec,
            "Z": np.where(failed, rng.uniform(0, 1.6, n), redshift),
            "ZWARN": 4 * failed.astype(np.int64),
            "DELTACHI2": np.where(failed, 5, 50 + rng.exponential(500, n)),
            "SPECTYPE": np.full(n, b"GALAXY"),
            "ZCAT_PRIMARY": np.ones(n, bool),
            "TRUE_PA": np.degrees(projected_angle_rad(galaxies.axis, axes)).astype(np.float32),
            "IS_SATELLITE": galaxies.is_satellite,
        }
        with fitsio.FITS(str(self.folder / "desi" / f"zcatalog-{number:05d}.fits"), "rw") as file:
            file.write(list(redshifts.values()), names=list(redshifts), extname="ZCATALOG")

        seen = rng.random(n) >= survey.without_shape
        scatter_rad = np.radians(survey.astrometry_arcsec / 3600) * (
            rng.normal(size=(n, 2)) @ [1, 1j]
        )
        places = np.stack(ra_dec_deg(displaced(_SKY.axes(direction), scatter_rad)))[:, seen]
        field = self._field_shapes(round(survey.extra_shapes * n), rng)
        e = np.append(lensed(e, shear)[seen], ellipticity(rng.uniform(0, np.pi, len(field.T)), rng))
        e = survey.bias_e1 - e  # from north-east to west-north
        ra, dec = np.hstack([places, field])
        shapes = {
            "object_id": number * IDS_PER_CUBE + np.arange(len(e)),
            "she_lensmc_ra": ra,
            "she_lensmc_dec": dec,
            "she_lensmc_e1": e.real.astype(np.float32),
            "she_lensmc_e2": e.imag.astype(np.float32),
            "she_lensmc_weight": rng.uniform(12, 16, len(e)).astype(np.float32),
        }
        table = pa.table(shapes).take(rng.permutation(len(e)))
        pq.write_table(
            table, self.folder / "euclid" / f"she-{number:05d}.parquet", use_dictionary=False
        )


def write_survey(survey: Survey, folder: Path) -> dict[str, Any]:
    """Returns the config's sections, with paths relative to `folder`."""
    for name in "desi", "euclid":
        (folder / name).mkdir()
    cone = _Cone(survey, folder)
    Pool(min(resources.cores(), MOST_THREADS)).map(
        "making the light cone", cone.write, list(enumerate(cone.cubes()))
    )
    shape = {"e1": "she_lensmc_e1", "e2": "she_lensmc_e2", "weight": "she_lensmc_weight"}
    return {
        "catalog": {
            "files": ["desi/*.fits"],
            "id": "TARGETID",
            "position": {"ra": "TARGET_RA", "dec": "TARGET_DEC", "redshift": "Z"},
            "where": ["ZWARN == 0", "SPECTYPE == GALAXY"],
            "truth": {"angle": "TRUE_PA", "unit": "deg", "frame": "north-east"},
            "groups": "IS_SATELLITE",
        },
        "shapes": {
            "files": ["euclid/*.parquet"],
            "position": {"ra": "she_lensmc_ra", "dec": "she_lensmc_dec"},
            "shape": shape | {"frame": "west-north", "kind": "shear"},
        },
    }
