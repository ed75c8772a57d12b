"""After training: the map that makes kappa mean what it says, and the ellipticity's amplitude.

A network that stopped early is too sure where its kappa is largest, and too shy elsewhere. Both
fits use sums in fine bins of kappa, so they cost one forward pass.
"""

from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import i0e, i1e
from torch import Tensor
from torch_geometric.data import Data

from delta_hpc.engine.trainer import Trainer
from delta_hpc.geometry.frames import agreement
from delta_hpc.model import von_mises
from delta_hpc.model.equivariant import rescaling

BINS, BINS_PER_DECADE, SMALLEST_KAPPA = 800, 100, 1e-5
PRIOR_SPREADS = np.array([0.5, 1.0])  # of the log gain, and of the saturation at a typical kappa
# Weighted sums in each bin. U is the predicted direction, D the observed one, and E the shape.
WEIGHT, KAPPA, SCORE, U_D, U_E, TERMS = 0, 1, 2, 3, 4, 11
U, D, E = slice(5, 7), slice(7, 9), slice(9, 11)


def _binned(trainer: Trainer, tile: Data) -> Tensor:
    """On the host, where the order of a sum is fixed."""
    eta = trainer.network(tile)
    kappa, weight = von_mises.concentration(eta), tile.weight / trainer.mean_weight
    u, d = eta / kappa.clamp(min=1e-30), tile.direction
    cos = (u * d).sum(dim=0)
    terms = [torch.ones_like(cos), kappa, agreement(eta, d, torch), cos, cos * tile.modulus]
    weighted = torch.cat([torch.stack(terms), u, d, d * tile.modulus]) * weight
    weighted[SCORE] = terms[SCORE]  # the paper's score is not weighted
    bins = (BINS_PER_DECADE * (kappa / SMALLEST_KAPPA).log10()).nan_to_num().clamp(0, BINS - 1)
    places = bins.long().cpu().numpy()
    sums = [np.bincount(places, term, BINS) for term in weighted.cpu().numpy()]
    return torch.from_numpy(np.concatenate(sums)).to(eta.device)


def _without_bias(sums: np.ndarray, product: int, observed: slice) -> np.ndarray:
    return sums[product] - sums[observed].sum(axis=1) / sums[WEIGHT].sum() @ sums[U]


def _fit_map(kappa: np.ndarray, weight: np.ndarray, cos: np.ndarray) -> tuple[float, float]:
    """The most likely gain and saturation. The prior keeps a small sample near no change."""
    typical_square = np.average(kappa**2, weights=weight) + SMALLEST_KAPPA**2

    def settings(x: np.ndarray) -> tuple[float, float]:
        return float(np.exp(x[0])), float(x[1] / typical_square)

    def cost(x: np.ndarray) -> float:
        mapped = kappa * rescaling(kappa**2, *settings(x))
        prior = np.square(x / PRIOR_SPREADS).sum() / 2
        return weight @ (np.log(i0e(mapped)) + mapped) - mapped @ cos + prior

    return settings(minimize(cost, [0, 0], bounds=[(-3, 3), (0, 10)], tol=1e-12).x)


def calibrate(trainer: Trainer, angles_only: bool) -> dict[str, Any]:
    """Set the network's calibration. Returns its amplitude, and how its training went."""
    training, validation = (
        trainer.total(tiles, lambda t: _binned(trainer, t), TERMS * BINS).reshape(TERMS, BINS)
        for tiles in (trainer.training_tiles, trainer.validation_tiles)
    )
    learnt = not trainer.recipe.paper and trainer.chosen["step"] > 0
    sums = training + validation
    if learnt:
        # Training shapes flatter the network, and validation shapes are few: each set counts half,
        # and together as many as would be equally noisy.
        ratio = training[WEIGHT].sum() / validation[WEIGHT].sum()
        sums = (training + ratio * validation) * 2 / (1 + ratio)
    sums = sums[:, sums[WEIGHT] > 0]
    weight, kappa = sums[WEIGHT], sums[KAPPA] / sums[WEIGHT]
    if learnt:
        fitted = _fit_map(kappa, weight, _without_bias(sums, U_D, D))
        trainer.network.get_buffer("calibration").copy_(torch.tensor(fitted))
        kappa = kappa * rescaling(kappa**2, *fitted)
    length = i1e(kappa) / i0e(kappa)
    covariance, square = length @ _without_bias(sums, U_E, E), length**2 @ weight
    return {
        "amplitude": 1.0 if angles_only else max(covariance / square, 0.0) if square > 0 else 0.0,
        "steps": trainer.schedule.step,
        "best_step": trainer.chosen["step"],
        "validation_loss": trainer.chosen["loss"],
        "training_shapes": len(trainer.training),
        "validation_shapes": len(trainer.validation),
        "training_improvement": 100 * training[SCORE].sum() / len(trainer.training),
    }
