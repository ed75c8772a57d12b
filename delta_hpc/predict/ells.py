"""The multipoles at which the lensing response is measured. This module needs no torch."""

from delta_hpc.constants import scientific

ELLS = scientific([16, 28, 50, 90, 160, 280, 500, 900, 1600, 2800])
