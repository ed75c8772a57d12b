from dataclasses import replace

import numpy as np
import pytest

from delta_hpc.data.columns import Columns, in_memory
from delta_hpc.geometry.space import Space
from delta_hpc.graph.scene import Points
from delta_hpc.models.amplitudes import Amplitudes, Terms, fit_terms

GROUPS = {"groups": ["blue", "red"], "safe_group_column": "type"}


def fitted(count, true_amplitude, seed=0, bias=0.0, crowding=0.0):
    rng, rows = np.random.default_rng(seed), np.arange(count)
    redshift, group = rng.uniform(0.2, 0.6, count), rng.integers(2, size=count)
    direction = 0.1 * rng.normal(size=(count, 2)) + [0.05, 0]
    log_density = rng.uniform(-1, 1, count)
    truth = true_amplitude(redshift, group) * (1 + crowding * log_density)
    arrays = in_memory(
        Space(sky=True),
        coordinates=np.stack([0 * redshift, 0 * redshift, redshift], axis=1),
        group=group,
        e=truth[:, None] * direction + 0.2 * rng.normal(size=(count, 2)) + [bias, 0],
        weight=rng.uniform(1e3, 3e3, count),
    )
    catalog = Columns(arrays.arrays, replace(arrays.attributes, **GROUPS))
    targets = Points(catalog, in_memory(catalog.space, density=1e-3 * np.exp(log_density)))
    terms = Terms.of(targets)
    mean, variation = fit_terms(terms, terms.products(targets, rows, direction))
    return Amplitudes(terms, [mean], [variation]).of(targets, rows, 0 * rows), truth


def test_a_known_function_of_redshift_and_group_is_found_under_an_additive_bias():
    found, truth = fitted(400_000, lambda z, red: 2 * z * (0.2 + red), bias=0.05)
    assert np.sqrt(np.mean((found - truth) ** 2)) < 0.05 * truth.mean()


def test_an_amplitude_that_grows_with_density_is_found():
    found, truth = fitted(200_000, lambda z, red: 0 * z + 1, crowding=0.5)
    assert np.sqrt(np.mean((found - truth) ** 2)) < 0.05


def test_a_small_sample_gets_a_nearly_level_amplitude():
    found = [fitted(300, lambda z, red: 0 * z + 0.5, seed)[0] for seed in range(10)]
    assert np.median([each.std() / each.mean() for each in found]) < 0.35


def test_shapes_that_turn_away_get_no_amplitude():
    assert fitted(10_000, lambda z, red: 0 * z - 1)[0] == pytest.approx(0)


def test_groups_of_another_column_get_the_mix_that_the_amplitudes_were_fitted_to():
    amplitudes = Amplitudes(Terms(None, None, "type", {"blue": 0.9, "red": 0.1}), [1], [[1, 0, 2]])
    arrays, rows = in_memory(Space(sky=False), group=np.array([0, 1])), np.arange(2)
    for column, expected in ("type", [1, 3]), ("other", [1.2, 1.2]):
        about = replace(arrays.attributes, **GROUPS | {"safe_group_column": column})
        targets = Points(Columns(arrays.arrays, about), arrays)
        assert amplitudes.of(targets, rows, 0 * rows) == pytest.approx(expected)
