"""The measure stage's time and peak memory, for even surveys of one density and several sizes.

    python tools/bench_measure_scale.py WORK --millions 2 20 --set measure.pi_max=40

Twenty million galaxies need about 12 GB of disk.
"""

import argparse
import resource
import shutil
from pathlib import Path

from bench_randoms import write_survey
from harness import delta, heading, row, stage_seconds

SETTINGS = "train.steps=1", "catalog.magnification_slope=null"
WHOLE_FOOTPRINT = 20  # millions of galaxies


def processor_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[2, 20], help="of galaxies")
    parser.add_argument("--randoms", type=int, default=2, help="for each galaxy")
    parser.add_argument("--memory-gb", type=float, default=2)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    heading("Millions", "Stage, s", "Command, core seconds", "Those for each million", "GB")
    for millions in arguments.millions:
        folder = arguments.work / f"measure-{millions}"
        folder.mkdir(parents=True)
        config = write_survey(folder, millions, arguments.randoms, millions / WHOLE_FOOTPRINT)
        delta("run", config, *SETTINGS)
        before_s, memory = processor_seconds(), f"compute.memory_gb={arguments.memory_gb}"
        measured = delta("measure", config, *SETTINGS, memory, *arguments.set)
        used_s = processor_seconds() - before_s
        seconds = stage_seconds(folder / "run", "measurements")
        row(millions, seconds, used_s, used_s / millions, measured.total_gb)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
