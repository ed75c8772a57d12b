"""What is measured once for a whole catalog, before its first tile is written."""

from typing import NamedTuple

import numpy as np

from delta_hpc.cluster.ranks import World
from delta_hpc.data.bins import Bins
from delta_hpc.data.columns import Columns
from delta_hpc.data.survey_tiles import SurveyTiles
from delta_hpc.predict.about import About, HiddenSums, WaveSums
from delta_hpc.predict.ells import ELLS
from delta_hpc.predict.ensemble import Ensemble
from delta_hpc.predict.hidden import hidden_sums
from delta_hpc.predict.lensing import wave_sums
from delta_hpc.predict.patches import PATCHES, patches
from delta_hpc.predict.refit import refit_amplitudes


class Survey(NamedTuple):
    """What prediction needs to know of a catalog, beside its galaxies."""

    tiles: SurveyTiles
    randoms: Columns | None
    spare_randoms: Columns | None
    magnification_slope: float | None
    models_are_its_own: bool


def _frame(ensemble: Ensemble) -> str:
    catalog, trained = ensemble.targets, ensemble.trained
    if catalog.attributes.shape:
        return catalog.attributes.shape.frame
    if trained.fold_map.grid.sky == catalog.space.sky:
        return trained.shape.frame
    return catalog.space.frame


def _selection(ensemble: Ensemble, randoms: Columns | None) -> str | None:
    if randoms is None or not ensemble.trained.neighbourhood.selection:
        return None
    share = randoms.attributes.stand_in_share
    if share in (0, 1):
        return "stand-in" if share else "randoms"
    return "mixed"


def _why_no_waves(catalog: Columns, slope: float | None, angles_only: bool) -> str | None:
    if not catalog.space.sky:
        return "a box has no angular scales"
    if angles_only:
        return "the shapes are only angles, so e_ia is no ellipticity"
    if slope is None:
        return "catalog.magnification_slope is not given, and is never guessed"
    return None


def measure_about(ensemble: Ensemble, world: World, survey: Survey) -> About:
    """It leaves `ensemble` with the amplitudes that the result names."""
    catalog, slope = ensemble.targets, survey.magnification_slope
    has_shapes = bool(catalog.census.shapes.any())
    shape = ensemble.trained.shape
    refitted = None
    if has_shapes and not survey.models_are_its_own:
        refitted = refit_amplitudes(ensemble, world)
    if refitted and catalog.attributes.shape:
        ensemble.use_refitted(refitted)
        shape = catalog.attributes.shape

    why_no_waves = _why_no_waves(catalog, slope, shape.angles_only)
    bins = Bins(catalog).count
    waves = np.zeros((len(WaveSums._fields), bins, PATCHES, len(ELLS)))
    hidden = np.zeros((len(HiddenSums._fields), bins, PATCHES))
    with world.together():
        for patch in patches(ensemble, world) if has_shapes or not why_no_waves else []:
            if slope is not None and not why_no_waves:
                waves[:, :, patch.number] = wave_sums(ensemble, patch, survey.randoms, slope)
            if has_shapes:
                hidden[:, :, patch.number] = hidden_sums(ensemble, patch, survey.spare_randoms)
    return About(
        frame=_frame(ensemble),
        kind="angle" if shape.angles_only else shape.kind,
        tiles=survey.tiles.describe(),
        selection=_selection(ensemble, survey.randoms),
        refitted=refitted,
        borrowed=not (survey.models_are_its_own or refitted),
        waves=None if why_no_waves else WaveSums(*world.total(waves)),
        why_no_waves=why_no_waves,
        hidden=HiddenSums(*world.total(hidden)) if has_shapes else None,
    )
