"""The final prediction, from files to Parquet, with fixed random weights of order one."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import (
    BOX,
    SKY,
    clumps,
    eta,
    north_east,
    predicted,
    sky_config,
    sky_rows,
    vouch_for,
    write,
)

from delta_hpc import pipeline
from delta_hpc.models.trained import weights_path, write_tensors
from delta_hpc.training.backend import choose_ops, randomise
from delta_hpc.workflow.run import Run

N = 500
TURN = Rotation.from_euler("z", 0.7).as_matrix()
TUMBLE = Rotation.from_rotvec([0.3, -1.5, 0.4]).as_matrix()
MOTIONS = {
    "box turn": (False, TURN, 0),
    "box mirror": (False, np.diag([1, -1, 1]) @ TURN, 0),
    "box flip of the line of sight": (False, np.diag([1, 1, -1]), 0),
    "box shift": (False, np.eye(3), [900, -31, 7]),
    "box reordering": (False, np.eye(3), 0),
    "sky turn": (True, TUMBLE, 0),
    "sky mirror": (True, -TUMBLE, 0),
    "sky reordering": (True, np.eye(3), 0),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}
    for kind in "equivariant", "paper":
        folder = tmp_path_factory.mktemp(kind)
        config = sky_config(
            folder, write(folder / "sky.parquet", sky_rows()), rest={"model": {"kind": kind}}
        )
        pipeline.train(config)
        run = Run(config)
        model = run.trained().architecture.build(choose_ops("cpu"))
        randomise(model, 5)
        for fold in 0, 1:
            weights = {name: value.numpy() for name, value in model.state_dict().items()}
            write_tensors(weights_path(run.models_folder, fold), weights)
        vouch_for(run.models_folder)
        folders[kind] = config.output
    return folders


def predict(folder, model, position, sky, order):
    """eta, and each galaxy's two sky axes."""
    folder.mkdir()
    x, y, z = position.T
    distance = np.linalg.norm(position, axis=1)
    columns = {"x": x, "y": y, "z": z}
    if sky:
        columns = {
            "ra": np.degrees(np.arctan2(y, x)),
            "dec": np.degrees(np.arcsin(z / distance)),
            "z": distance / 3000,
        }
    file = write(folder / "in.parquet", {"id": order} | {n: v[order] for n, v in columns.items()})
    config = sky_config(
        folder, file, position=SKY if sky else BOX, shape=None, rest={"predict": {"model": model}}
    )
    return eta(predicted(config)), north_east(position) if sky else np.eye(3)[:2]


def asymmetry(tmp_path, model, sky, matrix, shift):
    position = clumps(N, 60) + sky * np.array([200, -30, -30])  # across RA 0; tumbled, near a pole
    before, (first, second) = predict(tmp_path / "before", model, position, sky, np.arange(N))
    order = np.random.default_rng(0).permutation(N)
    after, axes = predict(tmp_path / "after", model, position @ matrix.T + shift, sky, order)
    angle = np.angle(before)[:, None] / 2
    moved = (np.cos(angle) * first + np.sin(angle) * second) @ matrix.T
    expected = (
        abs(before) * ((moved * axes[0]).sum(axis=1) + 1j * (moved * axes[1]).sum(axis=1)) ** 2
    )
    assert np.median(abs(before)) > 0.1
    return abs(after - expected).max() / np.median(abs(before))


@pytest.mark.parametrize("motion", MOTIONS)
def test_the_default_prediction_follows(motion, models, tmp_path):
    assert asymmetry(tmp_path, models["equivariant"], *MOTIONS[motion]) < 2e-4


@pytest.mark.parametrize("motion", ["box turn", "sky mirror"])
def test_the_paper_head_does_not(motion, models, tmp_path):
    assert asymmetry(tmp_path, models["paper"], *MOTIONS[motion]) > 0.1


def test_a_shift_across_a_periodic_edge_changes_nothing(models, tmp_path):
    results = []
    for name, shift in ("a", 0), ("b", [-45, 13, 80]):
        file = write(
            tmp_path / f"{name}.parquet",
            {"id": np.arange(N)} | dict(zip("xyz", (clumps(N, 90) + shift).T)),
        )
        settings = {
            "position": BOX | {"periodic": 90},
            "shape": None,
            "rest": {"predict": {"model": models["equivariant"]}},
        }
        results.append(eta(predicted(sky_config(tmp_path / name, file, **settings))))
    np.testing.assert_allclose(*results, atol=1e-4)
