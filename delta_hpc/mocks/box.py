"""A periodic box with known alignments."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc.geometry.space import wrap
from delta_hpc.mocks.settings import Box
from delta_hpc.mocks.shapes import ellipticity, projected_angle_rad
from delta_hpc.mocks.universe import SCENARIOS, Universe


def make_box(box: Box) -> dict[str, np.ndarray]:
    """Columns in random order. `phi_<scenario>` are angles; e1 and e2 are the chosen scenario's."""
    universe, rng = Universe(box.side, box.seed), np.random.default_rng([box.seed, 2])
    galaxies = universe.cube(np.zeros(3, int), universe.cells, box.density, rng)
    galaxies, axes = galaxies.where(rng.permutation(len(galaxies))), np.eye(3)[None]
    angles = {f"phi_{s}": projected_angle_rad(galaxies.noisy_axis(s, rng), axes) for s in SCENARIOS}
    e = ellipticity(angles[f"phi_{box.scenario}"], rng) + box.bias_e1
    return {
        "id": np.arange(len(galaxies)),
        **dict(zip("xyz", wrap(galaxies.position, box.side).T)),
        "is_satellite": galaxies.is_satellite,
        "phi_true": angles["phi_full"],
        **angles,
        "e1": e.real,
        "e2": e.imag,
    }


def write_box(box: Box, folder: Path) -> dict[str, Any]:
    """Returns the config's sections, with paths relative to `folder`."""
    pq.write_table(pa.table(make_box(box)), folder / "box.parquet")
    return {
        "catalog": {
            "files": ["box.parquet"],
            "id": "id",
            "position": {"x": "x", "y": "y", "z": "z", "periodic": box.side},
            "shape": {"e1": "e1", "e2": "e2", "frame": "x-y", "kind": "shear"},
            "truth": {"angle": "phi_true", "unit": "rad", "frame": "x-y"},
            "groups": "is_satellite",
        }
    }
