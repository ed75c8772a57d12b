"""The likelihood's score of a shape: g(|e|) exp(2i phi).

Real ellipticities have a narrow core and wide tails, and fairly round galaxies align most. A
statistic that is linear in e lets the tails drown them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from delta_hpc.constants import scientific
from delta_hpc.models.shape_steps import SHAPE_EDGES, SHAPE_STEPS
from delta_hpc.models.trained import TrainedModels

RESPONSE_SHIFT = scientific(0.02)  # about a shear


@dataclass(frozen=True)
class Score:
    gains: np.ndarray  # [folds, steps]: g, each learnt without its fold's shapes

    @classmethod
    def of_models(cls, trained: TrainedModels, models_are_its_own: bool) -> Self:
        """g is 1 for another catalog's models, whose |e| may be measured in another way."""
        level = [1.0] * SHAPE_STEPS
        learnt = [fit.shape_gains if models_are_its_own else None for fit in trained.fits]
        return cls(np.array([gains or level for gains in learnt]))

    def of(self, e: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """[2, n], from e [2, n]."""
        modulus = np.sqrt(e[0] ** 2 + e[1] ** 2)
        gain = self.gains[fold, SHAPE_EDGES.searchsorted(modulus)]
        return e * (gain / np.maximum(modulus, 1e-30))

    def response(self, e: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """[n]: the score's change over that of e, when a small constant is added to e."""
        shift = np.array([[RESPONSE_SHIFT], [0]])
        return (self.of(e + shift, fold) - self.of(e - shift, fold))[0] / (2 * RESPONSE_SHIFT)
