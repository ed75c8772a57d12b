"""Calibrated shapes: e - c, over the weighted mean of the response in the galaxy's bin.

A galaxy's own response is noisy and correlated with its shape, so dividing by it would bias the
shear. A bin is one crossing of `bins` and one group, among the galaxies that have a shape.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, Self

import numpy as np
import pyarrow as pa

from delta_hpc.config import BiasTable, HscResponse, Shape
from delta_hpc.data.schema import NO_BIN
from delta_hpc.errors import InputError
from delta_hpc.ingest import calibration_terms as terms
from delta_hpc.ingest import runs
from delta_hpc.ingest.binning import BIN
from delta_hpc.ingest.tally import Tally

LOWEST_RESPONSE, HIGHEST_RESPONSE = 0.05, 5.0  # real ones lie between about 0.2 and 2
_SHAPES, _WEIGHT, _WEIGHT_SQUARED, _RESPONSE_SQUARED = "shapes", "w", "w²", "response²"
_AVERAGED = terms.RESPONSE, terms.VARIANCE, terms.M, terms.M_SELECTION, terms.A_SELECTION


def _bin_names(bins: dict[str, list[float]], groups: list[str]) -> list[str]:
    ranges = [
        [f"{low:g} <= {name} < {high:g}" for low, high in pairwise(edges)]
        for name, edges in bins.items()
    ]
    crossings = ["outside the bins", *map(", ".join, product(*ranges))] if bins else [""]
    return [", ".join(filter(None, each)) or "all" for each in product(crossings, groups or [""])]


@dataclass(frozen=True)
class Calibration:
    shape: Shape
    bin_names: list[str]
    groups: int  # at least 1
    mean_shapes: np.ndarray | None  # to subtract, by the entry of a table of biases
    sums: dict[str, np.ndarray]  # each is [bins], once they are `gathered`

    @classmethod
    def of(
        cls, shape: Shape | None, bins: dict[str, list[float]], groups: list[str], tally: Tally
    ) -> Self | None:
        """`tally` is that of the survey with the shapes."""
        if shape is None or not shape.given("response", "c1"):
            return None
        mean_shapes = None
        if isinstance(shape.response, BiasTable) and shape.response.subtract_mean:
            mean_shapes = terms.mean_shapes(tally, shape.response).astype(np.float32)
        return cls(shape, _bin_names(bins, groups), max(1, len(groups)), mean_shapes, {})

    def _bin_of(self, table: pa.Table) -> np.ndarray:
        number = np.zeros(len(table), np.int64)
        if BIN in table.column_names:
            number += (runs.column(table, BIN) - NO_BIN) * self.groups
        if "group" in table.column_names:
            number += runs.column(table, "group")
        return number

    def sums_of(self, table: pa.Table) -> dict[str, list[float]]:
        """What one batch adds to each bin."""
        weight = runs.column(table, "weight").astype(np.float64)
        added = {_SHAPES: weight > 0, _WEIGHT: weight, _WEIGHT_SQUARED: weight**2}
        for name in _AVERAGED:
            if terms.TERM + name in table.column_names:
                added[name] = weight * runs.column(table, terms.TERM + name)
        if terms.RESPONSE in added:
            response = runs.column(table, terms.TERM + terms.RESPONSE)
            added[_RESPONSE_SQUARED] = added[terms.RESPONSE] * response
        number = self._bin_of(table)
        return {
            name: np.bincount(number, values, len(self.bin_names)).tolist()
            for name, values in added.items()
        }

    def gathered(self, batches: list[dict[str, list[float]]]) -> Self:
        """With the sums of all batches. Refuses a mean response that cannot be one."""
        sums = {name: np.sum([each[name] for each in batches], axis=0) for name in batches[0]}
        result = replace(self, sums=sums)
        for each in result.summary():
            if not LOWEST_RESPONSE <= each["response"] <= HIGHEST_RESPONSE:
                raise InputError(
                    f"shape.response: its weighted mean is {each['response']:.3g} over "
                    f"{each['shapes']:,} shapes ({each['bin']}), but a response lies between "
                    f"{LOWEST_RESPONSE:g} and {HIGHEST_RESPONSE:g}. It is 1 + m, and not the bias "
                    "m. Cut failed measurements with `where`, and give a bin enough galaxies."
                )
        return result

    def _mean(self, name: str) -> np.ndarray:
        """[bins]; 0 for a term that is not given. A galaxy alone in its bin gets that of all."""
        total, weight = self.sums.get(name, np.zeros(len(self.bin_names))), self.sums[_WEIGHT]
        of_all = np.full(len(total), total.sum() / (weight.sum() or 1))
        mean = np.divide(total, weight, out=of_all, where=self.sums[_SHAPES] > 1)
        return mean.astype(np.float32).astype(np.float64)  # hides the order of the sums

    def _response(self) -> np.ndarray:
        """[bins]: what e is divided by."""
        if not isinstance(self.shape.response, HscResponse):
            return self._mean(terms.RESPONSE)
        responsivity = 1 - self._mean(terms.VARIANCE)
        return 2 * responsivity * (1 + self._mean(terms.M)) * (1 + self._mean(terms.M_SELECTION))

    def _additive_bias(self, table: pa.Table, number: np.ndarray) -> np.ndarray:
        """[n, 2], in the units of e."""

        def pair(names: tuple[str, str]) -> np.ndarray:
            columns = [terms.TERM + name for name in names]
            given = columns[0] in table.column_names
            return runs.matrix(table, *columns).astype(float) if given else np.zeros((1, 2))

        if isinstance(self.shape.response, HscResponse):
            # HSC gives both biases as shears: g = ((e / 2R - c) / (1 + m) - a psf) / (1 + m_sel).
            leakage = self._mean(terms.A_SELECTION) * (1 + self._mean(terms.M))
            as_shear = pair(terms.C) + leakage[number, None] * pair(terms.PSF)
            return 2 * (1 - self._mean(terms.VARIANCE))[number, None] * as_shear
        if self.mean_shapes is not None:
            return self.mean_shapes[runs.column(table, terms.TERM + terms.TABLE_ENTRY).astype(int)]
        return pair(terms.C)

    def shapes_of(self, table: pa.Table) -> np.ndarray:
        """[n, 2] float32; 0 for a galaxy without a shape."""
        number, has_shape = self._bin_of(table), runs.column(table, "weight") > 0
        e = runs.matrix(table, "e1", "e2") - self._additive_bias(table, number)
        if self.shape.response is not None:
            e = e / np.where(has_shape, self._response()[number], 1)[:, None]
        return (np.where(has_shape[:, None], e, 0) + 0.0).astype(np.float32)  # no -0

    def summary(self) -> list[dict[str, Any]]:
        """The mean response of each bin that has shapes, and its error from their scatter."""
        if self.shape.response is None:
            return []
        response = self._response()
        variance = np.maximum(self._mean(_RESPONSE_SQUARED) - self._mean(terms.RESPONSE) ** 2, 0)
        shapes, weight, squared = (self.sums[name] for name in (_SHAPES, _WEIGHT, _WEIGHT_SQUARED))
        # The variance of a mean over that of one value. A lone galaxy has the mean of all.
        of_all = np.full(len(shapes), squared.sum() / (weight.sum() or 1) ** 2)
        shrinking = np.divide(squared, weight**2, out=of_all, where=shapes > 1)
        return [
            {
                "bin": self.bin_names[number],
                "shapes": int(shapes[number]),
                "response": round(float(response[number]), 6),
                "error": round(float(np.sqrt(variance * shrinking)[number]), 4),
            }
            for number in np.flatnonzero(shapes)
        ]
