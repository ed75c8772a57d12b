"""Mock experiments whose answer is known. `null_tests.py` runs them large, and the tests small."""

import pyarrow as pa
import pyarrow.parquet as pq

from delta_hpc import Config, pipeline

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
