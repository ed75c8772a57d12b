"""Mock experiments whose answer is known. `null_tests.py` runs them large, and the tests small."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc import Config, pipeline
from delta_hpc.mocks.shapes import lensed

XYZ = {"x": "x", "y": "y", "z": "z"}


def box_run(folder, columns, side=None, kind=None, catalog=None, **settings):
    """The config, and the metrics of a run in this process."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / "box.parquet")
    source = {
        "files": folder / "box.parquet",
        "id": "id",
        "position": XYZ | {"periodic": side},
        "shape": {"e1": "e1", "e2": "e2", "frame": "x-y", "kind": kind},
    }
    config = Config(
        output=folder / "run",
        catalog=source | (catalog or {}),
        compute={"processes": 1},
        **settings,
    )
    pipeline.train(config) if "predict" not in settings else None
    return config, pipeline.evaluate(config)


def as_kind(e, kind):
    return e if kind == "shear" else 2 * e / (1 + abs(e) ** 2)


def multiplicative_bias(folder, box, kind, shear=0.02, **settings):
    """Of cleaned shapes, and of e - e_ia alone, from opposite shears of one noise realisation.

    The models are trained once, on the unsheared box, and applied to each sheared one.
    """
    e = box["e1"] + 1j * box["e2"]
    shapes = {"e1": as_kind(e, kind).real, "e2": as_kind(e, kind).imag}
    trained, _ = box_run(folder / "unsheared", box | shapes, kind=kind, **settings)
    means = []
    for g in shear, -shear, 1j * shear, -1j * shear:
        place, seen = box["x"] + 1j * box["y"], as_kind(lensed(e, g), kind)
        place = place + g * np.conj(place)
        columns = box | {"x": place.real, "y": place.imag, "e1": seen.real, "e2": seen.imag}
        config, _ = box_run(folder / str(g), columns, kind=kind, predict={"model": trained.output})
        table = pq.read_table(config.output / "predictions")
        clean, e_ia = (
            np.mean(table[f"e1_{n}"].to_numpy() + 1j * table[f"e2_{n}"].to_numpy(), dtype=complex)
            for n in ("clean", "ia")
        )
        means.append((np.array([clean, seen.mean() - e_ia, seen.mean()]) * np.conj(g)).real)
    cleaned, subtracted, observed = np.sum(means, axis=0)
    return cleaned / observed - 1, subtracted / observed - 1


def strip(box, side, width=0.12):
    """A long, thin part of a box, whose edges give every galaxy a quadrupole along it."""
    return {name: values[box["y"] < width * side] for name, values in box.items()}


def leaked_bias(config_with, config_without, bias):
    """The share of an additive bias in e1 that reaches the mean prediction."""
    means = [
        pq.read_table(c.output / "predictions")["e1_ia"].to_numpy().mean(dtype=float)
        for c in (config_with, config_without)
    ]
    return (means[0] - means[1]) / bias
