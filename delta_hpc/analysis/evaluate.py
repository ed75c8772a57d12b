"""The evaluate stage: scores, significance and null tests, from the sums of all tiles."""

from pathlib import Path
from typing import Any

import numpy as np

from delta_hpc.analysis import correlation, jackknife
from delta_hpc.analysis.sums import Sums, TileReader
from delta_hpc.catalog.columns import Columns
from delta_hpc.cluster.tasks import Pool
from delta_hpc.files import read_json, write_json
from delta_hpc.geometry.frames import SIGNS
from delta_hpc.geometry.space import ra_dec_deg
from delta_hpc.graph.folds import SHAPES, FoldMap
from delta_hpc.model.spec import Models

FORMAT = 1
TASK_BYTES = 4 * 10**8
Z_95 = 1.96
BOOTSTRAP_DRAWS = 1000
TYPICAL_SHEAR = 0.02  # rms of each component, for the lensing-only significance
FRAME_SIGMA = 4.0  # by how much another frame must fit better


def _improvement(name: str, by_region: np.ndarray, by_error: np.ndarray) -> dict[str, Any]:
    """From (count, score) sums. The paper's bootstrap resamples a fine histogram of the errors."""
    key, count = f"{name}_improvement", int(by_region[:, 0].sum())
    if count == 0:
        return {key: None}
    mean, error = jackknife.ratio(100 * by_region[:, 1], by_region[:, 0])
    half = Z_95 * jackknife.MUTUAL_TRAINING * error
    draws = np.random.default_rng(0).multinomial(count, by_error[:, 0] / count, BOOTSTRAP_DRAWS)
    resampled = 100 * draws @ (by_error[:, 1] / np.maximum(by_error[:, 0], 1)) / count
    return {
        key: float(mean),
        f"{key}_interval": [mean - half, mean + half],
        f"{key}_bootstrap": np.percentile(resampled, [2.5, 97.5]).tolist(),
        f"{name}_galaxies": count,
    }


def _improvements(sums: Sums, groups: list[int]) -> dict[str, Any]:
    scores: dict[str, Any] = {"noisy_improvement": None, "pure_improvement": None}
    for name in "noisy", "pure":
        if f"{name} by region" in sums:
            both = (
                sums[f"{name} by {axis}"][:, groups].sum(axis=1) for axis in ("region", "error")
            )
            scores |= _improvement(name, *both)
    return scores


def _frame_check(sums: Sums, frame: str) -> dict[str, Any]:
    """In the right frame galaxies point at their neighbours in both components."""
    parts = np.array(
        [
            jackknife.sigma(*jackknife.correlation(sums["shapes"], sums[f"radial_e{c}"]))
            for c in (1, 2)
        ]
    )
    flips, better = np.where(parts < 0, -1, 1), None
    # The parts are equal in size in any of the frames, so each must be clear on its own.
    if (
        -parts[parts < 0].sum() / max((parts < 0).sum(), 1) ** 0.5 > FRAME_SIGMA
        and min(abs(parts)) > 2
    ):
        signs = tuple(flips * SIGNS[frame])
        names = {
            (1, -1): "mirrored (e2 negated)",
            (-1, 1): "mirrored (e1 negated)",
            (-1, -1): "turned by 90 degrees",
        }
        change = names[tuple(flips)]
        on_sky = next(name for name in SIGNS if SIGNS[name] == signs)
        better = {"change": change, "frame": f"x-y {change}" if frame == "x-y" else on_sky}
    return {"declared": frame, "e1_sigma": parts[0], "e2_sigma": parts[1], "fits_better": better}


def _tenths(fine: np.ndarray) -> np.ndarray:
    """Fine bins, whose first column counts galaxies, merged into about ten equal shares."""
    share = ((fine[:, 0].cumsum() - fine[:, 0] / 2) * 10 / fine[:, 0].sum()).astype(int).clip(0, 9)
    merged = np.stack([np.bincount(share, column, 10) for column in fine.T])
    return merged[:, merged[0] > 0]


def _trend(fine: np.ndarray) -> dict[str, list[float]]:
    count, value, score, square, *calibration = _tenths(fine)
    trend = {
        "mean": value / count,
        "improvement": 100 * score / count,
        "error": 100 * np.sqrt(square) / count,
    }
    if calibration:
        weight, observed, predicted, square = calibration
        trend |= {
            "observed_cos": observed / weight,
            "predicted_cos": predicted / weight,
            "cos_error": np.sqrt(square) / weight,
        }
    return {name: values.tolist() for name, values in trend.items()}


