"""Two surveys at 2 and 20 million galaxies: each stage's time a galaxy, and the peak memory.

It needs about 35 GB of disk.
"""

import argparse
import json
import shutil
from pathlib import Path

from harness import FOLDERS, delta, heading, row, stage_seconds, step_seconds

# Wider sky at the same depth, as a survey grows. Each has three shapes for each galaxy.
FOOTPRINTS = {
    "2": ("ra_width_deg=86", "dec_min_deg=0", "dec_max_deg=21.5"),
    "20": ("ra_width_deg=257", "dec_min_deg=-15", "dec_max_deg=75"),
}
DEPTH = "redshift_max=0.8", "falloff_redshift=1.0", "extra_shapes=2.05", "stripe_amplitude=0"
SETTINGS = "compute.memory_gb=8", "train.steps=2", "train.schedule=full-batch"
STAGES = "ingest", "graph", "train", "predict", "evaluate", "report"


def survey(work, size):
    folder = work / f"survey-{size}"
    delta("mock", folder, "--survey", *FOOTPRINTS[size], *DEPTH)
    return folder / "config.yaml"


def time_stages(config):
    output = config.with_name("run")
    shutil.rmtree(output, ignore_errors=True)
    memory_gb = {stage: delta(stage, config, *SETTINGS).total_gb for stage in STAGES}
    summary = json.loads((output / "catalog/_stage.json").read_text())["summary"]
    seconds = {stage: stage_seconds(output, FOLDERS[stage]) for stage in STAGES}
    print(f"{summary['galaxies']:,} galaxies, {summary['match']['shapes_read']:,} shapes")
    return summary["galaxies"], seconds | {"one step": step_seconds(output)}, memory_gb


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sizes", nargs=2, default=["2", "20"], choices=FOOTPRINTS)
    args = parser.parse_args()
    (few, quick, _), (many, slow, memory_gb) = (
        time_stages(survey(args.work, size)) for size in args.sizes
    )
    heading("Stage", "Small, s", "Large, s", "Growth of time a galaxy", "Large, GB")
    for stage in slow:
        row(
            stage,
            quick[stage],
            slow[stage],
            f"{slow[stage] / many / (quick[stage] / few) - 1:+.0%}",
            memory_gb.get(stage, ""),
        )
