"""What is measured and fitted for one bin, as `fits.json` lists it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from delta_hpc.config import Measure
from delta_hpc.constants import scientific
from delta_hpc.measure.dispersion import TRIED_KM_S, Dispersion, fit_dispersion
from delta_hpc.measure.estimators import Measured
from delta_hpc.measure.fit import Estimate, Points, Unfit, fit_amplitude, fit_bias
from delta_hpc.measure.power import Matter, Parameters, matter
from delta_hpc.measure.scales import fitted_rings
from delta_hpc.measure.stored import CLUSTERING, Curve, Shapes, Statistic
from delta_hpc.measure.theory import WAVENUMBERS, Model, clustering_in_wedges, nla_model

# A_IA is a ratio to the bias. Its error means little unless the bias is so many errors above 0.
BIAS_SIGMA = scientific(3.0)
_NUDGE = 100.0**2  # in (km/s)²: the step that shows how A_IA follows the dispersion
_FITTED = [
    *("a_ia", "a_ia_error", "bias", "bias_error", "chi2", "dof", "p_value", "hartlap"),
    *("a_ia_w_g+", "a_ia_w_g+_error", "w_gg_sigma"),
    *("pair_dispersion_km_s", "pair_dispersion_km_s_error"),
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

    def _model(self, measured: Measured, power: Matter, dispersion_km_s: float) -> Model:
        return nla_model(
            power,
            measured.of_shapes,
            measured.of_galaxies,
            self.settings.redshift_space is not False,
            dispersion_km_s,
        )

    def _dispersion(self, measured: Measured, power: Matter, bias: Estimate) -> Dispersion | None:
        """None where it is given, where positions are real, or where the data cannot tell."""
        settings, grid = self.settings, measured.of_shapes.grid
        if settings.pair_dispersion_km_s is not None or settings.redshift_space is False:
            return None
        if bias.value < BIAS_SIGMA * bias.error:
            return None
        model = partial(clustering_in_wedges, power, measured.of_shapes, bias.value)
        return fit_dispersion(measured.wedges, fitted_rings(settings, grid.edges), grid, model)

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
        power = matter(self.parameters, redshift, WAVENUMBERS)
        km_s = settings.pair_dispersion_km_s or 0.0
        model = self._model(measured, power, km_s)
        # w_gg hardly feels the dispersion, so a first bias can do without it.
        if dispersion := self._dispersion(measured, power, fit_bias(w_gg, model)):
            km_s, fit["pair_dispersion_km_s_error"] = dispersion.km_s, dispersion.error_km_s
            model = self._model(measured, power, km_s)
        fit["pair_dispersion_km_s"] = km_s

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
        if dispersion and dispersion.too_large:
            raise Unfit(
                f"pairs are smeared along the line of sight by over {TRIED_KM_S[-1]:g} km/s, "
                "as they are by photometric redshifts"
            )
        wider = self._model(measured, power, np.sqrt(km_s**2 + _NUDGE)) if dispersion else model
        for key, curve in ("a_ia", MULTIPOLE), ("a_ia_w_g+", PROJECTED):
            points = self._points(measured, curve)
            amplitude = fit_amplitude(points, model, curve[1], bias)
            if dispersion:
                change = fit_amplitude(points, wider, curve[1], bias).value - amplitude.value
                more = change / _NUDGE * dispersion.variance.deviations
                amplitude = Estimate(amplitude.value, amplitude.deviations + more)
            fit |= {key: amplitude.value, f"{key}_error": amplitude.error}
            record(curve, points, amplitude.value * model.at(curve[1], bias.value))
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
