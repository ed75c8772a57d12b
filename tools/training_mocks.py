"""Boxes of galaxies in halos, each with its own physics, that the shipped network learns from.

Nothing is known of the catalog that a user will bring, so every number is drawn from a wide range.
A box gives no shapes. It gives what each galaxy could point at, without noise. Lengths are in
Mpc/h, and masses in 1e13 solar masses over h.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from delta_hpc.mocks.universe import Universe

FIELD_SIDE = 320.0  # larger boxes repeat the field, but not the galaxies
SMALLEST_SIDE = 90.0  # the widest shell fits twice
NEARBY_HALOS = 24
MASSES = np.geomspace(2e-3, 200, 600)


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def spin2(axis):
    """Of [n, 3] unit axes seen along z. An axis that points at us has no direction."""
    return (axis[:, 0] + 1j * axis[:, 1]) ** 2


@dataclass(frozen=True)
class Physics:
    density: float  # of the galaxies that are seen
    seen_share: float  # of the galaxies above the threshold in mass
    central_share: float  # how much less often a central is seen, as in a sample of blue galaxies
    satellite_mass: float  # of a halo with one satellite, over the threshold
    richness_slope: float
    bias: float
    field_scale: float  # stretches the field
    displacement: float  # of halos along the flow, which draws them into filaments
    tidal_pull: float
    halo_size: float
    concentration: float
    axis_ratio: float
    speed: float  # 0 in real space
    redshift_error: float

    @classmethod
    def drawn(cls, rng, redshift_space):
        density = log_uniform(rng, 5e-5, 8e-2)
        return cls(
            density=density,
            seen_share=max(min(1, log_uniform(rng, 0.15, 2.5)), density / 0.1),
            central_share=min(1, rng.uniform(0.4, 2.5)),
            satellite_mass=log_uniform(rng, 3, 25),
            richness_slope=rng.uniform(0.8, 1.2),
            bias=rng.uniform(0.6, 1.3),
            field_scale=log_uniform(rng, 0.6, 1.4),
            displacement=rng.uniform(0, 1.8),
            tidal_pull=log_uniform(rng, 0.8, 3),
            halo_size=log_uniform(rng, 0.7, 1.7),
            concentration=log_uniform(rng, 1, 10),
            axis_ratio=rng.uniform(0.45, 0.9),
            speed=rng.uniform(0.6, 1.3) if redshift_space else 0,
            redshift_error=log_uniform(rng, 0.1, 2) if redshift_space else 0,
        )


def occupation(physics):
    """For each of `MASSES`: halos per volume, and the mean number of satellites of each.

    The threshold is that which gives the density.
    """
    halos = 4e-4 * MASSES**-0.9 * np.exp(-MASSES / 25) * np.log(MASSES[1] / MASSES[0])
    for threshold in MASSES[::-1]:
        hosts = np.where(threshold <= MASSES, halos, 0)
        excess = np.maximum(MASSES / threshold - 1, 0) / physics.satellite_mass
        satellites = np.minimum(excess**physics.richness_slope, 1500)
        if physics.seen_share * hosts @ (physics.central_share + satellites) >= physics.density:
            break
    return hosts, satellites


def place_halos(universe, physics, mass, cells, rng):
    """The cell of each halo, in a box of so many cells a side. Heavy halos sit in dense places."""
    contrast = universe.contrast[:cells, :cells, :cells].ravel().astype(float)
    places = np.empty(len(mass), int)
    step = np.digitize(mass, [0.1, 1, 3, 10])
    for each, bias in enumerate([0.35, 0.5, 0.7, 1.0, 1.4]):
        rate = np.exp(physics.bias * bias * contrast).cumsum()
        places[step == each] = rate.searchsorted(rng.random((step == each).sum()) * rate[-1])
    return np.unravel_index(places, (cells,) * 3)


def halo_axes(tide, pull, rng):
    """Random directions, pulled toward the axis of least compression of [n, 3, 3] tides."""
    values, vectors = np.linalg.eigh(tide)
    return unit(
        np.einsum("nab,nb->na", vectors, np.exp(-pull * values) * rng.normal(size=values.shape))
    )


def satellite_offsets(physics, axis, rng):
    """In halo radii: an NFW profile that is stretched along the halo's [n, 3] axis."""
    radii = np.linspace(0, 1, 400)
    scaled = physics.concentration * radii
    enclosed = np.log1p(scaled) - scaled / (1 + scaled)
    radius = np.interp(rng.random(len(axis)), enclosed / enclosed[-1], radii)
    offset = unit(rng.normal(size=axis.shape)) * radius[:, None]
    along = (offset * axis).sum(axis=1, keepdims=True) * axis
    return (along + physics.axis_ratio * (offset - along)) * physics.axis_ratio ** (-2 / 3)


