"""From `Counts` to the correlation functions of some galaxies, and their jackknife samples.

With S the shapes, D the galaxies, R the randoms and P the probes, in each cell:

    xi_g+ = (S+ D - S+ R) / S R
    xi_gg = (D D - D R - P D + P R) / P R        or, without true randoms, (D D - D R) / D R
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from delta_hpc.measure.counting import Counter, Counts, Term, Total
from delta_hpc.measure.projection import Projector, centres
from delta_hpc.measure.samples import Samples
from delta_hpc.measure.stored import CLUSTERING, Curve, Shapes, Statistic
from delta_hpc.ops.pair_grid import PairGrid


@dataclass(frozen=True)
class Measured:
    """Each curve is [1 + regions, rings]: its value, and then that without each region."""

    curves: dict[Curve, np.ndarray]
    wedges: np.ndarray  # [1 + regions, rings, MU_STEPS]: xi of the shapes' pairs, as mere counts
    shapes: int
    regions: int  # that hold some of the shapes
    distance: float  # the mean of the pairs, in Mpc/h
    shape_response: float | None  # R_e, which the shapes were divided by
    of_shapes: Projector
    of_galaxies: Projector


def _with_each_left_out(by_region: np.ndarray) -> np.ndarray:
    total = by_region.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - by_region])


def _ratio(top: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[1 + regions, ...], from sums by region. It is NaN in a cell without randoms."""
    top, expected = _with_each_left_out(top), _with_each_left_out(expected)
    return top / np.where(expected > 0, expected, np.nan)


def deviations(samples: np.ndarray) -> np.ndarray:
    """[regions, n], from [1 + regions, n]. The jackknife covariance is `d.T @ d` of these."""
    left_out = samples[1:]
    if len(left_out) < 2:
        return np.full(left_out.shape, np.nan)
    return (left_out - left_out.mean(axis=0)) * np.sqrt(1 - 1 / len(left_out))


def errors(samples: np.ndarray) -> np.ndarray:
    return np.linalg.norm(deviations(samples), axis=0)


def _projector(grid: PairGrid, totals: np.ndarray, expected: np.ndarray) -> Projector:
    stand_in_per_mpc = float(totals[Total.STAND_IN] / (totals[Total.PAIRS] or 1))
    return Projector.of(grid, stand_in_per_mpc, expected.sum(axis=0))


def _clustering(
    counts: Counts, bins: list[int], samples: Samples, grid: PairGrid
) -> tuple[np.ndarray, Projector]:
    """w_gg of all galaxies, weighted to lie at the distances of these bins' shapes.

    Its bias is then that of the neighbours in w_g+, even if it changes with redshift.
    """
    in_slabs = counts.galaxy_totals[:, :, Total.WEIGHT].sum(axis=1)
    shapes = counts.shapes_in_slabs[bins].sum(axis=(0, 2))
    slab_weight = np.divide(shapes, in_slabs, out=np.zeros(len(shapes)), where=in_slabs > 0)
    expected, excess = np.tensordot(slab_weight, counts.galaxy_pairs, 1).swapaxes(0, 1)
    if samples.probes:
        around, of_probes = np.tensordot(slab_weight, counts.probe_pairs, 1).swapaxes(0, 1)
        if samples.selection in ("randoms", "even"):
            expected = around
        else:
            # A periodic box has no excess around an average place, and nor has a survey against
            # its stand-in. So the probes' total is left out. Each region's part still serves the
            # jackknife, which would otherwise count differences of density that cancel overall.
            of_probes -= around * of_probes.sum(axis=0) / np.maximum(around.sum(axis=0), 1e-300)
        excess = excess - of_probes
    projector = _projector(grid, slab_weight @ counts.galaxy_totals.sum(axis=1), expected)
    xi = _ratio(excess, expected)
    return projector.w(xi, of_counts=xi), projector


def _with_pairs_across_regions(w_gg: np.ndarray, within_one: np.ndarray) -> np.ndarray:
    """The samples of w_gg, spread so that pairs between two regions count in full.

    Each pair is counted from both of its galaxies. In one region the two halves add up, and give
    four times the variance of one. In two regions the jackknife takes them to be independent, and
    sees only twice. A shape's noise stays in its own region, so w_g+ needs no such factor.
    """
    mean = w_gg[1:].mean(axis=0)
    return np.vstack([w_gg[0], mean + (w_gg[1:] - mean) * np.sqrt(2 / (1 + within_one))])


def _shape_response(kind: str | None, totals: np.ndarray) -> float | None:
    if kind == "distortion":
        return float(2 - totals[Total.E_SQUARED] / totals[Total.WEIGHT])
    return 1.0 if kind == "shear" else None


def estimate(counts: Counts, bins: list[int], counter: Counter) -> Measured | None:
    """Of the shapes in some bins; None if there are none."""
    samples, grid = counter.samples, counter.grid
    by_region = counts.shape_totals[bins].sum(axis=0)
    totals = by_region.sum(axis=0)
    if not totals[Total.POINTS]:
        return None
    convention = samples.catalog.attributes.shape if samples.has_shapes else None
    response = _shape_response(convention.kind if convention else None, totals)
    pairs = reduce(np.add, (counts.shape_pairs[each] for each in bins))  # without a copy of all
    xi = _ratio(pairs, pairs[:, Term.EXPECTED, None]).swapaxes(0, 1)
    parts = {}
    if samples.has_shapes:
        parts[Shapes.OBSERVED] = xi[[Term.OBSERVED_PLUS, Term.OBSERVED_CROSS]]
    if samples.predicted:
        parts[Shapes.PREDICTED] = xi[[Term.PREDICTED_PLUS, Term.PREDICTED_CROSS]]
    if samples.has_shapes and samples.predicted:
        parts[Shapes.RESIDUAL] = parts[Shapes.OBSERVED] - parts[Shapes.PREDICTED]

    distance = float(totals[Total.DISTANCE] / (totals[Total.PAIRS] or 1))
    w_gg, of_galaxies = _clustering(counts, bins, samples, grid)
    within_one = counter.regions.share_within_one(centres(grid.edges), distance)
    w_gg = _with_pairs_across_regions(w_gg, within_one)
    curves, projector = {CLUSTERING: w_gg}, _projector(grid, totals, pairs[:, Term.EXPECTED])
    for shapes, part in parts.items():
        plus, cross = part / (response or 1)
        curves[shapes, Statistic.W_PLUS] = projector.w(plus, xi[Term.EXCESS])
        curves[shapes, Statistic.W_CROSS] = projector.w(cross, xi[Term.EXCESS])
        curves[shapes, Statistic.XI_22] = projector.xi_22(plus, xi[Term.EXCESS])
    return Measured(
        curves,
        wedges=projector.wedges(xi[Term.EXCESS], xi[Term.EXCESS]),
        shapes=int(totals[Total.POINTS]),
        regions=int(np.count_nonzero(by_region[:, Total.POINTS])),
        distance=distance,
        shape_response=response,
        of_shapes=projector,
        of_galaxies=of_galaxies,
    )
