"""The cross-match against astropy, and the neighbour table against SciPy."""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from astropy.coordinates import SkyCoord
from harness import box_config, heading, make_box, row
from scipy.spatial import cKDTree

from delta_hpc import Config, console, load_config, pipeline
from delta_hpc.cluster import resources
from delta_hpc.cluster.ranks import World
from delta_hpc.graph.build import build_graph
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.ingest import build as ingest
from delta_hpc.workflow.run import Run


def timed(work):
    start_s = time.perf_counter()
    return work(), time.perf_counter() - start_s


def cross_match(work, galaxies=2_000_000, shapes=10_000_000):
    """Both start from Parquet files in random order. A shape's weight is its number."""
    rng, folder = np.random.default_rng(0), work / "match"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    ra, dec = rng.uniform(-25, 25, shapes) % 360, rng.uniform(0, 20, shapes)
    e, chosen = np.full(shapes, 0.1, "f4"), rng.choice(shapes, galaxies, replace=False)
    pq.write_table(
        pa.table(
            {"ra": ra, "dec": dec, "e1": e, "e2": e, "n": np.arange(1, shapes + 1, dtype="f4")}
        ),
        folder / "shapes.parquet",
    )
    ra, dec = (angle[chosen] + rng.normal(0, 0.3 / 3600, galaxies) for angle in (ra, dec))
    pq.write_table(
        pa.table({"ra": ra, "dec": dec, "z": rng.uniform(0.1, 1, galaxies)}),
        folder / "galaxies.parquet",
    )

    def astropy():
        tables = [pq.read_table(folder / f"{name}.parquet") for name in ("galaxies", "shapes")]
        here, there = (
            SkyCoord(t["ra"].to_numpy(), t["dec"].to_numpy(), unit="deg") for t in tables
        )
        return here.match_to_catalog_sky(there)

    (nearest, separation, _), theirs_s = timed(astropy)
    position, shape = (
        {"ra": "ra", "dec": "dec"},
        {"e1": "e1", "e2": "e2", "weight": "n", "frame": "west-north"},
    )
    config = Config(
        output=folder / "run",
        catalog={"files": folder / "galaxies.parquet", "position": position | {"redshift": "z"}},
        shapes={"files": folder / "shapes.parquet", "position": position, "shape": shape},
    )
    match, parts_s = ingest.cross_match, []
    ingest.cross_match = lambda *arguments: (
        parts_s.append(result := timed(lambda: match(*arguments))),
        result[0],
    )[1]
    _, whole_s = timed(lambda: pipeline.ingest(config))
    store, rows = Run(config).store("ingest"), np.arange(galaxies)
    ours = store.take("weight", rows)[store.take("id", rows).argsort()].astype(int) - 1
    within = separation.arcsec <= 1
    assert (ours[ours >= 0] == nearest[ours >= 0]).all() and set(ours[ours >= 0]) == set(
        nearest[within]
    )
    for name, seconds in (
        ("cross-match, with reading the shapes", parts_s[0][1]),
        ("the whole ingest around it", whole_s),
    ):
        row(name, "astropy", theirs_s, seconds, f"{theirs_s / seconds:.1f}x")


def neighbours(work, maker):
    catalog = make_box(work, 1000, maker)
    config, table = (
        load_config(box_config(work / "neighbours", catalog, 1000)),
        pq.read_table(catalog),
    )
    pipeline.ingest(config)
    position = np.stack([table[axis].to_numpy() for axis in "xyz"], axis=1)
    _, theirs_s = timed(lambda: cKDTree(position, boxsize=1000).query(position, 17, workers=-1))
    seconds = {}
    for wide in False, True:
        shutil.rmtree(path := work / "neighbours/graph", ignore_errors=True)
        arguments = (
            path,
            Neighbourhood(16, 40.0, wide, close=wide),
            World(),
            resources.cores(),
            "tree",
        )
        seconds[wide] = timed(lambda a=arguments: build_graph(Run(config).store("ingest"), *a))[1]
    row(
        f"neighbours of {len(position):,}, store to store",
        "SciPy",
        theirs_s,
        seconds[False],
        f"{theirs_s / seconds[False]:.1f}x",
    )
    row("wide quadrupoles", "", "", seconds[True] - seconds[False], "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--maker", help="a script that makes the box, instead of our own mock")
    args = parser.parse_args()
    console.quiet()
    heading("Job", "Peer", "Peer, s", "Ours, s", "Ratio")
    cross_match(args.work)
    neighbours(args.work, args.maker)
