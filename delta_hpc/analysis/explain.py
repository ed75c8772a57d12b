"""The explain stage: the paper's section III, and Shapley values of neighbours."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from scipy.spatial import cKDTree

from delta_hpc.analysis.patch import surroundings
from delta_hpc.analysis.permutation import permutation_test
from delta_hpc.analysis.shapley import shapley_values
from delta_hpc.catalog.columns import Columns
from delta_hpc.config import Explain
from delta_hpc.console import say
from delta_hpc.engine.ensemble import Ensemble
from delta_hpc.engine.feed import split_rows
from delta_hpc.engine.schedule import Recipe
from delta_hpc.engine.train import Setup
from delta_hpc.errors import InputError
from delta_hpc.files import write_json
from delta_hpc.model.spec import Models

FORMAT = 1
SAMPLED_CHUNKS = 32
FEWEST_FOR_UMAP, UMAP_NEIGHBOURS = 30, 15
SEPARATION_BINS = 10


def _sample(catalog: Columns, count: int, rng: np.random.Generator) -> np.ndarray:
    chunks = rng.permutation(catalog.chunks)[:SAMPLED_CHUNKS]
    rows = np.concatenate([catalog.chunk_span(chunk) for chunk in chunks])
    return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))


def _ids(catalog: Columns, rows: np.ndarray) -> list[Any]:
    return catalog.take("id", rows).tolist()


def _rows_of(catalog: Columns, wanted: list[str]) -> np.ndarray:
    chunks = range(catalog.chunks)
    names = (pa.array(catalog.chunk("id", c).tolist()).cast(pa.string()) for c in chunks)
    found = [pc.is_in(ids, pa.array(wanted)).to_numpy(zero_copy_only=False) for ids in names]
    rows = np.concatenate([catalog.chunk_span(chunk)[mask] for chunk, mask in zip(chunks, found)])
    if unknown := set(wanted) - set(map(str, _ids(catalog, rows))):
        raise InputError(f"explain.shapley_ids: no kept galaxy has the IDs {sorted(unknown)[:5]}.")
    return rows


@torch.no_grad()
def _embedding(setup: Setup, ensemble: Ensemble, sample: np.ndarray) -> dict[str, Any] | None:
    """UMAP of the first fold's latent magnitudes: each fold's latent space is its own."""
    if len(sample) < FEWEST_FOR_UMAP:
        return None
    density = setup.graph.take("density", sample)
    cluster, offsets = surroundings(setup.catalog, int(sample[density.argmax()]))
    rows = np.union1d(sample, cluster)
    tiles = map(ensemble.feed.cut, split_rows(rows, 4096))
    sizes = torch.cat([ensemble.networks[0].latent(t)[1].norm(dim=0) for t in tiles]).cpu().numpy()
    # Exact neighbours take a moment here; UMAP's own search would compile for a minute.
    distances, nearest = cKDTree(sizes).query(sizes, UMAP_NEIGHBOURS)
    graph = nearest.astype(np.int32), distances.astype(np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # UMAP says that a seed makes it serial, and the like
        from umap import UMAP

        places = UMAP(UMAP_NEIGHBOURS, precomputed_knn=graph, random_state=0).fit_transform(sizes)
    places = np.nan_to_num(places).astype(float).round(4)
    return {
        "places": places[rows.searchsorted(sample)].tolist(),
        "density": density.tolist(),
        "cluster_offsets": offsets.tolist(),
        "cluster_places": places[rows.searchsorted(cluster)].tolist(),
    }


def _shapley(
    ensemble: Ensemble, rows: np.ndarray, folder: Path, rng: np.random.Generator
) -> dict[str, Any]:
    neighbours, separation, values = shapley_values(ensemble, rows, rng)
    galaxy, slot = np.nonzero(neighbours >= 0)
    separation, values = separation[galaxy, slot], values[galaxy, slot]
    table = {
        "id": _ids(ensemble.catalog, rows[galaxy]),
        "neighbour_id": _ids(ensemble.catalog, neighbours[galaxy, slot].astype(np.int64)),
        "separation_mpc_h": separation,
        "shapley_kappa": values,
    }
    pq.write_table(pa.table(table), folder / "shapley.parquet")
    bins = [some for some in np.array_split(separation.argsort(), SEPARATION_BINS) if len(some)]
    return {
        "galaxies": len(rows),
        "separation_mpc_h": [float(np.median(separation[some])) for some in bins],
        "mean": [float(values[some].mean()) for some in bins],
        "error": [float(values[some].std() / len(some) ** 0.5) for some in bins],
    }


def explain(setup: Setup, models: Models, recipe: Recipe, settings: Explain, folder: Path) -> None:
    catalog, rng = setup.catalog, np.random.default_rng(recipe.seed)

    def interpret() -> dict[str, Any]:
        ensemble, ids = Ensemble(setup, models), settings.shapley_ids
        chosen = _rows_of(catalog, ids) if ids else _sample(catalog, settings.shapley_galaxies, rng)
        say("  Shapley values and UMAP")
        return {
            "format": FORMAT,
            "shapley": _shapley(ensemble, chosen, folder, rng),
            "umap": _embedding(setup, ensemble, _sample(catalog, settings.sample, rng)),
        }

    result = setup.world.once(interpret)
    result["permutation"] = permutation_test(setup, models, recipe, settings)
    setup.world.once(lambda: write_json(folder / "explanation.json", result))
