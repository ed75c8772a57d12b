"""Bias on a light cone with edges, stripes, lensing and two populations, with default settings.

The cone comes from a script called as `maker FOLDER --seed N`, with the options --density,
--alignment, --psf and --sources. It writes galaxies.parquet (id ra dec z colour e1 e2 w, and the
true alignment ia1 ia2), randoms.parquet and sources.parquet (ra dec z_true), over RA 10 to 50 and
Dec -10 to 10, with stripes 3 degrees apart.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import box_config, heading, make_box, measure, row
from scipy.spatial import cKDTree
from sky_cases import SHAPE, cone_config, e_ia_of, measured_response

from delta_hpc import console, load_config, pipeline
from delta_hpc.geometry.distances import comoving_distance, distance_table
from delta_hpc.geometry.space import Space, unit_vectors

CATALOG = {"shape": SHAPE | {"weight": "w"}, "properties": ["colour"]}
DENSITY = 3e-3
SPARE = 1.25  # a denser cone is thinned, so that magnification can add galaxies too


def read(path):
    table = pq.read_table(path).sort_by("id")
    return {name: table[name].to_numpy() for name in table.column_names}


def cone(args, seed, *options):
    folder = args.work / "-".join(map(str, ["cone", seed, *options]))
    if not (folder / "galaxies.parquet").exists():
        measure(sys.executable, args.maker, folder, "--seed", seed, *options)
    return folder, read(folder / "galaxies.parquet")


def run(folder, columns, name="default", **catalog):
    randoms = None if name == "no-randoms" else folder / "randoms.parquet"
    config = cone_config(folder / name, columns, randoms, CATALOG | catalog)
    return config, pipeline.run(config)


def edge_errors(columns, e_ia):
    """Red galaxies' mean error near the edges, and in phase with the stripes, over their rms."""
    ia = columns["ia1"] + 1j * columns["ia2"]
    red, error = ia != 0, (e_ia - ia).real
    from_dec, from_ra = 10 - abs(columns["dec"]), 20 - abs(columns["ra"] - 30)
    edge = np.where((from_dec > 0.3) & (from_dec < 1) & (from_ra > 1), 1, 0)
    edge -= (from_ra > 0.3) & (from_ra < 1) & (from_dec > 1)
    stripes = np.cos(2 * np.pi * columns["dec"] / 3)
    rms = np.sqrt(np.mean(abs(e_ia[red]) ** 2))
    return [abs(error[red] @ p[red] / (p[red] @ p[red])) / rms for p in (edge, stripes)]


def position(ra, dec, redshift):
    return unit_vectors(ra, dec) * comoving_distance(redshift, distance_table("desi"))[:, None]


def true_share_removed(folder, columns, e_ia):
    """By direct pair sums against the sources' true positions, for a sample of the galaxies."""
    sources = read(folder / "sources.parquet")
    matter = position(sources["ra"], sources["dec"], sources["z_true"])[sources["z_true"] < 0.6]
    galaxies = position(columns["ra"], columns["dec"], columns["z"])
    tree, sums = cKDTree(matter), np.zeros(2)
    ia = columns["ia1"] + 1j * columns["ia2"]
    for some in np.array_split(np.arange(0, len(ia), 4), 40):
        pairs = cKDTree(galaxies[some]).sparse_distance_matrix(tree, 45, output_type="ndarray")
        i = some[pairs["i"]]
        axes = Space(sky=True).axes(galaxies[some])[pairs["i"]]
        north, east, along = np.einsum("nab,nb->an", axes, matter[pairs["j"]] - galaxies[i])
        across = north + 1j * east
        toward = (across / abs(across)) ** 2 * (abs(abs(across) - 12.5) < 7.5) * (abs(along) < 40)
        sums += [(shape[i] @ toward.conj()).real for shape in (e_ia, ia)]
    return sums[0] / sums[1]


def accuracy(args, seed):
    folder, columns = cone(args, seed, "--sources", 1_000_000)
    config, metrics = run(folder, columns, magnification_slope=1)
    _, e_ia = e_ia_of(config)
    ia = columns["ia1"] + 1j * columns["ia2"]
    yield (
        "share of the variance explained",
        1 - np.mean(abs(ia - e_ia) ** 2) / np.mean(abs(ia) ** 2),
    )
    for low in 0.15, 0.25, 0.35, 0.45:
        some = (ia != 0) & (columns["z"] >= low) & (columns["z"] < low + 0.1)
        slope = (ia[some] @ e_ia[some].conj()).real / np.sum(abs(e_ia[some]) ** 2)
        yield f"slope of ia on e_ia, red, z from {low}", slope
    yield from zip(["edge error", "stripe error"], edge_errors(columns, e_ia))
    yield "share removed, stated", metrics["removed_fraction"]
    yield "share removed, true", true_share_removed(folder, columns, e_ia)
    for name in "detection", "b_mode", "selection", "blending":
        yield f"{name}_sigma", metrics[f"{name}_sigma"]
    config, metrics = run(folder, columns, "no-randoms")
    errors = edge_errors(columns, e_ia_of(config)[1])
    yield from zip(["edge error, no randoms", "stripe error, no randoms"], errors)
    yield "selection_correlation, no randoms", metrics["selection_correlation"]


def psf(args, seed):
    folder, columns = cone(args, seed, "--alignment", 0, "--psf", 0.02)
    for name in "default", "no-randoms":
        yield f"PSF alone, {name}: sigma", run(folder, columns, name)[1]["detection_sigma"]


def response(args, seed):
    folder, columns = cone(args, seed, "--density", SPARE * DENSITY)
    luck = SPARE * np.random.default_rng(seed).random(len(columns["id"]))

    def magnified(lensed, kappa):
        kept = luck < 1 + 5 * kappa
        return {name: values[kept] for name, values in lensed.items()}, {}

    trained, metrics = run(folder, magnified(columns, 0)[0], magnification_slope=1)
    stated = dict(zip(*(metrics["lensing_response"][key] for key in ("ell", "value"))))
    for number, ell in enumerate([50, 160, 500]):
        shutil.rmtree(folder / "wave", ignore_errors=True)
        directions = [(seed + number) % 2]
        found = measured_response(
            folder / "wave", trained, columns, ell, magnified, 0.04, directions
        )
        yield f"R({ell}), stated", stated[ell]
        yield f"R({ell}), from outside", found


def applied(args, seed):
    box = load_config(box_config(args.work / "box", make_box(args.work, 500, args.box_maker), 500))
    pipeline.train(box)
    folder, columns = cone(args, seed, "--sources", 1_000_000)
    catalog, randoms = {"shape": CATALOG["shape"]}, folder / "randoms.parquet"
    config = cone_config(
        folder / "applied", columns, randoms, catalog, predict={"model": box.output}
    )
    metrics = pipeline.evaluate(config)
    yield "a box's models: slope of e on e_ia", metrics["slope"]
    yield "a box's models: its error", metrics["slope_error"]


CASES = {case.__name__: case for case in (accuracy, psf, response, applied)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--maker", required=True, help="the script that makes the cone")
    parser.add_argument("--box-maker", help="one that makes the box, instead of our own mock")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args = parser.parse_intermixed_args()
    console.quiet()
    heading("Figure", *(f"Seed {seed}" for seed in args.seeds))
    for name in args.cases:
        results = [dict(CASES[name](args, seed)) for seed in args.seeds]
        for figure in results[0]:
            row(figure, *(float(each[figure]) for each in results))
