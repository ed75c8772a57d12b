"""Ingest without the runner, for the tests of its stores."""

import numpy as np
from support import SKY, SKY_SHAPE, whole

from delta_hpc import Config
from delta_hpc.cluster.tasks import Pool
from delta_hpc.data.schema import RANDOMS, SPARE_RANDOMS, STORE
from delta_hpc.data.store import Store
from delta_hpc.ingest.build import ingest

OMEGA_M = 0.3


class Ingested:
    """`catalog`, `randoms` and `spare` are each a store's arrays, or None without that store."""

    def __init__(self, config, chunk_rows=256, batch_rows=2048):
        self.folder = config.output / f"stores-{len(list(config.output.glob('stores-*')))}"
        self.summary = ingest(config, self.folder / STORE, Pool(1), chunk_rows, batch_rows)
        paths = [self.folder / name for name in (STORE, RANDOMS, SPARE_RANDOMS)]
        self.stores = [Store(path) if path.exists() else None for path in paths]
        self.catalog, self.randoms, self.spare = (each and whole(each) for each in self.stores)

    def by_id(self, name):
        """A column of the targets."""
        is_target = self.catalog.get("is_target", slice(None))
        return self.catalog[name][is_target][self.catalog["id"][is_target].argsort()]

    def files(self, *left_out):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {
            str(path.relative_to(self.folder)): path.read_bytes()
            for path in paths
            if path.parent.name not in left_out
        }


def config_of(path, catalog=None, **sections):
    own = {"files": [path], "id": "id", "position": SKY, "shape": SKY_SHAPE} | (catalog or {})
    cosmology = {"omega_m": OMEGA_M}
    return Config(output=path.parent / "run", catalog=own, cosmology=cosmology, **sections)


def distance_at(redshift):
    grid = np.linspace(0, 1, 20_001)
    middle = 1 + (grid[1:] + grid[:-1]) / 2
    steps = 2997.92458 * grid[1] / np.sqrt(OMEGA_M * middle**3 + 1 - OMEGA_M)
    return np.interp(redshift, grid, np.append(0, steps.cumsum()))


def directions(rows):
    ra, dec = np.radians(rows["ra"]), np.radians(rows["dec"])
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=1)


def positions(rows):
    return directions(rows) * distance_at(rows["z"])[:, None]


def part(rows, chosen):
    return {name: np.asarray(values)[chosen] for name, values in rows.items()}
