"""The stages in order. Each function brings its stage, and the ones before it, up to date.

Only `run` and `train` ever train: the others refuse to go on without current models.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from delta_hpc import console, stages
from delta_hpc.cluster import local, ranks, resources, signals
from delta_hpc.cluster.claim import locked
from delta_hpc.cluster.ranks import World
from delta_hpc.config import Config
from delta_hpc.config_file import dump_config
from delta_hpc.engine.budget import local_ranks
from delta_hpc.errors import DeltaError, InputError, explained
from delta_hpc.files import read_json, write_json, write_text
from delta_hpc.layout import FAILURE, FOLDERS, PARTIAL, RESERVED, RESOLVED, Layout

LOCK = ".delta-hpc"  # it also marks the folder as ours
_ON_RANKS = "graph", "train", "predict", "explain"


@contextmanager
def claim(root: Path, *, shared: bool = False) -> Iterator[int]:
    taken = [name for name in RESERVED if (root / name).exists()]
    if taken and not (root / LOCK).exists() and not any(root.glob("*/_stage.json")):
        raise InputError(
            f"output: {root} already holds {', '.join(taken)}, which delta-hpc did not write. "
            "Choose another folder."
        )
    try:
        root.mkdir(parents=True, exist_ok=True)
        (root / LOCK).touch()
    except OSError as error:
        raise InputError(f"output: cannot write to {root}: {error.strerror}.") from error
    with locked(root / LOCK, shared=shared) as descriptor:
        yield descriptor


def _commit(layout: Layout, stage: str, summary: dict[str, Any]) -> None:
    with locked(layout.root / f"{LOCK}.commit", wait=True):  # array tasks may finish together
        if layout.output(stage).state() != "done":
            layout.output(stage).commit(summary)
        layout.retire_outdated(stage)
        with suppress(OSError):
            (layout.root / PARTIAL).rmdir()


def _perform(layout: Layout, world: World, stage: str, options: dict[str, Any]) -> None:
    def begin() -> str | None:
        output = layout.output(stage)
        if output.state() == "done":
            return None
        output.begin()
        return str(output.partial)

    if (folder := world.once(begin)) is None:
        return
    console.say(stage)
    start_s = time.monotonic()
    summary = getattr(stages, stage)(stages.Work(layout, world, Path(folder), **options))
    if summary is not None:
        seconds = round(time.monotonic() - start_s, 2)
        world.once(lambda: _commit(layout, stage, summary | {"seconds": seconds}))
        console.say(f"  done in {seconds:.1f} s")


def _team_size(layout: Layout, stage: str) -> int:
    compute = layout.config.compute
    gpus = resources.gpus(compute.device)
    if stage not in _ON_RANKS or (stage == "graph" and not gpus):  # those use threads
        return 1
    rows = layout.record("ingest")["summary"]["galaxies"]
    return local_ranks(
        compute.processes, gpus, resources.cores(), resources.memory_bytes(compute.memory_gb), rows
    )


def _start_team(
    layout: Layout, size: int, todo: list[str], options: dict[str, Any], locks: list[int]
) -> None:
    with tempfile.TemporaryDirectory(prefix="delta-hpc-") as folder:
        order = {
            "config": layout.config.model_dump(mode="json"),
            "stages": todo,
            "options": options,
        }
        (Path(folder) / "order.json").write_text(json.dumps(order | {"quiet": console.is_quiet()}))
        local.run_team(
            ["-c", f"from {__name__} import serve_team; serve_team()"], size, Path(folder), locks
        )


def serve_team() -> None:
    """The main function of a rank that `_start_team` started."""
    local.follow_parent()
    order = read_json(Path(os.environ[ranks.LOCAL_TEAM]) / "order.json")
    config = Config.model_validate(order["config"])
    try:
        with signals.catching(), explained():
            world = ranks.join(config.compute.device)
            console.quiet(order["quiet"] or not world.leads)
            for stage in order["stages"]:
                _perform(Layout(config), world, stage, order["options"])
    except DeltaError as error:
        local.report(error)
        sys.exit(error.exit_status)


def _pending(layout: Layout, stage: str, may_train: bool, shared: bool) -> bool:
    state = layout.output(stage).state()
    if state != "done" and stage == "train" and not may_train:
        raise InputError(
            f"The models for this config in {layout.root} are {state}. Run `delta-hpc train` or "
            "`delta-hpc run` first, with the same overrides."
        )
    if state != "done" and shared and stage != "predict":
        raise InputError(
            f"The {stage} stage is {state}, and tasks that share an output cannot redo it. "
            f"Run `delta-hpc {stage}` first."
        )
    return state != "done"


def _bring_up_to_date(config: Config, last: str, may_train: bool = False, **options: Any) -> None:
    config = Config.model_validate(config.model_dump())  # a section may have been changed alone
    layout, shared = Layout(config), options.get("part", (0, 1))[1] > 1
    todo = list(FOLDERS)[: list(FOLDERS).index(last) + 1]
    skipped = {"explain"} - {last} | ({"train"} if config.predict.model else set())
    todo = [stage for stage in todo if stage not in skipped] + ["report"] * (last == "explain")
    was_quiet, locks, stage = console.is_quiet(), [], todo[0]
    with ExitStack() as stack:
        stack.enter_context(signals.catching())
        world = ranks.join(config.compute.device)
        console.quiet(was_quiet or not world.leads)
        stack.callback(console.quiet, was_quiet)

        def start() -> None:
            layout.output("ingest"), layout.around
            locks.append(stack.enter_context(claim(layout.root, shared=shared)))
            if not shared:
                (layout.root / FAILURE).unlink(missing_ok=True)

        world.once(start)
        try:
            with explained():
                for stage in todo:
                    if not world.once(lambda: _pending(layout, stage, may_train, shared)):  # noqa: B023
                        continue
                    size = 1 if ranks.launched() else _team_size(layout, stage)
                    if size == 1:
                        _perform(layout, world, stage, options)
                    else:  # starting ranks takes seconds, so one team also does what follows
                        both = stage == "train" and "predict" in todo
                        _start_team(layout, size, [stage] + ["predict"] * both, options, locks)
                    world.once(lambda: write_text(layout.root / RESOLVED, dump_config(config)))
        except Exception as error:
            with suppress(OSError):
                cause = str(error) if isinstance(error, DeltaError) else repr(error)
                if world.leads or not (layout.root / FAILURE).exists():
                    failure = {
                        "stage": stage,
                        "cause": cause,
                        "exit_status": getattr(error, "exit_status", 1),
                    }
                    write_json(layout.root / FAILURE, failure)
            raise


def ingest(config: Config) -> None:
    """Read the survey files into the sorted catalog store."""
    _bring_up_to_date(config, "ingest")


def graph(config: Config) -> None:
    """Find every galaxy's neighbours and wide quadrupoles."""
    _bring_up_to_date(config, "graph")


