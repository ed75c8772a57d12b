import os
import shutil

import pytest
import torch
from hypothesis import settings
from support import BOX, BOX_SHAPE, STEPS, sky_config, sky_rows, write

from delta_hpc import Config, console, pipeline
from delta_hpc.mocks.box import make_box
from delta_hpc.mocks.settings import Box

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it must be set before Triton is imported
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
console.quiet()
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def box():
    """About 6,000 galaxies with noise-free alignments in e1 and e2."""
    return make_box(Box(side=140, scenario="full"))


@pytest.fixture(scope="session")
def box_file(box, tmp_path_factory):
    return write(tmp_path_factory.mktemp("box") / "box.parquet", box)


@pytest.fixture(scope="session")
def box_settings(box_file):
    truth = {"angle": "phi_true", "unit": "rad", "frame": "x-y"}
    catalog = {"files": [str(box_file)], "id": "id", "position": BOX | {"periodic": 140}}
    return {
        "catalog": catalog | {"shape": BOX_SHAPE, "truth": truth, "groups": "is_satellite"},
        "train": {"steps": STEPS, "folds": 2},
        "compute": {"processes": 1, "device": "cpu"},
    }


@pytest.fixture(scope="session")
def finished(box_settings, tmp_path_factory):
    """A whole run. Tests that change it take `copied` instead."""
    config = Config(output=tmp_path_factory.mktemp("finished") / "run", **box_settings)
    pipeline.run(config)
    return config


@pytest.fixture
def copied(finished, box_settings, tmp_path):
    shutil.copytree(finished.output, tmp_path / "run")
    return Config(output=tmp_path / "run", **box_settings)


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    pipeline.run(sky_config(folder, write(folder / "in.parquet", sky_rows(200))))
    return folder


@pytest.fixture
def small(small_run, tmp_path):
    """A whole run on 200 galaxies, copied together with its input, so that all of it is done."""
    folder = shutil.copytree(small_run, tmp_path / "small")
    return sky_config(folder, folder / "in.parquet")
