"""A_IA on Gaussian fields where it is known: its bias, and how often its interval holds it.

python tools/bench_amplitude.py --seeds 100
python tools/bench_amplitude.py --seeds 30 --view randoms
python tools/bench_amplitude.py --seeds 20 --dispersion 500
"""

import argparse

import gaussian_field as truth
import numpy as np

from delta_hpc import Config
from delta_hpc.cluster.ranks import World
from delta_hpc.data.columns import Columns, in_memory
from delta_hpc.data.schema import ShapeConvention
from delta_hpc.geometry.cells import Cells
from delta_hpc.geometry.distances import comoving_distance, distance_table
from delta_hpc.geometry.space import Space, ra_dec_deg
from delta_hpc.measure.counting import add
from delta_hpc.measure.estimators import errors
from delta_hpc.measure.measure import Measurement
from delta_hpc.measure.samples import Samples

VIEWS = "box", "randoms", "stand-in"
EDGES = [6.0, 9.5, 15.0, 24.0, 38.0]
DISTANCE = float(comoving_distance(np.array([truth.REDSHIFT]), distance_table(truth.OMEGA_M))[0])
MARGIN = 10  # Mpc/h inside the box's faces, which velocities blur


def points(space, position, attributes=None, **arrays):
    """In memory, and ordered so that neighbours lie together, as in a store."""
    steps = ((position - position.min(axis=0)) / 4).astype(int).T
    order = np.lexsort([(axis >> bit) & 1 for bit in range(8) for axis in steps])
    arrays = {name: values[order] for name, values in (arrays | {"position": position}).items()}
    columns = in_memory(space, **arrays)
    described = vars(columns.attributes) | (attributes or {})
    return Columns(columns.arrays, type(columns.attributes)(**described))


def in_cone(position, side):
    """The largest cone that the box holds."""
    near, far = DISTANCE - side / 2 + 2 * MARGIN, DISTANCE + side / 2 - MARGIN
    distance = np.linalg.norm(position, axis=1)
    narrow = (abs(position[:, 1:]).max(axis=1) / distance) < (side / 2 - MARGIN) / far
    return narrow & (distance > near) & (distance < far)


def smeared(position, km_s, period, seed):
    """By random velocities, of `km_s` rms in a pair. A box has a `period`, and the sky has none."""
    a = 1 / (1 + truth.REDSHIFT)
    rms = km_s / np.sqrt(2) / (100 * a * truth.cosmology().h_over_h0(a))
    shift = np.random.default_rng([seed, 2]).normal(0, rms, (len(position), 1))
    if period:
        return (position + shift * [0, 0, 1]) % period
    return position * (1 + shift / np.linalg.norm(position, axis=1, keepdims=True))


def samples_of(field, seed, view, dispersion=0):
    sky, rng = view != "box", np.random.default_rng([seed, 1])
    position, e = field.galaxies(seed, DISTANCE if sky else None)
    space, cells = (
        Space(sky, 0 if sky else field.side),
        Cells(sky, 8 if sky else 6, side=field.side),
    )
    if dispersion:
        position = smeared(position, dispersion, space.period, seed)
    randoms = [None, None]
    if sky:
        seen = in_cone(position, field.side)
        position, e = position[seen], e[seen]
        distance = np.linalg.norm(position, axis=1, keepdims=True)
        for number, copies in enumerate([2, 1]):
            if view == "stand-in":
                moved = [position / distance * rng.permutation(distance) for _ in range(copies)]
                own = {"stand_in": np.ones(copies * len(position), bool)}
                randoms[number] = points(space, np.concatenate(moved), {"stand_in_share": 1}, **own)
            else:
                drawn = rng.random((int(copies * field.density * field.side**3), 3)) - 0.5
                drawn = drawn * field.side + [DISTANCE, 0, 0]
                randoms[number] = points(space, drawn[in_cone(drawn, field.side)])
    catalog = points(
        space,
        position,
        {"cells": cells, "shape": ShapeConvention(space.frame, "shear", False)},
        cell=cells.of(np.stack(ra_dec_deg(position), axis=1) if sky else position),
        e=np.stack([e.real, e.imag], axis=1),
        weight=np.ones(len(e)),
    )
    return Samples.of(catalog, *randoms)


def result_of(field, seed, view, dispersion=0, **settings):
    """The stage's own counts and fit, without its files."""
    settings = truth.POWER | {"rp_edges": EDGES, "pi_max": 60} | settings
    position, frame = {"ra": "ra", "dec": "dec", "redshift": "z"}, "north-east"
    if view == "box":
        settings |= {"redshift": truth.REDSHIFT, "redshift_space": True}
        position, frame = {"x": "x", "y": "y", "z": "z"}, "x-y"
    catalog = {
        "files": "-",
        "position": position,
        "shape": {"e1": "e1", "e2": "e2", "frame": frame},
    }
    config = Config(output="-", catalog=catalog, cosmology=truth.COSMOLOGY, measure=settings)
    measurement = Measurement.prepare(config, samples_of(field, seed, view, dispersion), World())
    counter = measurement.counter()
    counts = counter.zeros()
    for task in counter.tasks():
        add(counts, counter.count(task))
    return measurement.results(counter, counts)[0]


def describe(field, results):
    fits = [each.fit for each in results if each.fit["a_ia"] is not None]
    print(f"{len(fits)} of {len(results)} seeds have a fit")
    for key, true in ("a_ia", truth.A_IA), ("a_ia_w_g+", truth.A_IA), ("bias", field.bias):
        value, error = (np.array([fit[name] for fit in fits]) for name in (key, f"{key}_error"))
        scatter = value.std(ddof=1)
        print(
            f"{key:10} {value.mean() / true:.3f} ± {scatter / true / len(fits) ** 0.5:.3f} of the "
            f"truth; scatter {scatter:.3f}, mean error {error.mean():.3f}; "
            f"the interval holds it {np.mean(abs(value - true) < error):.0%} of the time"
        )
    km_s = [fit["pair_dispersion_km_s"] for fit in fits]
    print(f"dispersion {np.mean(km_s):.0f} km/s; scatter {np.std(km_s, ddof=1):.0f}")
    print(f"p < 0.05 in {np.mean([fit['p_value'] < 0.05 for fit in fits]):.0%}")
    for curve in results[0].measured.curves:
        samples = [each.measured.curves[curve] for each in results]
        jackknife = np.sqrt(np.mean([errors(each) ** 2 for each in samples], axis=0))
        ratio = jackknife / np.std([each[0] for each in samples], axis=0, ddof=1)
        print(f"{curve[1]:6} jackknife error over the scatter: {ratio.round(2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--view", choices=VIEWS, default="box")
    parser.add_argument("--shape-noise", type=float, default=truth.Field.shape_noise)
    parser.add_argument("--dispersion", type=float, default=0, help="in km/s, within a pair")
    arguments = parser.parse_args()
    field = truth.Field(shape_noise=arguments.shape_noise)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    describe(
        field, [result_of(field, seed, arguments.view, arguments.dispersion) for seed in seeds]
    )


if __name__ == "__main__":
    main()
