"""Errors from sums over regions of the sky, which unlike neighbours are nearly independent."""

import numpy as np

from delta_hpc.analysis.sums import Products, ShapeSums
from delta_hpc.constants import scientific
from delta_hpc.data.folds import REGIONS_PER_FOLD

# Each fold's shapes trained the other folds' models, so a chance alignment between two folds is
# counted from both sides. For a model that is linear in its training shapes this doubles the
# variance exactly; for a strong signal it is an upper bound.
MUTUAL_TRAINING = scientific(2) ** 0.5


def ratio(top: np.ndarray, bottom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """sum(top) / sum(bottom) over the first axis, the regions, and its jackknife error."""
    regions = (bottom > 0).sum(axis=0)
    total = np.maximum(bottom.sum(axis=0), 1e-300)
    mean = top.sum(axis=0) / total
    variance = np.square(top - mean * bottom).sum(axis=0) * regions / np.maximum(regions - 1, 1)
    return mean, np.sqrt(variance) / total


def _fold_totals(by_region: np.ndarray) -> np.ndarray:
    """For each region, the sum over its fold."""
    return by_region.reshape(-1, REGIONS_PER_FOLD).sum(axis=1).repeat(REGIONS_PER_FOLD)


def correlation(shapes: ShapeSums, template: Products) -> tuple[float, float]:
    """The weighted mean of Re(conj(p) (e - mean e)), and its error, from sums [regions].

    Taking out each fold's mean e removes an additive bias. The error is never below plain shape
    noise, which protects a sample with few regions from a jackknife that is small by chance.
    """
    fold_weight = np.maximum(_fold_totals(shapes.weight), 1e-300)
    mean_e1 = _fold_totals(shapes.e1) / fold_weight
    mean_e2 = _fold_totals(shapes.e2) / fold_weight
    unbiased = template.product - (template.p1 * mean_e1 + template.p2 * mean_e2)
    mean, error = ratio(unbiased, shapes.weight)
    shape_noise = np.sqrt(template.product_squared.sum()) / shapes.weight.sum()
    return float(mean), float(max(error, shape_noise))


def sigma(mean: float, error: float) -> float:
    return mean / error if error > 0 else 0.0