def train(config: Config) -> None:
    """Train one model for each fold."""
    _bring_up_to_date(config, "train", may_train=True)


def predict(
    config: Config, tiles: Sequence[int] | None = None, part: tuple[int, int] = (0, 1)
) -> None:
    """Write the predictions that are missing.

    Parameters
    ----------
    tiles
        Only these survey tiles. `predictions/` appears once all tiles exist.
    part
        ``(i, n)``: only the i-th of n shares, from 0. The n calls may run at the same time.
    """
    if not 0 <= part[0] < part[1]:
        raise InputError(f"--part is {part[0]}/{part[1]}. Give I/N, with I from 0 to N - 1.")
    _bring_up_to_date(config, "predict", tiles=tiles and [int(tile) for tile in tiles], part=part)


def evaluate(config: Config) -> dict[str, Any]:
    """Score the predictions and run the null tests. Returns `metrics.json`."""
    _bring_up_to_date(config, "evaluate")
    return read_json(config.output / "metrics.json")


def explain(config: Config) -> None:
    """Run the permutation test, UMAP and Shapley values, and add them to the report."""
    _bring_up_to_date(config, "explain")


def report(config: Config) -> Path:
    """Write `report.html` and its figures. Returns the page's path."""
    _bring_up_to_date(config, "report")
    return config.output / "report.html"


def run(config: Config) -> dict[str, Any]:
    """Every stage, but for `explain`, that is missing or stale. Returns `metrics.json`."""
    _bring_up_to_date(config, "report", may_train=True)
    return read_json(config.output / "metrics.json")
