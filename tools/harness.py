"""What the benchmarks share: running a command while watching its memory, and printing rows."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from delta_hpc.cluster import resources
from delta_hpc.workflow.table import TABLE

COMMAND = sys.executable, "-m", "delta_hpc"
FOLDERS = {stage.name: stage.folder for stage in TABLE if not stage.optional}


@dataclass
class Measured:
    seconds: float
    total_gb: float  # the peak of all processes together, with shared pages counted once
    largest_gb: float
    output: str


def measure(*command, env=None):
    """Run a command to its end. Memory is sampled twice a second."""
    start_s, total, largest = time.perf_counter(), 0, 0
    environment = os.environ | (env or {})
    process = psutil.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
    )
    while True:
        try:
            output = process.communicate(timeout=0.5)[0]
            break
        except subprocess.TimeoutExpired:
            pass
        try:
            family = [p.memory_info() for p in (process, *process.children(recursive=True))]
        except psutil.Error:  # one has just ended
            continue
        shared = [getattr(each, "shared", 0) for each in family]
        total = max(total, sum(each.rss for each in family) - sum(shared) + max(shared))
        largest = max(largest, *(each.rss for each in family))
    if process.returncode:
        sys.exit(f"{command} failed:\n{output}")
    return Measured(time.perf_counter() - start_s, total / 1e9, largest / 1e9, output)


def delta(*arguments, env=None):
    return measure(*COMMAND, *arguments, env=env)


def stage_seconds(output, folder):
    return json.loads((output / folder / "_stage.json").read_text())["summary"]["seconds"]


def history(output):
    return [json.loads(line) for line in (output / "models/history.jsonl").read_text().splitlines()]


def step_seconds(output):
    """The median full-batch likelihood step, validation included. A fold's first cuts tiles."""
    steps = [r for r in history(output) if r["share"] == 1 and r["phase"] == "likelihood"]
    return statistics.median(r["seconds"] for r in steps if r["step"] > 0)


def box_config(work, catalog, side, shape="phi_high"):
    """A config for a box with the columns of `delta-hpc mock`."""
    config = {
        "output": "run",
        "catalog": {
            "files": [str(Path(catalog).resolve())],
            "id": "id",
            "position": {"x": "x", "y": "y", "z": "z", "periodic": side},
            "shape": {"angle": shape, "unit": "rad", "frame": "x-y"},
            "truth": {"angle": "phi_true", "unit": "rad", "frame": "x-y"},
            "groups": "is_satellite",
        },
    }
    work.mkdir(parents=True, exist_ok=True)
    (work / "config.yaml").write_text(yaml.safe_dump(config))
    return work / "config.yaml"


def make_box(work, side, maker=None, seed=1):
    """Our own mock, or that of a script called as `maker OUT --side SIDE --seed SEED`."""
    folder = work / f"{'other' if maker else 'own'}-{side:g}-{seed}"
    if not (folder / "box.parquet").exists():
        if maker:
            folder.mkdir(parents=True, exist_ok=True)
            measure(sys.executable, maker, folder / "box.parquet", "--side", side, "--seed", seed)
        else:
            delta("mock", folder, f"side={side}", f"seed={seed}")
    return folder / "box.parquet"


def row(*cells):
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def heading(*cells):
    print(f"\n{resources.cores()} cores, {platform.machine()}\n")
    row(*cells)
    row(*["---"] * len(cells))
