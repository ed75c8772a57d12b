"""`delta-hpc plan`: what a run will need, before an allocation is spent.

Before ingest, rows come from the files' headers and the halo from a rule of thumb. Afterwards
both are counted, the halo on real tiles.
"""

import numpy as np

from delta_hpc.catalog.columns import CHUNK_ROWS, Columns
from delta_hpc.catalog.ingest import BATCH_ROWS
from delta_hpc.catalog.locate import find_files
from delta_hpc.catalog.scan import plan_jobs
from delta_hpc.cluster import resources
from delta_hpc.config import Config, Source
from delta_hpc.engine import budget
from delta_hpc.graph.folds import PARTS, FoldMap, Selection
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.graph.survey_tiles import FEWEST_TILES, TILE_ROWS, SurveyTiles
from delta_hpc.graph.wide import SHELLS
from delta_hpc.layout import Layout
from delta_hpc.submit import with_site

SAMPLED_TILES = 3
PREDICTION_ROW_BYTES = 75


def _rows_in(key: str, source: Source) -> tuple[int, int]:
    files = find_files(source.files, f"{key}.files")
    jobs, _ = plan_jobs(source, files, BATCH_ROWS)  # type: ignore[arg-type]
    return sum(piece.expected_rows for job in jobs for _, piece in job.pieces), len(files)


def _measured_halo(
    catalog: Columns, around: Neighbourhood, rows: Selection, tile_rows: int
) -> np.ndarray:
    from delta_hpc.graph.direct import DirectGraph
    from delta_hpc.graph.halos import halo

    size = min(tile_rows, budget.CPU_TILE_ROWS)
    starts = np.linspace(0, len(rows) - size, SAMPLED_TILES).astype(int)
    sizes = np.sum(
        [halo(DirectGraph(catalog, around), rows.rows(s, s + size))[1] for s in starts], axis=0
    )
    return (sizes[1:] / sizes[0] - 1) * (size / tile_rows) ** (1 / 3)  # a halo is a surface


def _ranks(config: Config, rows: int) -> tuple[int, bool, str]:
    if config.slurm.model_fields_set:
        site = with_site(config.slurm)
        by_core = site.launcher == "torchrun" and not site.gpus_per_node
        ranks = (
            site.nodes * (site.tasks_per_node or 1) * ((site.cpus_per_task or 1) if by_core else 1)
        )
        return ranks, bool(site.gpus_per_node), f"on {site.nodes} node(s)"
    compute, gpus = config.compute, resources.gpus(config.compute.device)
    memory = resources.memory_bytes(compute.memory_gb)
    return (
        budget.local_ranks(compute.processes, gpus, resources.cores(), memory, rows),
        gpus > 0,
        "on this machine",
    )


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"


def describe_plan(config: Config) -> str:
    layout, folds = Layout(config), config.train.folds
    around, (rows, files) = layout.around, _rows_in("catalog", config.catalog)
    lines = {"input": f"about {rows:,} rows in {files:,} file(s)"}
    if config.shapes:
        lines["shapes"] = "about {:,} rows in {:,} file(s)".format(
            *_rows_in("shapes", config.shapes)
        )
    catalog = layout.store("ingest") if layout.output("ingest").state() == "done" else None
    training = round(rows * (1 - 1 / folds) * (1 - 1 / PARTS))
    survey_tiles, described = max(FEWEST_TILES, rows // TILE_ROWS), "at most"
    if catalog:
        rows, tiles = catalog.rows, SurveyTiles(catalog)
        selection = Selection(
            catalog, FoldMap.of(catalog, folds).split(0)[0], with_shapes="weight" in catalog
        )
        training, survey_tiles, described = (
            len(selection),
            len(tiles.galaxies),
            f"({tiles.describe()})",
        )
    lines["rows"] = (
        f"{rows:,} galaxies, {training:,} training each of {folds} folds"
        + " (before cuts)" * (not catalog)
    )

    ranks, on_gpu, where = _ranks(config, rows)
    share, size = max(1, -(-training // ranks)), config.graph.tile_size
    most = (
        size if isinstance(size, int) else budget.GPU_TILE_ROWS if on_gpu else budget.CPU_TILE_ROWS
    )
    count = -(-share // most)
    tile_rows = -(-share // count)
    if catalog and training:
        halo = _measured_halo(catalog, around, selection, tile_rows)
    else:
        halo = (1 + (around.k / tile_rows) ** (1 / 3) * np.array([1.0, 2.0, 3.0])) ** 3 - 1
    wide_bytes = 12 * SHELLS * around.wide
    kept_bytes = share * (around.k * ((20 if on_gpu else 16) * (1 + halo[1]) + 8) + wide_bytes + 40)
    working_bytes = tile_rows * budget.working_bytes_per_row(around.k, config.model.width)
    working_bytes += 0 if on_gpu else budget.RANK_BYTES
    spill_bytes = rows * (300 if config.shapes else 130)
    stores_bytes = rows * (
        52
        + 24 * config.catalog.position.sky
        + 4 * len(config.properties)
        + 4 * around.k
        + 4
        + wide_bytes
    )
    chunks = -(-rows // CHUNK_ROWS)
    arrays = len(catalog.arrays) - 2 if catalog else 7
    lines |= {
        "ranks": f"{ranks} {'GPU' if on_gpu else 'CPU'} rank(s) {where}",
        "tiles": f"{count:,} for each rank, of {tile_rows:,} galaxies, in a full-batch step",
        "halo": "{:.0%}, {:.0%} and {:.0%} more rows within one, two and three hops".format(*halo)
        + (" (measured)" if catalog else " (estimated)"),
        "memory": f"{_size(kept_bytes + working_bytes)} for each "
        f"{'GPU' if on_gpu else 'rank'} to keep every tile; with less, some are "
        f"{'streamed' if on_gpu else 'cut again each step'}",
        "disk": f"{_size(stores_bytes + PREDICTION_ROW_BYTES * rows)}, "
        f"and {_size(spill_bytes)} more during ingest",
        "predict": f"{survey_tiles:,} survey tiles {described}",
        "files": f"about {chunks * (arrays + 2 + around.wide) + survey_tiles + 60 + 3 * folds:,}",
    }
    return "\n".join(f"{name:8} {text}" for name, text in lines.items())
