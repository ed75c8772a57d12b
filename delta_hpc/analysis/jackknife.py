"""Errors from sums over regions of the sky, which unlike neighbours are nearly independent."""

import numpy as np

from delta_hpc.graph.folds import REGIONS_PER_FOLD

# Each fold's shapes trained the other folds' models, so a chance alignment between two folds is
# counted from both sides. For a model that is linear in its training shapes this doubles the
# variance exactly; for a strong signal it is an upper bound.
MUTUAL_TRAINING = 2**0.5


def ratio(top: np.ndarray, bottom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """sum(top) / sum(bottom) over the first axis, the regions, and its jackknife error."""
    regions, total = (bottom > 0).sum(axis=0), np.maximum(bottom.sum(axis=0), 1e-300)
    mean = top.sum(axis=0) / total
    variance = np.square(top - mean * bottom).sum(axis=0) * regions / np.maximum(regions - 1, 1)
    return mean, np.sqrt(variance) / total


def correlation(shapes: np.ndarray, predictor: np.ndarray) -> tuple[float, float]:
    """The weighted mean of Re(conj(p) (e - mean e)), and its error.

    For each region, `shapes` sums (w, w e1, w e2) and `predictor` (w p1, w p2, w p.e, (w p.e)²).
    Taking out each fold's mean e removes an additive bias. The error is never below plain shape
    noise, which protects a sample with few regions from a jackknife that is small by chance.
    """
    folds = shapes.reshape(-1, REGIONS_PER_FOLD, 3).sum(axis=1).repeat(REGIONS_PER_FOLD, axis=0)
    mean_e = folds[:, 1:] / np.maximum(folds[:, :1], 1e-300)
    mean, error = ratio(predictor[:, 2] - (predictor[:, :2] * mean_e).sum(axis=1), shapes[:, 0])
    return float(mean), float(max(error, np.sqrt(predictor[:, 3].sum()) / shapes[:, 0].sum()))


def sigma(mean: float, error: float) -> float:
    return mean / error if error > 0 else 0.0
