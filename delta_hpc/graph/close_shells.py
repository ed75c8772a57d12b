"""Shells inside the first wide one. Real galaxies point at their closest companions most."""

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.graph.shells import SHELLS

CLOSE_KNOTS = np.array(scientific([0, 0.005, 0.03, 0.12, 0.4, 1]))  # Mpc/h
CLOSE_SHELLS = len(CLOSE_KNOTS) - 2


def shell_count(close: bool) -> int:
    """The length of the last axis of `Column.WIDE`."""
    return CLOSE_SHELLS + SHELLS if close else SHELLS
