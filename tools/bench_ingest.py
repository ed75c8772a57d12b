"""Time `ingest` on each format, as one large file and as many small ones.

    python tools/bench_ingest.py WORK [--against OTHER_CHECKOUT] [--rows N] [--files N]

With `--against`, the two checkouts take turns, and the ratios are this one's over the other's.
Each time is the fastest of the repeats, and covers the whole command.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import fitsio
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
import zarr
from astropy.table import Table

HERE = Path(__file__).resolve().parents[1]
SMALL_ROWS = 50
WHOLE_ROWS = 200_000  # of the formats that astropy reads whole
UNUSED_COLUMNS = 10
# A child's peak memory starts at its parent's, so a small process stands between the two.
LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], capture_output=True).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_mb: float


def catalog(rows, first_id=0):
    rng = np.random.default_rng(first_id)
    ranges = {"ra": (100, 260), "dec": (0, 60), "z": (0.1, 1), "e1": (-0.3, 0.3), "e2": (-0.3, 0.3)}
    columns = {"id": first_id + np.arange(rows), "flag": rng.integers(20, size=rows, dtype="i4")}
    columns |= {name: rng.uniform(*span, rows).round(7) for name, span in ranges.items()}
    return columns | {f"other{i}": rng.random(rows, "f4") for i in range(UNUSED_COLUMNS)}


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)


def write_zarr(path, columns):
    group = zarr.create_group(path)
    for name, values in columns.items():
        group.create_array(name, data=values)


def text_writer(delimiter):
    options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    return lambda path, columns: pyarrow.csv.write_csv(pa.table(columns), path, options)


def astropy_writer(name):
    return lambda path, columns: Table(columns).write(path, format=name)


# Each format's writer, and whether it is also timed as many small files.
FORMATS = {
    "fits": (lambda path, c: fitsio.write(path, list(c.values()), names=list(c)), True),
    "parquet": (lambda path, columns: pq.write_table(pa.table(columns), path), True),
    "h5": (write_hdf5, True),
    "csv": (text_writer(","), True),
    "txt": (text_writer(" "), True),
    "zarr": (write_zarr, False),
    "ipac": (astropy_writer("ascii.ipac"), False),
    "vot": (astropy_writer("votable"), False),
}


def prepare(work, name, files, rows):
    """A config for `files` files of `rows` rows. Files from an earlier run are kept."""
    folder = work / f"{name}-{files}x{rows}"
    if not (folder / "config.yaml").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for i in range(files):
            FORMATS[name][0](folder / f"{i:05d}.{name}", catalog(rows, i * rows))
        source = {
            "files": f"*.{name}",
            "id": "id",
            "where": ["flag != 0"],
            "position": {"ra": "ra", "dec": "dec", "redshift": "z"},
            "shape": {"e1": "e1", "e2": "e2", "frame": "north-east"},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump({"output": "run", "catalog": source}))
    return folder / "config.yaml"


def measure(checkout, config):
    """None if this checkout cannot read the files."""
    shutil.rmtree(config.with_name("run"), ignore_errors=True)
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-m", "delta_hpc", "ingest", config],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdout=subprocess.PIPE,
        text=True,
    )
    status, cpu_s, memory_kb = map(float, process.communicate()[0].split())
    return None if status else Cost(time.perf_counter() - start_s, cpu_s, memory_kb / 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the large file; 0 for none")
    parser.add_argument("--files", type=int, default=10_000, help="small ones; 0 for none")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    checkouts = [HERE, options.against] if options.against else [HERE]
    cases = []
    for name in options.formats:
        rows = min(options.rows, WHOLE_ROWS) if name in ("ipac", "vot") else options.rows
        if rows:
            cases.append((name, 1, rows))
        if options.files and FORMATS[name][1]:
            cases.append((name, options.files, SMALL_ROWS))
    print("| Format | Files | Rows | Wall, s | CPU, s | Memory, MB | Ratios of those three |")
    print("| --- " * 7 + "|")
    for name, files, rows in cases:
        config = prepare(options.work.resolve(), name, files, rows)
        turns = [[measure(each, config) for each in checkouts] for _ in range(options.repeats)]
        ours, *other = (
            None if None in costs else Cost(*np.min(costs, axis=0)) for costs in zip(*turns)
        )
        if ours is None:
            sys.exit(f"ingest failed on {config}")
        ratios = ""
        if other:
            ratios = "refused there"
            if other[0]:
                ratios = ", ".join(f"{ratio:.2f}" for ratio in np.divide(ours, other[0]))
        print(
            f"| {name} | {files:,} | {files * rows:,} | {ours.wall_s:.1f} | {ours.cpu_s:.1f} | "
            f"{ours.memory_mb:.0f} | {ratios} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