def _galaxy_shape(pairs: np.ndarray) -> dict[str, Any]:
    weight, before, after = pairs.transpose(2, 0, 1)
    result: dict[str, Any] = {"edges_mpc_h": correlation.EDGES.tolist(), "removed_1_to_10": None}
    means = {}
    for name, top in ("before", before), ("after", after):
        means[name], error = jackknife.ratio(top, weight)
        result |= {name: means[name].tolist(), f"{name}_error": error.tolist()}
    rings = (correlation.EDGES[:-1] > 0.99) & (correlation.EDGES[1:] < 10.01)
    total, left = (means[name][rings].sum() for name in ("before", "after"))
    if abs(total) > 3 * np.array(result["before_error"])[rings].sum():
        result["removed_1_to_10"] = 1 - left / total
    return result


def _significance(
    sums: Sums, about: dict[str, Any], trained_here: list[dict[str, Any]]
) -> dict[str, Any]:
    def test(name: str, inflation: float) -> tuple[float, float]:
        mean, error = jackknife.correlation(sums["shapes"], sums[name])
        return mean, inflation * error

    mean, error = test("ia", jackknife.MUTUAL_TRAINING)
    response = about["response"]
    lensing = response and response["r_ia"] * response["r_e"] * 2 * TYPICAL_SHEAR**2
    return {
        "detection_sigma": jackknife.sigma(mean, error),
        "b_mode_sigma": jackknife.sigma(*test("b_mode", 1)),
        "linear_detection_sigma": jackknife.sigma(*test("linear", jackknife.MUTUAL_TRAINING))
        if "linear" in sums
        else None,
        "lensing_only_sigma": response and jackknife.sigma(lensing, error),
        "training_noisy_improvement": float(
            np.mean([fit["training_improvement"] for fit in trained_here])
        ),
        "mean_e": (
            sums["shapes"][:, 1:].sum(axis=0) / sums["shapes"][:, 0].sum() * SIGNS[about["frame"]]
        ).tolist(),
        "frame_check": _frame_check(sums, about["frame"]),
        "trends": {
            name: _trend(sums[f"by {name}"])
            for name in ("redshift", "density", "kappa")
            if f"by {name}" in sums
        },
        "galaxy_shape_correlation": _galaxy_shape(sums["pairs"])
        if sums["pairs"].ndim > 1
        else None,
    }


def _coverage(regions: FoldMap, models: Models) -> dict[str, Any]:
    centres = regions.grid.centres(regions.cells)
    places = np.stack(ra_dec_deg(centres), axis=1) if regions.grid.sky else centres[:, :2]
    theirs = models.fold_map
    folds = (
        theirs.fold(theirs.grid.of(places))
        if theirs.grid.sky == regions.grid.sky
        else np.full(len(places), -1)
    )
    return {"sky": regions.grid.sky, "places": places.round(4).tolist(), "folds": folds.tolist()}


def evaluate(
    catalog: Columns, graph: Columns, models: Models, predictions: Path, folder: Path, pool: Pool
) -> None:
    """Write `metrics.json`, and in `details.json` what only the figures need."""
    about, regions = (
        read_json(predictions / "_about.json"),
        FoldMap.of(catalog, models.fold_map.folds),
    )
    shapes = int(catalog.index("census")[:, SHAPES].sum())
    reader, paths = (
        TileReader(catalog, graph, regions, about["frame"], shapes),
        sorted(predictions.glob("tile-*.parquet")),
    )
    sums: Sums = {}
    each, peaks = zip(*pool.map("scoring tiles", reader.sums, paths))
    for tile_sums in each:
        sums |= {name: sums.get(name, 0) + values for name, values in tile_sums.items()}
    groups, (galaxies, kappa, e1, e2) = catalog.attrs["groups"], sums["all"]
    metrics = {
        "format": FORMAT,
        "galaxies": int(galaxies),
        "with_shape": shapes,
        **_improvements(sums, list(range(max(1, len(groups))))),
        "groups": {name: _improvements(sums, [i]) for i, name in enumerate(groups)},
        "detection_sigma": None,
        "frame": about["frame"],
        "mean_kappa": kappa / galaxies,
        "mean_e_ia": [e1 / galaxies, e2 / galaxies],
        "shear_response": about["response"],
        "not_cleaned": about["not_cleaned"],
    }
    (_, centre), path = max(zip(peaks, paths))
    details = {"coverage": _coverage(regions, models), "map": reader.alignment_map(path, centre)}
    if shapes:
        metrics |= _significance(sums, about, models.fits)
        details["confidence"] = sums["confidence"].tolist()
    write_json(folder / "metrics.json", metrics)
    write_json(folder / "details.json", details)
