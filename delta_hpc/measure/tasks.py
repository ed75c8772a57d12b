"""Counting on every rank, with a file for each task, so that an interrupted run goes on."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from delta_hpc.checksums import matches_receipt, write_with_receipt
from delta_hpc.cluster.ranks import World
from delta_hpc.cluster.resources import keep_freed_memory
from delta_hpc.cluster.tasks import Pool
from delta_hpc.errors import DeltaError
from delta_hpc.measure.counting import Addition, Counter, Counts, add
from delta_hpc.measure.stored import TASK_FILES, TASKS


def _path(folder: Path, number: int) -> Path:
    return folder / TASKS / TASK_FILES.replace("*", f"{number:06d}")


def count_missing(counter: Counter, folder: Path, world: World, threads: int) -> None:
    """Do the tasks whose files are not in `folder`, or not whole."""
    tasks = counter.tasks()

    def missing() -> list[int]:
        (folder / TASKS).mkdir(exist_ok=True)
        return [n for n in range(len(tasks)) if not matches_receipt(_path(folder, n))]

    def count(number: int) -> None:
        arrays = {
            f"{name}.{part}": np.ascontiguousarray(values)
            for name, addition in counter.count(tasks[number]).items()
            for part, values in addition._asdict().items()
        }
        write_with_receipt(_path(folder, number), save(arrays))

    keep_freed_memory()  # faulting each task's arrays in anew would add a quarter to its time
    waiting = world.once(missing)
    with world.together():
        Pool(threads).map("counting pairs", count, [waiting[i] for i in world.share(len(waiting))])


def add_up(counter: Counter, folder: Path) -> Counts:
    """Always in the same order, so that ranks and interruptions change no digit."""
    counts = counter.zeros()
    for number in range(len(counter.tasks())):
        path = _path(folder, number)
        if not matches_receipt(path):
            raise DeltaError(f"{path} was damaged after it was written. Run again to redo it.")
        arrays = load_file(path)
        names = {key.partition(".")[0] for key in arrays}
        add(counts, {n: Addition(arrays[f"{n}.places"], arrays[f"{n}.values"]) for n in names})
    return counts


def remove_tasks(folder: Path) -> None:
    shutil.rmtree(folder / TASKS)
