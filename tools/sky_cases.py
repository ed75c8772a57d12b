"""Experiments on a light cone whose answer is known. `bench_sky.py` runs them large, tests small.

A cone is a dict of the columns id, ra, dec, z, e1 and e2 (north-east), and its randoms a file.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc import Config, pipeline

SKY = {"ra": "ra", "dec": "dec", "redshift": "z"}
SHAPE = {"e1": "e1", "e2": "e2", "frame": "north-east", "kind": "shear"}


def cone_config(folder, columns, randoms=None, catalog=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / "cone.parquet")
    source = {"files": folder / "cone.parquet", "id": "id", "position": SKY, "shape": SHAPE}
    if randoms:
        source["randoms"] = {"files": randoms, "position": SKY}
    return Config(output=folder / "run", catalog=source | (catalog or {}), **settings)


def e_ia_of(config):
    """The IDs in order, and their complex predictions."""
    table = pq.read_table(config.output / "predictions").sort_by("id")
    e1, e2 = (table[name].to_numpy().astype(float) for name in ("e1_ia", "e2_ia"))
    return table["id"].to_numpy(), e1 + 1j * e2


def with_wave(columns, ell, kappa, along_dec):
    """A cone near the equator, lensed by a plane wave. Also each galaxy's kappa and shear."""
    name = "dec" if along_dec else "ra"
    angle = np.radians(columns[name])
    phase = ell * angle + 1
    moved = np.degrees(angle + 2 * kappa * np.sin(phase) / ell)
    convergence = kappa * np.cos(phase)
    return columns | {name: moved}, convergence, convergence * (1 if along_dec else -1) + 0j


def measured_response(folder, trained, columns, ell, magnified, kappa=0.04, directions=(0, 1)):
    """R from outside: by `predict`, on catalogs with opposite waves put in.

    `magnified(columns, kappa)` gives the lensed catalog, and any more keys of `catalog`.
    """
    top = bottom = 0
    randoms = trained.catalog.randoms and trained.catalog.randoms.files
    for along_dec in directions:
        found = []
        for sign in 1, -1:
            lensed, convergence, _ = with_wave(columns, ell, sign * kappa, along_dec)
            lensed, keys = magnified(lensed, convergence)
            keys |= {"shape": None, "properties": trained.catalog.properties}
            settings = {"predict": {"model": trained.output}, "compute": trained.compute}
            config = cone_config(folder, lensed, randoms, keys, **settings)
            pipeline.predict(config)
            found.append(e_ia_of(config))
        ids, first, second = np.intersect1d(found[0][0], found[1][0], return_indices=True)
        _, _, shear = with_wave(columns, ell, kappa, along_dec)
        shear = shear[columns["id"].searchsorted(ids)]
        top += ((found[0][1][first] - found[1][1][second]) / 2 @ shear.conj()).real
        bottom += (shear @ shear.conj()).real
    return top / bottom
