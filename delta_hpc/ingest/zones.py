"""Pairs within a small angle on the sky, by declination zones sorted in right ascension."""

import math

import numpy as np
from numba import njit

from delta_hpc.errors import InputError

RA_BITS = 32
MAX_PAIRS_PER_SHAPE = 32
_TESTS_PER_PAIR = 64


def zone_height_deg(radius_arcsec: float) -> float:
    """Tall enough that most circles lie in one zone, and none reaches past the next."""
    return max(16, 4 * radius_arcsec) / 3600


def zone_keys(ra_deg: np.ndarray, dec_deg: np.ndarray, radius_arcsec: float) -> np.ndarray:
    zone = ((dec_deg + 90) / zone_height_deg(radius_arcsec)).astype(np.int64)
    return (zone << RA_BITS) + np.minimum(ra_deg * (2**RA_BITS / 360), 2**RA_BITS - 1).astype(int)


@njit(cache=True, nogil=True)
def _first_at_least(keys: np.ndarray, key: int, near: int) -> int:
    """Gallops from `near`, since sorted queries land close to each other."""
    low, high, step = near, near, 1
    while low > 0 and keys[low - 1] >= key:
        high, low, step = low, max(0, low - step), 2 * step
    while high < len(keys) and keys[high] < key:
        low, high, step = high + 1, min(len(keys), high + step), 2 * step
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@njit(cache=True, nogil=True)
def _search(
    keys: np.ndarray,
    ra: np.ndarray,
    dec: np.ndarray,
    query_ra: np.ndarray,
    query_dec: np.ndarray,
    radius_deg: float,
    height_deg: float,
    found: np.ndarray,
    separation_arcsec: np.ndarray,
) -> int:
    """Fills the outputs and returns the number of pairs, or -1 if they are too small."""
    turn, radians = 2**RA_BITS, math.pi / 180
    limit = math.sin(radius_deg * radians / 2) ** 2
    count = tests = near = 0
    for q in range(len(query_ra)):
        ra_q, dec_q = query_ra[q], query_dec[q]
        narrowest = math.cos(min(abs(dec_q) + radius_deg, 90.0) * radians)
        reach = 2 + int(min(1.6 * radius_deg / narrowest, 360.0) * (turn / 360))
        centre = int(ra_q * (turn / 360))
        west, east = (centre - reach, centre + reach) if 2 * reach < turn else (0, turn - 1)
        lowest = int(max(dec_q - radius_deg + 90, 0.0) / height_deg)
        for zone in range(lowest, int((dec_q + radius_deg + 90) / height_deg) + 1):
            for lap in range(west >> RA_BITS, (east >> RA_BITS) + 1):  # across the RA seam
                start = zone * turn + max(west - lap * turn, 0)
                stop = zone * turn + min(east - lap * turn, turn - 1)
                g = near = _first_at_least(keys, start, near)
                while g < len(keys) and keys[g] <= stop:
                    tests += 1
                    if count == len(found) or tests > _TESTS_PER_PAIR * len(found):
                        return -1
                    if abs(dec[g] - dec_q) <= 1.001 * radius_deg:
                        across = math.cos(dec[g] * radians) * math.cos(dec_q * radians)
                        haversine = math.sin((dec[g] - dec_q) * radians / 2) ** 2
                        haversine += across * math.sin((ra[g] - ra_q) * radians / 2) ** 2
                        if haversine <= limit:
                            found[count, 0], found[count, 1] = g, q
                            angle = 2 * math.asin(math.sqrt(haversine))
                            separation_arcsec[count] = angle / radians * 3600
                            count += 1
                    g += 1
    return count


def pairs_within(
    keys: np.ndarray, galaxies: list[np.ndarray], shapes: list[np.ndarray], radius_arcsec: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Galaxy, shape and separation of every pair. Both come as [ra, dec]; galaxies in key order."""
    angles = [*galaxies, *shapes]
    for pairs_per_shape in 1, MAX_PAIRS_PER_SHAPE:
        capacity = pairs_per_shape * (len(shapes[0]) + 2**15)
        found, separation = np.empty((capacity, 2), np.int64), np.empty(capacity)
        sizes_deg = radius_arcsec / 3600, zone_height_deg(radius_arcsec)
        count = _search(keys, *angles, *sizes_deg, found, separation)
        if count >= 0:
            return found[:count, 0], found[:count, 1], separation[:count]
    raise InputError(
        f"shapes.match_arcsec: over {MAX_PAIRS_PER_SHAPE} galaxies lie within {radius_arcsec:g} "
        "arcseconds of a typical shape. Lower the radius, or cut placeholder positions."
    )
