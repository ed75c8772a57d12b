"""Time the measure stage against TreeCorr and measureia, and compare their numbers.

    python tools/bench_measure.py WORK --maker SCRIPT

SCRIPT writes galaxies.parquet and randoms.parquet into a folder. Every program gets all the cores
that this process may use, the same points and the same bins.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import measure_peers as peers
import numpy as np
import pyarrow.parquet as pq
import yaml
from harness import delta, heading, measure, row, stage_seconds

from delta_hpc import load_config
from delta_hpc.cluster import resources

EDGES, PI_MAX = np.geomspace(0.5, 60, 11), 60.0


def prepared(work, name, randoms_per_galaxy, where=()):
    """The config of a run that has its predictions."""
    count = round(randoms_per_galaxy * pq.read_metadata(work / "galaxies.parquet").num_rows)
    randoms = work / f"randoms-{randoms_per_galaxy:g}.parquet"
    if not randoms.exists():
        pq.write_table(pq.read_table(work / "randoms.parquet").slice(0, count), randoms)
    catalog = {
        "files": "galaxies.parquet",
        "position": {"ra": "ra", "dec": "dec", "redshift": "z"},
        "shape": {"e1": "e1", "e2": "e2", "frame": "north-east", "kind": "shear", "weight": "w"},
        "where": list(where),
        "randoms": {"files": randoms.name, "where": list(where)},
    }
    settings = {
        "output": name,
        "catalog": catalog,
        "cosmology": {"omega_m": 0.315},
        "train": {"steps": 2},
        "measure": {"rp_edges": EDGES.tolist(), "pi_max": PI_MAX},
    }
    (path := work / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    delta("run", path)  # it also compiles the kernels
    return path


def our_seconds(path):
    """Of the stage alone: all its counts, the jackknife, the fit and the files."""
    config = load_config(path)
    shutil.rmtree(config.output / "measurements")
    delta("measure", path)
    return stage_seconds(config.output, "measurements")


def timed(function, *arguments, **options):
    start_s = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_s


def gap(config, statistic, values):
    """The largest in any bin, in units of our error."""
    found = peers.ours(config, statistic)
    return float(np.nanmax(abs(values - found["value"]) / found["error"]))


def against_treecorr(path, check):
    config = load_config(path)
    shapes, galaxies, randoms, _ = peers.points_of(config)
    arguments = shapes, galaxies, randoms, EDGES, PI_MAX
    error, threads = peers.ours(config, "w_g+")["error"], resources.cores()
    # One cell along the line of sight is TreeCorr's cheapest way to w_g+.
    (exact, _), seconds = timed(peers.treecorr_shapes, *arguments, 1, threads)
    ours_s = our_seconds(path)
    row("TreeCorr, w_g+ in one cell of Pi, bin_slop=0", seconds, ours_s, seconds / ours_s, "")
    for slop in 0.1, 0.5:
        (rough, _), seconds = timed(peers.treecorr_shapes, *arguments, 1, threads, slop)
        off = f"{np.max(abs(rough - exact) / error):.2g} from its own exact result"
        row(f"The same with bin_slop={slop}", seconds, ours_s, seconds / ours_s, off)
    if check:
        (plus, cross), seconds = timed(peers.treecorr_shapes, *arguments, threads=threads)
        off = max(gap(config, "w_g+", plus), gap(config, "w_gx", cross))
        row("TreeCorr, w_g+ in our cells, bin_slop=0", seconds, ours_s, seconds / ours_s, off)


def against_measureia(path):
    config = load_config(path)
    shapes, galaxies, randoms, _ = peers.points_of(config)
    ours_s = our_seconds(path)
    for statistic in "w_g+", "xi_22":
        arguments = shapes, galaxies, shapes, randoms, EDGES, PI_MAX, resources.cores()
        (own, folded), seconds = timed(peers.measureia, statistic, *arguments)
        job = f"measureia, {statistic} of {len(shapes.weight):,} galaxies"
        off = f"{gap(config, statistic, folded):.2g} in our cells, "
        off += f"{gap(config, statistic, own):.2g} with the signs of Pi apart"
        row(job, seconds, ours_s, seconds / ours_s, off)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--maker", required=True)
    parser.add_argument("--seed", default=11)
    parser.add_argument("--randoms", type=float, default=3, help="for each galaxy")
    parser.add_argument("--peers", nargs="+", default=["treecorr", "measureia"])
    parser.add_argument("--no-check", action="store_true", help="skip TreeCorr in our cells")
    parser.add_argument(
        "--part",
        nargs="*",
        default=["ra < 20", "dec < 0"],
        help="cuts that leave measureia less to do; without values, it gets the whole cone",
    )
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if not (work / "galaxies.parquet").exists():
        measure(sys.executable, arguments.maker, work, "--seed", arguments.seed)
    heading("Peer and its job", "Peer, s", "Our whole stage, s", "Ratio", "Largest gap, sigma")
    if "treecorr" in arguments.peers:
        against_treecorr(prepared(work, "whole", arguments.randoms), not arguments.no_check)
    if "measureia" in arguments.peers:
        against_measureia(prepared(work, "part", arguments.randoms, arguments.part))


if __name__ == "__main__":
    main()
