"""Signal-to-noise on real galaxies: GLADE+ with the angles and axis ratios of HyperLEDA.

The file has the columns ra, dec, z, position_angle_deg and axis_ratio.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import heading, row

from delta_hpc import Config, console, pipeline
from delta_hpc.models.shape_steps import SHAPE_EDGES

SAMPLES = {"All": [], "150 < RA < 200": ["ra > 150", "ra < 200"]}
SHAPE = {
    "angle": "position_angle_deg",
    "unit": "deg",
    "axis_ratio": "axis_ratio",
    "frame": "north-east",
}


def over_shape_noise(output):
    """The signal-to-noise of e_ia with the likelihood's score, and with the direction alone."""
    table = pq.read_table(output / "predictions", filters=[("has_shape", "=", True)])
    e, e_ia = (
        table[first].to_numpy() + 1j * table[second].to_numpy().astype(float)
        for first, second in (("e1", "e2"), ("e1_ia", "e2_ia"))
    )
    fits = json.loads((output / "models/models.json").read_text())["fits"]
    gains = np.array([fit["shape_gains"] for fit in fits])
    terms = (e_ia.conj() * e / abs(e)).real
    scored = terms * gains[table["fold"].to_numpy(), SHAPE_EDGES.searchsorted(abs(e))]
    return [each.sum() / np.linalg.norm(each) for each in (scored, terms)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("catalog", type=Path)
    args = parser.parse_args()
    console.quiet()
    keys = "signal_to_noise", "detection_sigma", "linear_signal_to_noise", "gain_over_linear_sigma"
    heading("Sample", "Start", "Shapes", "Over shape noise", "With g = 1", *keys, "slope")
    for number, (sample, cuts) in enumerate(SAMPLES.items()):
        for start in "mocks", "scratch":
            shutil.rmtree(output := args.work / f"{number}-{start}", ignore_errors=True)
            position = {"ra": "ra", "dec": "dec", "redshift": "z"}
            catalog = {"files": args.catalog, "position": position, "shape": SHAPE, "where": cuts}
            metrics = pipeline.run(Config(output=output, catalog=catalog, train={"start": start}))
            scores = [*over_shape_noise(output), *(metrics[key] for key in (*keys, "slope"))]
            row(sample, start, metrics["with_shape"], *scores)
