"""Linear fits that stay sensible on little signal.

For small kappa the log-likelihood of eta = sum_i a_i X_i is a.b - a.G.a / 2. Each fit gives a the
mean of its posterior, over Gaussian priors of many widths. The data then weigh the widths: a faint
signal is fitted with about one number, and a strong one with all. The mean is a smooth function of
the sums, so their rounding cannot switch it from one answer to another.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from delta_hpc.constants import training_only

# Each part of a prior is tried with these shares of the signal's whole squared signal-to-noise.
POWER_SHARES = training_only([0.001, 0.0035, 0.012, 0.045, 0.16, 0.56, 2.0])
LEAST_POWER = training_only(4.0)
# A modulation is tried with these spreads, and changes smoothly over so many of its knots.
MODULATION_SPREADS = training_only([0.03, 0.1, 0.3, 1.0])
MODULATION_KNOTS = training_only(1.2)
MODULATION_SWEEPS = training_only(3)


class Likelihood(NamedTuple):
    gram: np.ndarray  # G, [m, m]
    moments: np.ndarray  # b, [m]

    def of(self, chosen: slice) -> "Likelihood":
        """With all other coefficients at 0."""
        return Likelihood(self.gram[chosen, chosen], self.moments[chosen])


def posterior_mean(likelihood: Likelihood, priors: np.ndarray) -> np.ndarray:
    """[m], given equally likely covariances [priors, m, m] of coefficients with a mean of 0."""
    gram, moments = likelihood
    systems = np.eye(len(moments)) + priors @ gram
    means = np.linalg.solve(systems, (priors @ moments)[:, :, None])[:, :, 0]
    log_evidence = (means @ moments - np.linalg.slogdet(systems).logabsdet) / 2
    evidence = np.exp(log_evidence - log_evidence.max())
    return evidence @ means / evidence.sum()


def fit_with_parts(likelihood: Likelihood, parts: list[np.ndarray]) -> np.ndarray:
    """[m], under a prior that is a sum of covariances [m, m], each of an unknown size."""
    gram, moments = likelihood
    ridge = 1e-6 * np.diag(gram.diagonal()) + 1e-9 * np.eye(len(moments))
    power = max(moments @ np.linalg.solve(gram + ridge, moments), LEAST_POWER)
    # With next to no information in the data, a part is no wider than it would be with one shape.
    scaled = [part * power / max((part * gram).sum(), 1) for part in parts]
    shares = np.array(list(product(POWER_SHARES, repeat=len(parts))))
    return posterior_mean(likelihood, np.tensordot(shares, scaled, 1))


def fit_modulations(likelihood: Likelihood, knots: int) -> np.ndarray:
    """[variables, knots]: how a prediction's strength follows some variables, less 1.

    The regressors are the prediction times a tent at each knot of each variable. A variable's tents
    add up to 1. The mean strength is left as it is.
    """
    gram, moments = likelihood
    variables = len(moments) // knots
    own_gram, own_moment = gram[:knots, :knots].sum(), moments[:knots].sum()
    if own_gram <= 0 or own_moment <= 0:
        return np.zeros((variables, knots))
    means = gram[:, :knots].sum(axis=1) / own_gram  # of the tents
    slope = own_moment / own_gram
    gram = slope**2 * (gram - own_gram * np.outer(means, means))
    moments = slope * (moments - own_moment * means)

    apart = np.subtract.outer(np.arange(knots), np.arange(knots)) / MODULATION_KNOTS
    priors = np.square(MODULATION_SPREADS)[:, None, None] * np.exp(-(apart**2) / 2)
    values = np.zeros(len(moments))
    for _, variable in product(range(MODULATION_SWEEPS), range(variables)):
        own = slice(variable * knots, (variable + 1) * knots)
        values[own] = 0
        left_over = Likelihood(gram, moments - gram @ values).of(own)
        values[own] = posterior_mean(left_over, priors)
    by_variable = values.reshape(variables, knots)
    return by_variable - (values * means).reshape(variables, knots).sum(axis=1, keepdims=True)
