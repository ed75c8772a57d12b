"""Each stage's time and peak memory for a large survey with twelve randoms for each galaxy.

Its galaxies are spread evenly, which is quick to write. It needs about 15 GB of disk.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from harness import delta, heading, row
from sky_cases import SHAPE, SKY

FILE_ROWS = 10**6
RANDOMS_PER_GALAXY = 12
SETTINGS = "compute.memory_gb=8", "train.steps=2", "train.schedule=full-batch"
STAGES = "ingest", "graph", "train", "predict", "evaluate", "report"


def places(rng, share):
    """Over that share of 43% of the sky, to a redshift of 0.8."""
    ra, sine, volume = rng.random((3, FILE_ROWS), np.float32)
    dec = np.degrees(np.arcsin(1.2 * sine - 0.25))
    return {"ra": 257 * share * ra, "dec": dec, "z": 0.8 * np.cbrt(0.01 + 0.99 * volume)}


def write_survey(work, millions, randoms_per_galaxy=RANDOMS_PER_GALAXY, share=1):
    rng = np.random.default_rng(0)
    for number in range(millions):
        e1, e2 = 0.15 * rng.standard_normal((2, FILE_ROWS), np.float32)
        columns = places(rng, share) | {"e1": e1, "e2": e2}
        pq.write_table(pa.table(columns), work / f"galaxies-{number}.parquet", use_dictionary=False)
    for number in range(millions * randoms_per_galaxy):
        path = work / f"randoms-{number}.parquet"
        pq.write_table(pa.table(places(rng, share)), path, use_dictionary=False)
    catalog = {"files": "galaxies-*", "position": SKY, "shape": SHAPE, "magnification_slope": 1}
    catalog["randoms"] = {"files": "randoms-*"}
    (work / "config.yaml").write_text(yaml.safe_dump({"output": "run", "catalog": catalog}))
    return work / "config.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--millions", type=int, default=20, help="of galaxies")
    args = parser.parse_args()
    folder = args.work / f"randoms-{args.millions}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    config = write_survey(folder, args.millions)
    heading("Stage", "Seconds", "GB")
    for stage in STAGES:
        measured = delta(stage, config, *SETTINGS)
        row(stage, measured.seconds, measured.total_gb)
