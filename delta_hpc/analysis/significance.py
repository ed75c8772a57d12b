"""How clear the alignments are, and whether the model sees them better than the linear fit.

Every test correlates a template with the likelihood's score, g(|e|) exp(2i phi).
"""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from delta_hpc.analysis import jackknife
from delta_hpc.analysis.sums import Observed, Products, ShapeSums, Templates
from delta_hpc.constants import scientific

# The share of false alarms that goes to the template that no shape has touched. It is the better
# test of a faint signal, and where the signal is strong the other's small share costs it little.
UNTOUCHED_SHARE = scientific(0.9)
SAME_TEMPLATE = scientific(1e-6)  # two differ only by rounding if 1 less their correlation is this


def signal_to_noise(scores: ShapeSums, template: Products) -> float:
    """The template's amplitude over its jackknife error."""
    return jackknife.sigma(*jackknife.slope(scores, template))


def learnt_sigma(scores: ShapeSums, template: Products) -> float:
    """For a template that the other folds' shapes have trained."""
    return signal_to_noise(scores, template) / jackknife.MUTUAL_TRAINING


def best_of(sigmas: list[float], shares: list[float]) -> float:
    """The best of some tests, lowered so that chance passes it no more often than a single test.

    It is Šidák's correction, with `shares` that add up to 1: exact for independent tests, and
    cautious for tests that go together.
    """

    def alone(sigma: float, share: float) -> float:
        if sigma > 7:  # where the chance of a lower value rounds to 1
            return -ndtri_exp(log_ndtr(-sigma) - np.log(share))
        return ndtri_exp(log_ndtr(sigma) / share)

    return float(max(map(alone, sigmas, shares)))


def detection_sigma(observed: Observed) -> float:
    templates = observed.templates
    learnt = learnt_sigma(observed.scores, templates.ia)
    if templates.untouched is None or not templates.untouched.power.any():
        return learnt
    untouched = signal_to_noise(observed.directions, templates.untouched)
    return best_of([untouched, learnt], [UNTOUCHED_SHARE, 1 - UNTOUCHED_SHARE])


def b_mode_sigma(observed: Observed) -> float:
    """Of the template that detects the alignments better, turned by 45 degrees."""
    templates = observed.templates
    if templates.untouched is not None and templates.untouched_b_mode is not None:
        untouched = signal_to_noise(observed.directions, templates.untouched)
        if untouched > learnt_sigma(observed.scores, templates.ia):
            return signal_to_noise(observed.directions, templates.untouched_b_mode)
    return signal_to_noise(observed.scores, templates.b_mode)


def gain_over_linear(scores: ShapeSums, templates: Templates) -> tuple[float, float] | None:
    """By how much the model's signal over shape noise exceeds the linear fit's, and the error.

    Both are scored on the same galaxies, so most of their noise cancels.
    """
    model, linear = templates.ia, templates.linear
    if linear is None or not (model.power.any() and linear.power.any()):
        return None
    # The noise of one term, for a template of size 1.
    variance = (model.product_squared.sum() / model.power.sum()) or 1.0

    def signal(template: Products) -> tuple[float, np.ndarray, float]:
        """Over its noise; how much each region moves that; and the noise."""
        products = jackknife.less_the_mean(scores, template)
        noise = np.sqrt(variance * template.power.sum())
        usual = (template.power / template.power.sum() + scores.weight / scores.weight.sum()) / 2
        return products.sum() / noise, (products - usual * products.sum()) / noise, noise

    ours, our_moves, our_noise = signal(model)
    theirs, their_moves, their_noise = signal(linear)
    from_shapes = (
        model.product_squared.sum() / our_noise**2
        + linear.product_squared.sum() / their_noise**2
        - 2 * templates.ia_times_linear.sum() / (our_noise * their_noise)
    )
    if from_shapes < 2 * SAME_TEMPLATE:
        return 0.0, 0.0
    regions = np.count_nonzero(scores.weight)
    from_regions = np.square(our_moves - their_moves).sum() * regions / max(regions - 1, 1)
    error = jackknife.MUTUAL_TRAINING * np.sqrt(max(from_shapes, from_regions))
    return float(ours - theirs), float(error)
