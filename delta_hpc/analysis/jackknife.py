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


def less_the_mean(shapes: ShapeSums, template: Products) -> np.ndarray:
    """[regions]: the sums of w p.(e - mean e). Each fold's mean e holds any additive bias."""
    fold_weight = np.maximum(_fold_totals(shapes.weight), 1e-300)
    mean_e1 = _fold_totals(shapes.e1) / fold_weight
    mean_e2 = _fold_totals(shapes.e2) / fold_weight
    return template.product - (template.p1 * mean_e1 + template.p2 * mean_e2)


def with_floor(top: np.ndarray, bottom: np.ndarray, squares: np.ndarray) -> tuple[float, float]:
    """`ratio`, with an error that is never below that of independent terms with these `squares`.

    That protects a sample with few regions from a jackknife that is small by chance.
    """
    mean, error = ratio(top, bottom)
    return float(mean), float(max(error, np.sqrt(squares.sum()) / max(bottom.sum(), 1e-300)))


def correlation(shapes: ShapeSums, template: Products) -> tuple[float, float]:
    """The weighted mean of Re(conj(p) (e - mean e)), and its error, from sums [regions]."""
    return with_floor(less_the_mean(shapes, template), shapes.weight, template.product_squared)


def slope(shapes: ShapeSums, template: Products) -> tuple[float, float]:
    """Of the shapes on the template, and its error."""
    return with_floor(less_the_mean(shapes, template), template.power, template.product_squared)


def share(part: np.ndarray, whole: np.ndarray) -> tuple[float, float]:
    """sum(part) / sum(whole) and its error, where a region's `whole` may have either sign."""
    count = np.count_nonzero(whole)
    mean = part.sum() / whole.sum()
    variance = np.square(part - mean * whole).sum() * count / max(count - 1, 1)
    return float(mean), float(np.sqrt(variance) / abs(whole.sum()))


def predicted_share(
    shapes: ShapeSums, template: Products, predicted: np.ndarray
) -> tuple[float, float]:
    """The `share` that the sums `predicted` are of the template's with the shapes."""
    return share(predicted, less_the_mean(shapes, template))


def sigma(mean: float, error: float) -> float:
    return mean / error if error > 0 else 0.0
