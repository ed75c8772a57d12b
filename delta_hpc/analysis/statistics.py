"""From the sums of some galaxies, without their bin axis, to the entries of `metrics.json`."""

from typing import Any

import numpy as np

from delta_hpc.analysis import correlation, jackknife
from delta_hpc.analysis.sums import Calibration, Improvement, Observed, Pairs, Products, Sums, Trend
from delta_hpc.constants import scientific
from delta_hpc.geometry.frames import SIGNS
from delta_hpc.predict.about import About

Z_95 = scientific(1.96)
BOOTSTRAP_DRAWS = scientific(1000)
TYPICAL_SHEAR = scientific(0.02)  # rms of each component, for the lensing-only significance
FRAME_SIGMA = scientific(4.0)  # by how much another frame must fit better
FRAME_COMPONENT_SIGMA = scientific(2.0)
_FRAME_CHANGES = {
    (1, -1): "mirrored (e2 negated)",
    (-1, 1): "mirrored (e1 negated)",
    (-1, -1): "turned by 90 degrees",
}

Entries = dict[str, Any]


def _improvement(name: str, sums: Improvement | None) -> Entries:
    """In percent. The paper's bootstrap resamples a fine histogram of the errors."""
    key = f"{name}_improvement"
    if sums is None or not sums.by_region.galaxies.any():
        return {key: None}
    count = int(sums.by_region.galaxies.sum())
    mean, error = jackknife.ratio(100 * sums.by_region.score, sums.by_region.galaxies)
    half_width = Z_95 * jackknife.MUTUAL_TRAINING * error
    histogram = sums.by_error
    draws = np.random.default_rng(0).multinomial(count, histogram.galaxies / count, BOOTSTRAP_DRAWS)
    resampled = 100 * draws @ (histogram.score / np.maximum(histogram.galaxies, 1)) / count
    return {
        key: float(mean),
        f"{key}_interval": np.clip([mean - half_width, mean + half_width], -100, 100).tolist(),
        f"{key}_bootstrap": np.percentile(resampled, [2.5, 97.5]).tolist(),
        f"{name}_galaxies": count,
    }


def improvements(sums: Sums) -> Entries:
    noisy = sums.observed.improvement if sums.observed else None
    return _improvement("noisy", noisy) | _improvement("pure", sums.pure)


def _frame_check(observed: Observed, frame: str) -> Entries:
    """In the right frame galaxies point at their neighbours in both components."""
    templates = observed.templates.radial_e1, observed.templates.radial_e2
    sigmas = [jackknife.sigma(*jackknife.correlation(observed.shapes, each)) for each in templates]
    negative = [sigma for sigma in sigmas if sigma < 0]
    together = -sum(negative) / len(negative) ** 0.5 if negative else 0
    better = None
    # The two are equal in size in any of the frames, so each must be clear on its own.
    if together > FRAME_SIGMA and min(map(abs, sigmas)) > FRAME_COMPONENT_SIGMA:
        flip1, flip2 = (-1 if sigma < 0 else 1 for sigma in sigmas)
        change = _FRAME_CHANGES[flip1, flip2]
        signs = flip1 * SIGNS[frame][0], flip2 * SIGNS[frame][1]
        on_sky = next(name for name in SIGNS if SIGNS[name] == signs)
        better = {"change": change, "frame": f"x-y {change}" if frame == "x-y" else on_sky}
    return {"declared": frame, "e1_sigma": sigmas[0], "e2_sigma": sigmas[1], "fits_better": better}


def _trend(trend: Trend, calibration: Calibration | None) -> dict[str, list[float]]:
    """The fine steps, merged into about ten equal shares of the galaxies."""
    galaxies = trend.galaxies
    tenth = ((galaxies.cumsum() - galaxies / 2) * 10 / galaxies.sum()).astype(int).clip(0, 9)
    filled = np.bincount(tenth, galaxies, 10) > 0

    def merged(steps: np.ndarray) -> np.ndarray:
        return np.bincount(tenth, steps, 10)[filled]

    count = merged(galaxies)
    columns = {
        "mean": merged(trend.value) / count,
        "improvement": 100 * merged(trend.score) / count,
        "error": 100 * np.sqrt(merged(trend.score_squared)) / count,
    }
    if calibration:
        weight = merged(calibration.weight)
        columns["observed_cos"] = merged(calibration.observed) / weight
        columns["predicted_cos"] = merged(calibration.predicted) / weight
        columns["cos_error"] = np.sqrt(merged(calibration.observed_squared)) / weight
    return {name: values.tolist() for name, values in columns.items()}


def _galaxy_shape(pairs: Pairs) -> Entries:
    before, before_error = jackknife.ratio(pairs.before, pairs.weight)
    after, after_error = jackknife.ratio(pairs.after, pairs.weight)
    rings = (correlation.EDGES[:-1] > 0.99) & (correlation.EDGES[1:] < 10.01)
    clear = abs(before[rings].sum()) > 3 * before_error[rings].sum()
    return {
        "edges_mpc_h": correlation.EDGES.tolist(),
        "removed_1_to_10": 1 - after[rings].sum() / before[rings].sum() if clear else None,
        "before": before.tolist(),
        "before_error": before_error.tolist(),
        "after": after.tolist(),
        "after_error": after_error.tolist(),
    }


def significance(observed: Observed, about: About) -> Entries:
    """The detection, the null tests and the trends."""
    shapes, templates = observed.shapes, observed.templates

    def learnt(template: Products) -> tuple[float, float]:
        """The correlation with a template that other folds' shapes have trained, and its error."""
        mean, error = jackknife.correlation(shapes, template)
        return mean, jackknife.MUTUAL_TRAINING * error

    mean, error = learnt(templates.ia)
    linear_sigma = lensing_sigma = None
    if templates.linear:
        linear_sigma = jackknife.sigma(*learnt(templates.linear))
    if response := about.response:
        lensing = response.r_ia * response.r_e * 2 * TYPICAL_SHEAR**2
        lensing_sigma = jackknife.sigma(lensing, error)
    mean_e = np.array([shapes.e1.sum(), shapes.e2.sum()]) / shapes.weight.sum()
    return {
        "detection_sigma": jackknife.sigma(mean, error),
        "b_mode_sigma": jackknife.sigma(*jackknife.correlation(shapes, templates.b_mode)),
        "linear_detection_sigma": linear_sigma,
        "lensing_only_sigma": lensing_sigma,
        "mean_e": (mean_e * SIGNS[about.frame]).tolist(),
        "frame_check": _frame_check(observed, about.frame),
        "trends": {
            name: _trend(trend, observed.calibration if name == "kappa" else None)
            for name, trend in observed.trends.items()
        },
        "galaxy_shape_correlation": _galaxy_shape(observed.pairs),
    }
