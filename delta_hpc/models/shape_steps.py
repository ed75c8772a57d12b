"""The steps of |e| in which the likelihood's gain g(|e|) is tabulated. This needs no torch."""

import numpy as np

from delta_hpc.constants import scientific

STEPS_PER_DECADE = scientific(16)
DECADES = scientific([-2.5, 0.5])
# Edges lie at half steps. An angle has |e| = 1 but for rounding, which must not decide its step.
SHAPE_EDGES = 10 ** (np.arange(*np.multiply(DECADES, STEPS_PER_DECADE)) / STEPS_PER_DECADE)
SHAPE_EDGES *= 10 ** (0.5 / STEPS_PER_DECADE)
SHAPE_STEPS = len(SHAPE_EDGES) + 1
