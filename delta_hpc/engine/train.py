"""The train stage: one network for each fold, with checkpoints and a history."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delta_hpc.catalog.columns import Columns
from delta_hpc.cluster import signals
from delta_hpc.cluster.ranks import World
from delta_hpc.console import progress, say
from delta_hpc.engine.budget import Budget
from delta_hpc.engine.calibration import calibrate
from delta_hpc.engine.checkpoint import Checkpoints
from delta_hpc.engine.feed import Feed
from delta_hpc.engine.schedule import Recipe
from delta_hpc.engine.trainer import Trainer
from delta_hpc.files import read_json, write_json, write_text
from delta_hpc.graph.folds import FoldMap, Selection
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.model.spec import HISTORY, Architecture, Models, weights_path, write_tensors
from delta_hpc.ops.interface import Ops


@dataclass(frozen=True)
class Setup:
    """What every computation with a network needs."""

    catalog: Columns
    graph: Columns
    ops: Ops
    budget: Budget
    world: World

    def trainer(
        self, architecture: Architecture, recipe: Recipe, cells: tuple[Any, Any]
    ) -> Trainer:
        network = architecture.build(self.ops, recipe.seed).to(self.world.device)
        training, validation = (Selection(self.catalog, c, with_shapes=True) for c in cells)
        if not len(training):  # a handful of galaxies: all of them train
            training, validation = validation, training
        feed = Feed(network, self.catalog, self.graph, self.budget)
        return Trainer(feed, training, validation, recipe, self.world)


def _history_path(folder: Path, fold: int) -> Path:
    return folder / f"history-{fold}.jsonl"


def _run(trainer: Trainer, folder: Path, fold: int, checkpoints: Checkpoints) -> None:
    world, history = trainer.world, _history_path(folder, fold)
    kept_bytes = 0
    if newest := world.once(checkpoints.newest_sound):
        arrays, state = checkpoints.load(newest)
        trainer.restore(arrays, state)
        kept_bytes = state["history_bytes"]
        say(f"  fold {fold}: resuming at step {trainer.schedule.step}")
    else:
        trainer.start_from_linear_fit()
    if world.leads:
        kept = history.read_text()[:kept_bytes] if history.exists() else ""
        write_text(history, kept[: kept.rfind("\n") + 1])
    recipe = trainer.recipe
    remaining = recipe.steps and recipe.pretrain_steps + recipe.steps - trainer.schedule.step
    with progress(f"fold {fold}", remaining) as advance:
        while not trainer.schedule.finished:
            start_s = time.perf_counter()
            record, stop = trainer.step()
            record = {"fold": fold, **record, "seconds": round(time.perf_counter() - start_s, 5)}
            if world.leads:
                with history.open("a") as stream:
                    stream.write(json.dumps(record) + "\n")
                if stop or checkpoints.due():
                    arrays, state = trainer.snapshot()
                    state["history_bytes"] = history.stat().st_size
                    checkpoints.save(trainer.schedule.step, arrays, state)
            best = trainer.chosen["loss"]
            advance(f"step {record['step']}" + (f", validation loss {best:.5f}" if best else ""))
            if stop:
                with world.together():  # no rank leaves before the checkpoint is written
                    raise signals.interruption()
    trainer.finish()


def train_models(
    setup: Setup,
    folder: Path,
    architecture: Architecture,
    around: Neighbourhood,
    recipe: Recipe,
    folds: int,
) -> None:
    catalog, world, shape = setup.catalog, setup.world, setup.catalog.attrs["shape"]
    fold_map = FoldMap.of(catalog, folds)
    with world.together():
        fold_map.check_trainable(catalog)
    fit_paths = [folder / f"fit-{fold}.json" for fold in range(folds)]
    for fold in world.once(lambda: [f for f, path in enumerate(fit_paths) if not path.exists()]):
        trainer, checkpoints = (
            setup.trainer(architecture, recipe, fold_map.split(fold)),
            Checkpoints(folder, fold),
        )
        _run(trainer, folder, fold, checkpoints)
        fit = calibrate(trainer, shape["angles_only"]) | {"checkpoint_s": checkpoints.spent_s}
        if world.leads:
            state = trainer.network.state_dict()
            write_tensors(
                weights_path(folder, fold), {n: v.cpu().numpy() for n, v in state.items()}
            )
            write_json(fit_paths[fold], fit)
        say(
            f"  fold {fold}: {fit['steps']} steps on {fit['training_shapes']:,} shapes, "
            f"kept step {fit['best_step']}"
        )
        trainer.feed.clear()
    if world.leads:
        fits = [read_json(path) for path in fit_paths]
        Models(
            folder, architecture, around, catalog.attrs["properties"], shape, fold_map, fits
        ).save()
        write_text(
            folder / HISTORY, "".join(_history_path(folder, f).read_text() for f in range(folds))
        )
        for fold in range(folds):
            Checkpoints(folder, fold).remove()
