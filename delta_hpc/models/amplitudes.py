"""From a galaxy's expected direction m to its expected ellipticity, e_ia = a m.

Alignment and |e| change with redshift and type, and a strong tide in a dense place stretches a
galaxy as well as turning it. So a is a smooth function of those: a mean amplitude, times a sum of
terms. This module needs no torch.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.folds import NO_FOLD
from delta_hpc.data.schema import Column
from delta_hpc.graph.scene import Points
from delta_hpc.models.posterior import Likelihood, posterior_mean

TERM_LIMIT_SIGMA = scientific(2.0)  # beyond this the amplitude stays level
TERM_PRIOR = scientific(0.3)  # the spread of each coefficient, over the mean amplitude
# A network has followed the properties already. Where it has learnt their noise, the shapes that it
# was trained on would reward that.
PROPERTY_PRIOR = scientific(0.1)
PRIOR_WIDTHS = scientific([0.1, 0.3, 1.0])  # both are tried times each of these
TERMS_SAMPLE_ROWS = scientific(65_536)
_ROWS_AT_ONCE = 2**14


def _standardised(values: np.ndarray, mean: float, spread: float) -> np.ndarray:
    return np.clip(np.nan_to_num((values - mean) / spread), -TERM_LIMIT_SIGMA, TERM_LIMIT_SIGMA)


def _mean_and_spread(sample: np.ndarray) -> list[float] | None:
    sample = sample[np.isfinite(sample)]
    return [float(sample.mean()), float(sample.std())] if len(sample) and np.ptp(sample) else None


def _log_density(targets: Points, rows: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(targets.graph.take(Column.DENSITY, rows), dtype=float)


@dataclass(frozen=True)
class Terms:
    """1; the log of the density; the redshift and its square; each group; each property and its
    square; and those of the groups and properties again times the redshift.

    Numbers are standardised first.
    """

    log_density: list[float] | None = None  # its mean and spread
    redshift: list[float] | None = None
    group_column: str | None = None
    groups: dict[str, float] = field(default_factory=dict)  # each one's share of the galaxies
    property_mean: list[float] = field(default_factory=list)
    property_spread: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, targets: Points) -> Self:
        catalog, about = targets.catalog, targets.catalog.attributes
        rows = np.arange(0, catalog.rows, -(-catalog.rows // TERMS_SAMPLE_ROWS))
        if Column.IS_TARGET in catalog:
            rows = rows[catalog.take(Column.IS_TARGET, rows)]
        groups = {}
        if about.safe_group_column:
            counts = np.bincount(catalog.take(Column.GROUP, rows), minlength=len(about.groups))
            groups = dict(zip(about.groups, (counts / max(len(rows), 1)).tolist()))
        return cls(
            _mean_and_spread(_log_density(targets, rows)),
            _mean_and_spread(catalog.coordinates(rows)[:, 2]) if catalog.space.sky else None,
            about.safe_group_column,
            groups,
            about.property_mean,
            about.property_spread,
        )

    @property
    def priors(self) -> list[float]:
        """The spread of each term's coefficient. The first, of the constant, is free."""
        priors = [TERM_PRIOR] * len(self.groups) + [PROPERTY_PRIOR] * 2 * len(self.property_mean)
        if self.redshift:
            priors = [TERM_PRIOR, TERM_PRIOR, *priors, *priors]
        return [np.inf, *([TERM_PRIOR] if self.log_density else []), *priors]

    @property
    def count(self) -> int:
        return len(self.priors)

    def _of_type(self, catalog: Columns, rows: np.ndarray) -> list[np.ndarray]:
        """A catalog that lacks the groups' column gets each group at its share."""
        terms = []
        known = catalog.attributes.groups
        if self.groups and catalog.attributes.safe_group_column == self.group_column:
            group = catalog.take(Column.GROUP, rows)
            for name in self.groups:
                terms.append(group == known.index(name) if name in known else np.zeros(len(rows)))
        else:
            terms += [np.full(len(rows), share) for share in self.groups.values()]
        if self.property_mean:
            properties = catalog.take(Column.PROPERTIES, rows).T
            for each in zip(properties, self.property_mean, self.property_spread):
                value = _standardised(*each)
                terms += [value, value**2 - 1]
        return terms

    def values(self, targets: Points, rows: np.ndarray) -> np.ndarray:
        """[count, n]. In a box, every galaxy counts as being at the mean redshift."""
        catalog = targets.catalog
        terms = self._of_type(catalog, rows)
        if self.redshift:
            redshift = np.zeros(len(rows))
            if catalog.space.sky:
                redshift = _standardised(catalog.coordinates(rows)[:, 2], *self.redshift)
            terms = [redshift, redshift**2 - 1, *terms, *(redshift * term for term in terms)]
        if self.log_density:
            terms.insert(0, _standardised(_log_density(targets, rows), *self.log_density))
        return np.array([np.ones(len(rows)), *terms], float)

    @property
    def products_shape(self) -> tuple[int, int]:
        return self.count + 4, self.count + 4

    def products(self, targets: Points, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The weighted sums that `fit_terms` needs, from the expected `direction` [n, 2].

        They are the products of every pair among: m times each term; a constant in each component,
        which absorbs an additive bias; e; and last, for the noise, the root of w times e.
        """
        catalog, sums = targets.catalog, np.zeros(self.products_shape)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            terms = self.values(targets, rows[some])
            weight = catalog.take(Column.WEIGHT, rows[some]).astype(float)
            for component, e in enumerate(catalog.take(Column.E, rows[some]).T):
                constants = np.outer(np.eye(2)[component], np.ones(len(e)))
                columns = np.vstack([direction[some, component] * terms, constants, e])
                columns = np.vstack([columns, np.sqrt(weight) * e])
                sums += (columns * weight) @ columns.T
        return sums


def _noise(terms: Terms, products: np.ndarray) -> float:
    """The variance of e, in one component, times the weights' typical size."""
    return products[-1, -1] / (2 * products[terms.count, terms.count])


def fit_terms(terms: Terms, products: np.ndarray) -> tuple[float, list[float]]:
    """The mean amplitude, which is not negative, and the terms' coefficients over it.

    It is weighted least squares. The prior keeps the amplitude nearly level in a small sample.
    """
    count = terms.count
    gram, moments = products[:-2, :-2], products[:-2, -2]
    level = [1.0] + [0.0] * (count - 1)
    mean_only = [0, count, count + 1]
    scale = np.sqrt(gram.diagonal()) + 1e-300  # the columns differ widely in size

    def solve(column: np.ndarray) -> np.ndarray:
        """The fit of a column by the mean amplitude and the constants, from its products."""
        scaled = (gram / scale / scale[:, None])[np.ix_(mean_only, mean_only)]
        return np.linalg.lstsq(scaled, (column / scale)[mean_only], 1e-10)[0] / scale[mean_only]

    if not gram[0, 0] or (mean := float(solve(moments)[0])) <= 0:
        return 0.0, level
    # The mean amplitude and the constants have no prior, so they are solved for first.
    others = list(range(1, count))
    with_mean = np.array([solve(gram[term]) for term in others]).reshape(-1, len(mean_only))
    across = gram[np.ix_(others, mean_only)]
    left_gram = gram[np.ix_(others, others)] - across @ with_mean.T
    left_moments = moments[others] - across @ solve(moments)
    noise = _noise(terms, products)
    likelihood = Likelihood(left_gram * mean**2 / noise, left_moments * mean / noise)
    widths = np.outer(PRIOR_WIDTHS, terms.priors[1:])
    variation = posterior_mean(likelihood, widths[:, :, None] ** 2 * np.eye(count - 1))
    return mean, [float(1 - variation @ with_mean[:, 0]), *variation.tolist()]


@dataclass(frozen=True)
class Amplitudes:
    """For each fold, fitted without its shapes."""

    terms: Terms
    means: list[float]
    variations: list[list[float]]  # the coefficients of the terms, over the mean

    def mean(self, folds: np.ndarray) -> np.ndarray:
        """[n] float32. `NO_FOLD` gets the mean of all folds."""
        means = np.array(self.means)
        return np.where(folds == NO_FOLD, means.mean(), means[folds]).astype(np.float32)

    def of(self, targets: Points, rows: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """[n] float32: each galaxy's own."""
        if self.terms.count == 1:
            return self.mean(folds)
        coefficients = np.array(self.means)[:, None] * self.variations
        amplitude = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            by_fold = coefficients @ self.terms.values(targets, rows[some])
            own = by_fold[folds[some], np.arange(by_fold.shape[1])]
            amplitude[some] = np.where(folds[some] == NO_FOLD, by_fold.mean(axis=0), own)
        return np.maximum(amplitude, 0)
