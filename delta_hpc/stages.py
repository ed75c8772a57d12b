"""The work of each stage: from a config to the calls that fill its folder.

Every rank calls these. Imports are local, because a rerun with nothing to do must stay quick.
"""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from delta_hpc.cluster import resources
from delta_hpc.cluster.ranks import World
from delta_hpc.console import say
from delta_hpc.errors import InputError
from delta_hpc.files import read_json
from delta_hpc.layout import STORE, Layout

if TYPE_CHECKING:
    from delta_hpc.engine.train import Setup
    from delta_hpc.model.spec import Architecture, Models

Summary = dict[str, Any] | None  # None: the stage is not complete yet


@dataclass(frozen=True)
class Work:
    layout: Layout
    world: World
    folder: Path
    tiles: list[int] | None = None  # only these survey tiles
    part: tuple[int, int] = (0, 1)  # only this one of so many shares of them

    @property
    def memory_bytes(self) -> int:
        return resources.memory_bytes(self.layout.config.compute.memory_gb)

    def threads(self, task_bytes: int) -> int:
        affordable = self.memory_bytes // self.world.local_size // task_bytes - 1
        return max(1, min(self.world.threads, affordable))

    def models(self) -> "Models":
        from delta_hpc.model.spec import Models

        return Models.load(self.layout.models_folder)

    @contextmanager
    def setup(self, architecture: "Architecture") -> Iterator["Setup"]:
        from delta_hpc.engine import backend
        from delta_hpc.engine.budget import plan_budget
        from delta_hpc.engine.train import Setup

        layout, world, config = self.layout, self.world, self.layout.config
        with backend.one_thread():
            with world.together():
                ops = backend.choose_ops(world.device, config.compute.kernels)
                backend.check_kernels(ops, world.device, architecture, layout.around)
                catalog, graph = layout.store("ingest"), layout.store("graph")
            sizes = config.graph.tile_size, layout.around.k, architecture.width
            budget = plan_budget(world, self.memory_bytes, *sizes)
            say(f"  {_where(world, ops.name)}")
            yield Setup(catalog, graph, ops, budget, world)


def _where(world: World, method: str) -> str:
    return (
        f"{method} on {world.device.partition(':')[0]}, {world.size} rank{'s' * (world.size > 1)}"
    )


def ingest(work: Work) -> Summary:
    from delta_hpc.catalog import ingest
    from delta_hpc.cluster.dask_ranks import on_ranks
    from delta_hpc.cluster.tasks import Pool, connect

    config, world = work.layout.config, work.world
    threads = work.threads(ingest.task_bytes(config))

    def with_client(client: Any) -> Summary:
        return ingest.ingest(config, work.folder / STORE, Pool(threads, client))

    def alone() -> Summary:
        with connect(config.compute.dask_scheduler) as client:
            return with_client(client)

    if world.size > 1 and not config.compute.dask_scheduler:
        return on_ranks(world, threads, with_client)
    return world.once(alone)


def graph(work: Work) -> Summary:
    from delta_hpc.graph.build import TASK_BYTES, build_graph

    layout, world = work.layout, work.world
    search, threads = layout.config.compute.neighbours, work.threads(TASK_BYTES)
    used = build_graph(
        layout.store("ingest"), work.folder / STORE, layout.around, world, threads, search
    )
    say(f"  {_where(world, used)}")
    return {"search": used}


def train(work: Work) -> Summary:
    from delta_hpc.engine.train import train_models
    from delta_hpc.model.spec import Architecture

    layout, config, attrs = work.layout, work.layout.config, work.layout.store("ingest").attrs
    architecture = Architecture(
        config.model.kind, config.model.width, attrs["property_mean"], attrs["property_spread"]
    )
    with work.setup(architecture) as setup:
        train_models(
            setup, work.folder, architecture, layout.around, layout.recipe, config.train.folds
        )
    return {"ran_on": _where(work.world, setup.ops.name)}


def predict(work: Work) -> Summary:
    from delta_hpc.graph.survey_tiles import SurveyTiles, tile_file

    world, tiles = work.world, SurveyTiles(work.layout.store("ingest"))

    def missing(among: list[int]) -> list[int]:
        return [tile for tile in among if not (work.folder / tile_file(tile)).exists()]

    def choose() -> list[int]:
        if unknown := sorted(set(work.tiles or []) - set(tiles.galaxies)):
            raise InputError(
                f"--tiles: {unknown} hold no galaxies. The tiles are {tiles.describe()}: "
                f"{textwrap.shorten(str(list(tiles.galaxies)), 400)}."
            )
        return missing(tiles.share(sorted(set(work.tiles or tiles.galaxies)), *work.part))

    if wanted := world.once(choose):
        from delta_hpc.engine.predict import write_tiles

        models = work.models()
        with work.setup(models.architecture) as setup:
            write_tiles(setup, models, work.folder, tiles, wanted)

    def conclude() -> Summary:
        if left := missing(list(tiles.galaxies)):
            say(
                f"  {len(left)} of {len(tiles.galaxies)} tiles are still missing; "
                f"the others are in {work.folder}"
            )
            return None
        return read_json(work.folder / "_about.json")

    return world.once(conclude)


def evaluate(work: Work) -> Summary:
    def alone() -> Summary:
        from delta_hpc.analysis.evaluate import TASK_BYTES, evaluate
        from delta_hpc.cluster.tasks import Pool

        layout, pool = work.layout, Pool(work.threads(TASK_BYTES))
        stores = layout.store("ingest"), layout.store("graph")
        evaluate(*stores, work.models(), layout.folder("predict"), work.folder, pool)
        return {}

    return work.world.once(alone)


def explain(work: Work) -> Summary:
    from delta_hpc.analysis.explain import explain

    models = work.models()
    with work.setup(models.architecture) as setup:
        explain(setup, models, work.layout.recipe, work.layout.config.explain, work.folder)
    return {}


def report(work: Work) -> Summary:
    def alone() -> Summary:
        from delta_hpc.analysis.report import write_report

        layout = work.layout
        explained = layout.folder("explain") if layout.record("explain") else None
        ingested = layout.record("ingest")["summary"]
        write_report(
            layout.config,
            ingested,
            work.models(),
            layout.folder("evaluate"),
            explained,
            work.folder,
        )
        return {}

    return work.world.once(alone)