def nearby_pull(position, halo, centre, mass, side):
    """The tide of the halos around each galaxy, but for its own. A strong one levels off."""
    _, others = cKDTree(centre % side, boxsize=side).query(position % side, NEARBY_HALOS)
    offset = (centre[others] - position[:, None] + side / 2) % side - side / 2
    square = (offset**2).sum(axis=2) + 0.3**2
    pull = mass[others] * (others != halo[:, None]) * square**-2.5
    tide = (pull * (offset[:, :, 0] + 1j * offset[:, :, 1]) ** 2).sum(axis=1)
    return tide / (abs(tide) + 0.05)


def make_box(universe: Universe, physics: Physics, galaxies: int, rng):
    """About so many positions [n, 3], the periodic side, and the complex directions by name."""
    cell = universe.cell * physics.field_scale
    wanted_side = max((galaxies / physics.density) ** (1 / 3), SMALLEST_SIDE)
    repeats = int(np.ceil(wanted_side / (cell * universe.cells)))
    cells = min(universe.cells, int(np.ceil(wanted_side / repeats / cell)))
    side = repeats * cells * cell

    hosts, mean_satellites = occupation(physics)
    mass_step = np.arange(len(MASSES)).repeat(rng.poisson(hosts * side**3))
    mass = MASSES[mass_step]
    at = place_halos(universe, physics, mass, cells, rng)
    corner = np.stack(at, axis=1) + cells * rng.integers(repeats, size=(len(mass), 3))
    flow = universe.flow[at] * physics.field_scale
    centre = (corner + rng.random(corner.shape) - 0.5) * cell + physics.displacement * flow
    tide = np.array([[universe.tide[max(a, b), min(a, b)][at] for a in range(3)] for b in range(3)])
    tide = tide.transpose(2, 0, 1)
    axis = halo_axes(tide, physics.tidal_pull, rng)

    host = np.arange(len(mass)).repeat(rng.poisson(physics.seen_share * mean_satellites[mass_step]))
    offset = satellite_offsets(physics, axis[host], rng)
    seen = np.flatnonzero(rng.random(len(mass)) < physics.seen_share * physics.central_share)
    halo = np.concatenate([seen, host])
    is_satellite = np.arange(len(halo)) >= len(seen)
    is_central = ~is_satellite
    offset = np.concatenate([np.full((len(seen), 3), 1e-6), offset])
    position = centre[halo] + offset * (0.5 * physics.halo_size * np.cbrt(mass[halo]))[:, None]
    pull = nearby_pull(position, halo, centre, mass, side)
    orbit = 2.3 * np.cbrt(mass[halo]) * rng.normal(size=len(halo)) * np.where(is_satellite, 1, 0.2)
    position[:, 2] += physics.speed * (flow[halo, 2] + orbit)
    position[:, 2] += physics.redshift_error * rng.normal(size=len(halo))

    along_halo, to_centre = spin2(axis[halo]), spin2(unit(offset))
    stretch = (tide[:, 1, 1] - tide[:, 0, 0] - 2j * tide[:, 0, 1])[halo]
    heavy = 1 / (1 + 3 / mass[halo])
    inner = 1 / (1 + (np.linalg.norm(offset, axis=1) / 0.25) ** 2)
    directions = {
        "central along its halo": is_central * along_halo,
        "central of a cluster along its halo": is_central * heavy * along_halo,
        "central along the tide": is_central * stretch,
        "central of a cluster along the tide": is_central * heavy * stretch,
        "central toward other halos": is_central * pull,
        "central of a cluster toward other halos": is_central * heavy * pull,
        "satellite toward the centre": is_satellite * to_centre,
        "inner satellite toward the centre": is_satellite * inner * to_centre,
        "satellite along its halo": is_satellite * along_halo,
        "satellite toward other halos": is_satellite * pull,
    }
    return position % side, side, directions
