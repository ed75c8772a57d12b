"""The sums over galaxies from which every statistic follows.

Each array's first axis is the bin. Sums of different survey tiles add up, and so do those of
different bins: `of_bins` adds some, and drops that axis.

w is a shape's weight, e its ellipticity, and the score is the paper's, from -1 to 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

AnySums = TypeVar("AnySums")


class Totals(NamedTuple):
    """[bins], over all galaxies. The ellipticity is in the frame of the predictions."""

    galaxies: np.ndarray
    kappa: np.ndarray
    e1_ia: np.ndarray
    e2_ia: np.ndarray


class Scores(NamedTuple):
    galaxies: np.ndarray
    score: np.ndarray


class Improvement(NamedTuple):
    by_region: Scores  # [bins, regions]
    by_error: Scores  # [bins, steps of the angle's error]


class ShapeSums(NamedTuple):
    """[bins, regions]: of w, w e1, w e2 and w |e|²."""

    weight: np.ndarray
    e1: np.ndarray
    e2: np.ndarray
    square: np.ndarray


class Products(NamedTuple):
    """[bins, regions], for some template p of the shapes: of w p1, w p2, w p.e, (w p.e)²
    and w |p|²."""

    p1: np.ndarray
    p2: np.ndarray
    product: np.ndarray
    product_squared: np.ndarray
    power: np.ndarray


class Templates(NamedTuple):
    """With the likelihood's score, g(|e|) exp(2i phi), in the place of e."""

    ia: Products
    untouched: Products | None  # one that none of these shapes has trained; with g = 1
    b_mode: Products  # the prediction turned by 45 degrees
    untouched_b_mode: Products | None
    radial_e1: Products  # toward the neighbours, in one component
    radial_e2: Products
    linear: Products | None
    ia_times_linear: np.ndarray  # [bins, regions] of the product of those two's w p.e
    unrelated: Products | None  # toward galaxies that are close only on the sky


class Trend(NamedTuple):
    """[bins, steps of some value]."""

    galaxies: np.ndarray
    value: np.ndarray
    score: np.ndarray
    score_squared: np.ndarray


class Calibration(NamedTuple):
    """[bins, steps of kappa], with cos for cos 2(phi - mu): of w, w cos, w <cos> and (w cos)²."""

    weight: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    observed_squared: np.ndarray


class Confidence(NamedTuple):
    """[bins, steps of the angle's error]."""

    galaxies: np.ndarray
    root_kappa: np.ndarray


class WithSelection(NamedTuple):
    """[bins, regions], for some template p: of w S.p, (w S.p)² and w |p|²."""

    product: np.ndarray
    product_squared: np.ndarray
    power: np.ndarray


class Radial(NamedTuple):
    """[bins, regions], over a sample of the shapes. T points toward the tracers at 5 to 20 Mpc/h,
    and S toward randoms that no prediction has seen."""

    shapes: ShapeSums
    observed: Products  # with T as the template
    predicted: np.ndarray  # of w T.e_ia
    selection_power: np.ndarray  # of w |S|²
    selection_ia: WithSelection
    selection_untouched: WithSelection | None


class Observed(NamedTuple):
    """All that needs the observed shapes."""

    improvement: Improvement
    shapes: ShapeSums
    with_e: Products  # of e_ia
    scores: ShapeSums  # with the likelihood's score in the place of e
    directions: ShapeSums  # and with exp(2i phi)
    score_response: np.ndarray  # [bins, regions] of w times the score's change with e
    templates: Templates
    trends: dict[str, Trend]
    calibration: Calibration
    confidence: Confidence
    radial: Radial


class Sums(NamedTuple):
    totals: Totals
    observed: Observed | None  # None if the catalog has no shapes
    pure: Improvement | None  # against a mock's true angles


def _each_array(combine: Callable[..., np.ndarray], first: Any, *others: Any) -> Any:
    """`combine` of the arrays that lie in the same place of each of some sums."""
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: _each_array(combine, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple):
        return type(first)(*(_each_array(combine, *fields) for fields in zip(first, *others)))
    return combine(first, *others)


def added(first: Sums, second: Sums) -> Sums:
    return _each_array(np.add, first, second)


def of_bins(sums: AnySums, bins: list[int]) -> AnySums:
    """The sums over the galaxies of some bins, without the bin axis."""
    return _each_array(lambda values: values[bins].sum(axis=0), sums)
