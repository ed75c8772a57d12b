"""Galaxies that several catalogs list. Only the first catalog keeps them.

All catalogs are cut into the same slabs, each with a margin, and a task searches one slab.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from delta_hpc.cluster.tasks import Pool
from delta_hpc.constants import scientific
from delta_hpc.geometry.space import Space, unit_vectors
from delta_hpc.ingest import runs
from delta_hpc.ingest.batches import COORDINATES, Batches

SAME_GALAXY_ARCSEC = scientific(1.0)
SAME_GALAXY_REDSHIFT = scientific(0.003)  # of Δz / (1 + z): 900 km/s, as a quasar's spectra differ
SAME_GALAXY_MPC_OVER_H = scientific(1e-3)  # in a box: what text or single precision rounds off
_CANDIDATES = 4
_ACROSS_SLABS = np.array([0.48, 0.6, 0.64])  # a unit vector along which no survey is flat
_KEY_OFFSET = 2**40  # makes every key positive
_MARGIN = 2  # in keys, which count in the largest separation of one galaxy's rows


def _scaled(coordinates: np.ndarray, space: Space) -> np.ndarray:
    """[n, 4]: one galaxy's rows lie within 1 in the first three, and within 1 in the last."""
    if not space.sky:
        return np.column_stack([coordinates / SAME_GALAXY_MPC_OVER_H, np.zeros(len(coordinates))])
    ra, dec, redshift = coordinates.T
    direction = unit_vectors(ra, dec) / np.radians(SAME_GALAXY_ARCSEC / 3600)
    return np.column_stack([direction, np.log1p(redshift) / SAME_GALAXY_REDSHIFT])


def _with_images(table: pa.Table, side: float) -> pa.Table:
    """The rows at a low face of a periodic box stand beyond the opposite face too."""
    for name in COORDINATES:
        images = table.filter(runs.column(table, name) < SAME_GALAXY_MPC_OVER_H)
        images = runs.with_column(images, name, runs.column(images, name) + side)
        table = pa.concat_tables([table, images.select(table.column_names)])
    return table


def _has_twin(points: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    found = np.zeros(len(points), bool)
    if len(points) and len(earlier):
        tree = KDTree(earlier, balanced_tree=False, compact_nodes=False)
        _, nearest = tree.query(points, _CANDIDATES, distance_upper_bound=1.5)
        point, rank = np.nonzero(nearest < len(earlier))
        apart = points[point] - earlier[nearest[point, rank]]
        same = (np.linalg.norm(apart[:, :3], axis=1) <= 1) & (np.abs(apart[:, 3]) <= 1)
        found[point[same]] = True
    return found


@dataclass(frozen=True)
class _Search:
    work: Path
    catalogs: list[Batches]
    space: Space

    def keyed(self, catalog: int) -> list[Path]:
        batches = range(len(self.catalogs[catalog]))
        return [self.work / f"slabs-{catalog}-{batch}.arrow" for batch in batches]

    def twins(self, catalog: int, slab_start: int) -> Path:
        return self.work / f"twins-{catalog}-{slab_start}.arrow"

    def _points(self, table: pa.Table) -> np.ndarray:
        return _scaled(runs.matrix(table, *COORDINATES), self.space)

    def key_batch(self, item: tuple[int, int]) -> None:
        catalog, batch = item
        table = self.catalogs[catalog].load(batch).select(["serial", *COORDINATES])
        if self.space.period:
            table = _with_images(table, self.space.period)
        keys = (self._points(table)[:, :3] @ _ACROSS_SLABS + _KEY_OFFSET).astype(np.int64)
        runs.write_sorted(self.keyed(catalog)[batch], table, keys)

    def search_slab(self, keys: runs.KeyRange) -> None:
        with_margin = keys[0] - _MARGIN, keys[1] + _MARGIN
        earlier = self._points(runs.read_range(self.keyed(0), with_margin))
        for catalog in range(1, len(self.catalogs)):
            table = runs.read_range(self.keyed(catalog), with_margin)
            points = self._points(table)
            twins = table.select(["serial"]).filter(_has_twin(points, earlier))
            runs.write_sorted(self.twins(catalog, keys[0]), twins, runs.column(twins, "serial"))
            earlier = np.concatenate([earlier, points])


def without_earlier(pool: Pool, work: Path, catalogs: list[Batches], space: Space) -> list[Batches]:
    """Each catalog without the galaxies that one before it lists."""
    if len(catalogs) == 1:
        return catalogs
    search = _Search(work, catalogs, space)
    items = [(number, batch) for number, each in enumerate(catalogs) for batch in range(len(each))]
    pool.map("indexing tracers", search.key_batch, items)
    starts = runs.splitters([search.keyed(number)[batch] for number, batch in items], len(items))
    slabs = list(zip(starts, [*starts[1:], runs.MAX_KEY - _MARGIN]))
    pool.map("finding galaxies listed twice", search.search_slab, slabs)
    return catalogs[:1] + [
        replace(each, repeated=each.repeated + [search.twins(number, start) for start in starts])
        for number, each in enumerate(catalogs[1:], 1)
    ]
