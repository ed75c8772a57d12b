"""SIGKILL `delta-hpc run` at random moments in every stage, and compare with an undisturbed run."""

import argparse
import json
import random
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from harness import COMMAND, FOLDERS, delta, stage_seconds

from delta_hpc.cluster.claim import locked
from delta_hpc.workflow.layout import LOCK

STAGES = list(FOLDERS)


def result(output):
    metrics = json.loads((output / "metrics.json").read_text())
    steps = (output / "models/history.jsonl").read_text().count("\n")
    table = pq.read_table(output / "predictions")
    columns = [column.to_numpy() for column in table.columns]
    return [c.tolist() if c.dtype == object else c.tobytes() for c in columns], metrics, steps


def killed_in(stage, after_s, arguments, output):
    """Whether the run was killed, `after_s` into `stage`. Its ranks must follow on their own."""
    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as run:
        for line in run.stderr:
            if line.strip() == stage:
                time.sleep(after_s)
                run.kill()
                break
    if run.returncode > 0:
        raise RuntimeError(f"the rerun before {stage} failed with status {run.returncode}")
    with locked(output / LOCK, wait=True):
        return run.returncode < 0


def disturb(config, reference, output, plan, overrides=()):
    """Kill once for each (stage, share of its time) of `plan`, then finish. Returns the kills."""
    arguments, kills = ["run", str(config), f"output={output}", *overrides], Counter()
    for stage, share in plan:
        if not (output / FOLDERS[stage]).exists():
            kills[stage] += killed_in(
                stage, share * stage_seconds(reference, FOLDERS[stage]), arguments, output
            )
    delta(*arguments)
    if result(output) != result(reference):
        raise AssertionError(f"{output} differs from the undisturbed {reference}")
    return kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, kills, work = random.Random(args.seed), Counter(), args.work / "kills"
    delta("mock", work, "--survey", "ra_width_deg=14")
    delta("run", work / "config.yaml")
    while kills.total() < args.kills:
        shutil.rmtree(work / "disturbed", ignore_errors=True)
        plan = [
            (stage, share) for stage in STAGES for share in sorted(rng.random() for _ in range(4))
        ]
        kills += disturb(work / "config.yaml", work / "run", work / "disturbed", plan)
        print(f"identical after {kills.total()} kills: {dict(kills)}", flush=True)
