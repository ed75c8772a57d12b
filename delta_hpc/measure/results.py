"""What is measured and fitted for one bin, as `fits.json` lists it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from delta_hpc.config import Measure
from delta_hpc.constants import scientific
from delta_hpc.measure.estimators import Measured
from delta_hpc.measure.fit import Points, Unfit, fit_amplitude, fit_bias
from delta_hpc.measure.power import Parameters, matter
from delta_hpc.measure.scales import fitted_rings
from delta_hpc.measure.stored import CLUSTERING, TYPICAL_DISPERSION_KM_S, Curve, Shapes, Statistic
from delta_hpc.measure.theory import WAVENUMBERS, Model, nla_model

# A_IA is a ratio to the bias. Its error means little unless the bias is so many errors above 0.
BIAS_SIGMA = scientific(3.0)
_FITTED = [
    *("a_ia", "a_ia_error", "bias", "bias_error", "chi2", "dof", "p_value", "hartlap"),
    *("a_ia_w_g+", "a_ia_w_g+_error", "a_ia_with_velocities", "w_gg_sigma"),
    *("goodness", "redshift", "shape_response", "why_no_a_ia"),
]
MULTIPOLE: Curve = Shapes.OBSERVED, Statistic.XI_22
PROJECTED: Curve = Shapes.OBSERVED, Statistic.W_PLUS
CROSS: Curve = Shapes.OBSERVED, Statistic.W_CROSS


@dataclass
class Result:
    """It starts with nothing fitted."""

    description: dict[str, Any]  # the bin's name, edges and group
    measured: Measured | None
    fit: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(_FITTED))
    models: dict[Curve, np.ndarray] = field(default_factory=dict)  # [rings]
    fitted: dict[Curve, np.ndarray] = field(default_factory=dict)  # [rings], True where used

    @property
    def name(self) -> str:
        return self.description["name"]


@dataclass(frozen=True)
class Fitter:
    settings: Measure
    parameters: Parameters
    why_no_shear: str | None  # why the shapes cannot be turned into shears, if they cannot

    def _points(self, measured: Measured, *curves: Curve) -> Points:
        wanted = fitted_rings(self.settings, measured.of_shapes.grid.edges)
        samples = np.concatenate([measured.curves[curve] for curve in curves], axis=1)
        return Points(samples, np.tile(wanted, len(curves)), measured.regions)

    def _model(self, measured: Measured, redshift: float, dispersion_km_s: float) -> Model:
        return nla_model(
            matter(self.parameters, redshift, WAVENUMBERS),
            measured.of_shapes,
            measured.of_galaxies,
            self.settings.redshift_space is not False,
            dispersion_km_s,
        )

    def _fit(self, result: Result, measured: Measured, redshift: float | None) -> None:
        """Fills in as much as the data allow."""
        fit, settings = result.fit, self.settings
        goodness = fit["goodness"] = {}
        if CROSS in measured.curves:
            with suppress(Unfit):
                nothing = np.zeros(measured.of_shapes.grid.rings)
                goodness[Statistic.W_CROSS] = self._points(measured, CROSS).goodness(nothing, 0)
        if redshift is None:
            raise Unfit("a box needs measure.redshift and measure.redshift_space")
        w_gg = self._points(measured, CLUSTERING)
        model = self._model(measured, redshift, settings.pair_dispersion_km_s or 0)

        def record(curve: Curve, points: Points, expected: np.ndarray) -> None:
            result.models[curve], result.fitted[curve] = expected, points.used
            goodness[curve[1]] = points.goodness(expected, 1)

        bias = fit_bias(w_gg, model)
        fit |= {"bias": bias.value, "bias_error": bias.error, "w_gg_sigma": w_gg.sigma}
        record(CLUSTERING, w_gg, model.at(Statistic.W_GG, bias.value))
        if self.why_no_shear:
            raise Unfit(self.why_no_shear)
        if bias.value < BIAS_SIGMA * bias.error:
            raise Unfit(f"the bias is too uncertain, at {bias.value:.2f} ± {bias.error:.2f}")
        for key, curve in ("a_ia", MULTIPOLE), ("a_ia_w_g+", PROJECTED):
            points = self._points(measured, curve)
            amplitude = fit_amplitude(points, model, curve[1], bias)
            fit |= {key: amplitude.value, f"{key}_error": amplitude.error}
            record(curve, points, amplitude.value * model.at(curve[1], bias.value))
        if settings.pair_dispersion_km_s is None and settings.redshift_space is not False:
            smeared = self._model(measured, redshift, TYPICAL_DISPERSION_KM_S)
            points = self._points(measured, MULTIPOLE)
            fit["a_ia_with_velocities"] = fit_amplitude(
                points, smeared, Statistic.XI_22, bias
            ).value
        both = np.append(result.models[CLUSTERING], result.models[MULTIPOLE])
        fit |= self._points(measured, CLUSTERING, MULTIPOLE).goodness(both, 2)

    def result(
        self, description: dict[str, Any], measured: Measured | None, redshift: float | None
    ) -> Result:
        result = Result(description, measured)
        fit = result.fit
        fit |= description | {"shapes": 0, "regions": 0, "stand_in_leaves": None}
        try:
            if measured is None:
                raise Unfit("the bin has no shapes")
            fit |= {
                "shapes": measured.shapes,
                "regions": measured.regions,
                "redshift": redshift,
                "shape_response": measured.shape_response,
            }
            if measured.of_shapes.stand_in_per_mpc:
                fit["stand_in_leaves"] = measured.of_shapes.share_left
            self._fit(result, measured, redshift)
        except Unfit as reason:
            if fit["a_ia"] is None:
                fit["why_no_a_ia"] = self.why_no_shear or str(reason)
        return result
