"""Whether some randoms can be a catalog's: each must lie where the other does.

Where one of the two is absent, galaxies less randoms shows an edge that the survey does not have.
The checks see a sample of each, so they find a missing field or a cut, and not a small hole.
"""

import numpy as np

from delta_hpc.config import Position
from delta_hpc.errors import InputError
from delta_hpc.geometry.space import unit_vectors
from delta_hpc.ingest.positions import viewed_columns

MOST_GALAXIES_ALONE = 0.02
MOST_RANDOMS_ALONE = 0.05
# A point is alone if the other set's nearest is farther than this many neighbours within that set
# usually are. Galaxies cluster and leave voids, so it takes more of them to span a gap.
_RANDOM_NEIGHBOURS, _GALAXY_NEIGHBOURS = 16, 128
_PROBES = 500
_FEW_GALAXIES = 5
_ROUNDING = 1e-4  # in radians, in redshift or in Mpc/h


def _alone(points: np.ndarray, others: np.ndarray, neighbours: int) -> np.ndarray:
    """True for the [n, D] points that have none of the others nearby."""
    from scipy.spatial import KDTree

    # Sorted, so that order cannot matter; and randoms often repeat their galaxies' redshifts.
    others = np.unique(others, axis=0)
    tree = KDTree(others)
    probes = others[:: max(1, len(others) // _PROBES)]
    spacing, _ = tree.query(probes, [min(neighbours + 1, len(others))])
    reach = np.quantile(spacing, 0.9) + _ROUNDING
    return np.isinf(tree.query(points, distance_upper_bound=reach)[0])


def _extent(coordinates: np.ndarray, names: list[str], axes: list[int]) -> str:
    low, high = coordinates.min(axis=0), coordinates.max(axis=0)
    return " and ".join(f"{names[axis]} {low[axis]:.4g} to {high[axis]:.4g}" for axis in axes)


def check(galaxies: np.ndarray, randoms: np.ndarray, position: Position) -> None:
    """Both are [n, 3] samples of coordinates."""
    names = ["RA", "Dec", "redshift"] if position.sky else viewed_columns(position)

    def refusal(fault: str, alone: np.ndarray, axes: list[int], advice: str) -> InputError:
        return InputError(
            f"{alone.mean():.0%} of the {fault}. The galaxies have "
            f"{_extent(galaxies, names, axes)}; the randoms have {_extent(randoms, names, axes)}. "
            f"{advice}"
        )

    def check_galaxies(place: str, points: np.ndarray, others: np.ndarray, axes: list[int]) -> None:
        alone = _alone(points, others, _RANDOM_NEIGHBOURS)
        by_chance = 6 / len(others)  # beyond the outermost of a few randoms
        is_sizeable = alone.mean() > MOST_GALAXIES_ALONE + by_chance
        if is_sizeable and alone.sum() >= min(_FEW_GALAXIES, len(alone)):
            advice = "Give the randoms of this catalog, in the right unit, or cut those galaxies."
            raise refusal(f"galaxies lie {place} where there are no randoms", alone, axes, advice)

    def check_randoms(place: str, alone: np.ndarray, axes: list[int]) -> None:
        by_chance = 60 / len(galaxies)  # beyond the outermost of a few clustered galaxies
        if alone.mean() > MOST_RANDOMS_ALONE + by_chance:
            advice = (
                "Give the randoms of this catalog, and repeat its cuts on position or redshift in "
                "the randoms' own `where`."
            )
            raise refusal(f"randoms lie {place} where there are no galaxies", alone, axes, advice)

    def beyond_galaxies(axis: int) -> np.ndarray:
        low, high = galaxies[:, axis].min() - _ROUNDING, galaxies[:, axis].max() + _ROUNDING
        return (randoms[:, axis] < low) | (randoms[:, axis] > high)

    if not position.sky:
        check_galaxies("in the box", galaxies, randoms, [0, 1, 2])
        for axis in range(3):
            check_randoms("in the box", beyond_galaxies(axis), [axis])
        return
    of_galaxies, of_randoms = (unit_vectors(each[:, 0], each[:, 1]) for each in (galaxies, randoms))
    check_galaxies("on the sky", of_galaxies, of_randoms, [0, 1])
    check_galaxies("at a redshift", galaxies[:, 2:], randoms[:, 2:], [2])
    check_randoms("on the sky", _alone(of_randoms, of_galaxies, _GALAXY_NEIGHBOURS), [0, 1])
    check_randoms("at a redshift", beyond_galaxies(2), [2])
