"""The one pass over the predictions: from a survey tile's file to its `Sums`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from scipy.special import i0e, i1e

from delta_hpc.analysis import correlation, sums
from delta_hpc.analysis.bins import Bins
from delta_hpc.constants import scientific
from delta_hpc.data.columns import Columns
from delta_hpc.data.folds import REGIONS_PER_FOLD, FoldMap
from delta_hpc.data.schema import (
    WIDE_COUNT,
    WIDE_QUADRUPOLE,
    Column,
    Ellipticity,
    Predicted,
    ellipticity_columns,
)
from delta_hpc.geometry import frames
from delta_hpc.graph.scene import Scene
from delta_hpc.graph.wide import KNOTS, wide_quadrupoles

ERROR_STEPS = scientific(360)
CONFIDENCE_STEPS = scientific(12)
# Fine logarithmic steps, merged into equal shares once every survey tile is counted.
TREND_STEPS = scientific(2000)
LOG_RANGES = scientific({"redshift": [-4.0, 1.4], "density": [-10.0, 8.0], "kappa": [-7.0, 3.0]})
CORRELATION_SHAPES = scientific(1_048_576)
RADIAL_REACH = scientific(12.0)  # Mpc/h


class Predictions(NamedTuple):
    """Of n galaxies. Spin-2 values are [2, n], in the internal frame."""

    rows: np.ndarray
    kappa: np.ndarray
    direction: np.ndarray  # 0 where kappa is
    e_ia: np.ndarray
    e_linear: np.ndarray | None

    @classmethod
    def read(cls, path: Path, frame: str) -> "Predictions":
        wanted: set[str] = {Predicted.ROW, Predicted.KAPPA, Predicted.ANGLE_RAD}
        wanted |= {*ellipticity_columns(Ellipticity.IA), *ellipticity_columns(Ellipticity.LINEAR)}
        with pq.ParquetFile(path) as file:
            names = [name for name in file.schema_arrow.names if name in wanted]
            table = file.read(names, use_threads=False)
        signs = np.array(frames.SIGNS[frame], float)[:, None]

        def ellipticity(name: Ellipticity) -> np.ndarray:
            return signs * [table[column].to_numpy() for column in ellipticity_columns(name)]

        kappa = table[Predicted.KAPPA].to_numpy()
        direction = frames.from_angle(table[Predicted.ANGLE_RAD].to_numpy().astype(np.float32))
        has_linear = set(ellipticity_columns(Ellipticity.LINEAR)) <= set(names)
        return cls(
            rows=table[Predicted.ROW].to_numpy().astype(np.int64),
            kappa=kappa,
            direction=frames.convert(direction, frame).T * (kappa > 0),
            e_ia=ellipticity(Ellipticity.IA),
            e_linear=ellipticity(Ellipticity.LINEAR) if has_linear else None,
        )

    def where(self, chosen: np.ndarray) -> "Predictions":
        fields: list[Any] = [None if each is None else each.compress(chosen, -1) for each in self]
        return Predictions(*fields)


class Peak(NamedTuple):
    """The densest spot of a survey tile."""

    density: float
    row: int


def _steps(share: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` equal steps from 0 to 1 each share is in."""
    return np.clip(share * count, 0, count - 1).astype(np.int64)


@dataclass(frozen=True)
class _Counter:
    """Adds up terms of some galaxies, for each bin."""

    bin: np.ndarray
    bins: int
    region: np.ndarray
    regions: int

    def by(self, step: np.ndarray, steps: int, *terms: np.ndarray | None) -> Iterator[np.ndarray]:
        """[bins, steps] for each term. The term None counts the galaxies."""
        place = self.bin * steps + step
        for term in terms:
            total = np.bincount(place, term, self.bins * steps)
            yield total.astype(float).reshape(self.bins, steps)

    def by_region(self, *terms: np.ndarray | None) -> Iterator[np.ndarray]:
        return self.by(self.region, self.regions, *terms)

    def improvement(self, score: np.ndarray) -> sums.Improvement:
        error = _steps((1 - score) / 2, ERROR_STEPS)
        return sums.Improvement(
            by_region=sums.Scores(*self.by_region(None, score)),
            by_error=sums.Scores(*self.by(error, ERROR_STEPS, None, score)),
        )


@dataclass(frozen=True)
class Summer:
    scene: Scene
    bins: Bins
    regions: FoldMap
    frame: str  # of the predictions

    @property
    def _catalog(self) -> Columns:
        return self.scene.targets.catalog

    @property
    def _shape_count(self) -> int:
        return int(self._catalog.census.shapes.sum())

    def _counter(self, rows: np.ndarray) -> _Counter:
        region = self.regions.region(self._catalog.take(Column.CELL, rows))
        regions = self.regions.folds * REGIONS_PER_FOLD
        return _Counter(self.bins.of(rows), self.bins.count, region, regions)

    def _by_chunk(self, rows: np.ndarray) -> list[np.ndarray]:
        """Compact sets of rows. A survey tile is a long beam, whose bounding box holds far more."""
        return np.split(rows, np.flatnonzero(np.diff(rows // self._catalog.chunk_rows)) + 1)

    def _radial_template(self, rows: np.ndarray) -> np.ndarray:
        """[2, n]: toward the neighbours. Nothing in it is learnt, so a wrong frame shows."""
        graph, tracers = self.scene.targets.graph, self.scene.tracers.catalog
        if Column.WIDE in graph:
            wide = graph.take(Column.WIDE, rows)
        else:
            wide = np.concatenate(
                [
                    wide_quadrupoles(self._catalog, some, RADIAL_REACH, tracers=tracers)
                    for some in self._by_chunk(rows)
                ]
            )
        scale = (KNOTS[1:-1] * (1 + wide[:, WIDE_COUNT])) ** -0.5
        return np.einsum("ncs,ns->cn", wide[:, WIDE_QUADRUPOLE], scale)

    def _templates(
        self, counter: _Counter, predicted: Predictions, weight: np.ndarray, e: np.ndarray
    ) -> sums.Templates:
        def products(p1: np.ndarray, p2: np.ndarray) -> sums.Products:
            product = weight * (p1 * e[0] + p2 * e[1])
            return sums.Products(*counter.by_region(weight * p1, weight * p2, product, product**2))

        ia1, ia2 = predicted.e_ia
        radial1, radial2 = self._radial_template(predicted.rows)
        zero = np.zeros(len(weight))
        return sums.Templates(
            ia=products(ia1, ia2),
            b_mode=products(-ia2, ia1),
            radial_e1=products(radial1, zero),
            radial_e2=products(zero, radial2),
            linear=None if predicted.e_linear is None else products(*predicted.e_linear),
        )

    def _pairs(self, predicted: Predictions, weight: np.ndarray, e: np.ndarray) -> sums.Pairs:
        stride = -(-self._shape_count // CORRELATION_SHAPES)
        sample = predicted.rows % stride == 0
        rows = predicted.rows[sample]
        positions = (self._catalog.take(Column.POSITION, some) for some in self._by_chunk(rows))
        rings = [correlation.annulus_sums(each, self.scene.tracers.catalog) for each in positions]
        count, q1, q2 = np.concatenate(rings).T * weight[sample]  # [rings, n] each
        counter = self._counter(rows)

        def by_ring(terms: np.ndarray) -> np.ndarray:
            return np.stack(list(counter.by_region(*terms)), axis=2)

        def radial(shape: np.ndarray) -> np.ndarray:
            return by_ring(q1 * shape[0, sample] + q2 * shape[1, sample])

        return sums.Pairs(by_ring(count), before=radial(e), after=radial(e - predicted.e_ia))

    def _observed(self, predicted: Predictions) -> sums.Observed:
        """From the predictions of galaxies that have shapes."""
        catalog, rows, kappa = self._catalog, predicted.rows, predicted.kappa
        counter = self._counter(rows)
        weight = catalog.take(Column.WEIGHT, rows).astype(float)
        e = catalog.take(Column.E, rows).T.astype(float, order="C")
        score = frames.agreement(predicted.direction, e)
        cos = (predicted.direction * e).sum(axis=0) / np.sqrt(e[0] ** 2 + e[1] ** 2)

        values = {"density": self.scene.targets.graph.take(Column.DENSITY, rows), "kappa": kappa}
        if catalog.space.sky:
            _, _, redshift = catalog.coordinates(rows).T
            values = {"redshift": redshift} | values
        steps, trends = {}, {}
        for name, value in values.items():
            low, high = LOG_RANGES[name]
            share = (np.log10(np.maximum(value, 1e-30)) - low) / (high - low)
            steps[name] = _steps(share, TREND_STEPS)
            terms = counter.by(steps[name], TREND_STEPS, None, value, score, score**2)
            trends[name] = sums.Trend(*terms)

        expected_cos = i1e(kappa) / i0e(kappa)
        calibration = weight, weight * cos, weight * expected_cos, (weight * cos) ** 2
        error = _steps((1 - score) / 2, CONFIDENCE_STEPS)
        return sums.Observed(
            improvement=counter.improvement(score),
            shapes=sums.ShapeSums(*counter.by_region(weight, *(weight * e))),
            templates=self._templates(counter, predicted, weight, e),
            trends=trends,
            calibration=sums.Calibration(*counter.by(steps["kappa"], TREND_STEPS, *calibration)),
            confidence=sums.Confidence(*counter.by(error, CONFIDENCE_STEPS, None, np.sqrt(kappa))),
            pairs=self._pairs(predicted, weight, e),
        )

    def _pure(self, predicted: Predictions) -> sums.Improvement:
        truth = self._catalog.take(Column.TRUTH, predicted.rows).T
        known = (truth[0] != 0) | (truth[1] != 0)
        score = frames.agreement(predicted.direction, truth)[known]
        return self._counter(predicted.rows[known]).improvement(score)

    def of_file(self, path: Path) -> tuple[sums.Sums, Peak]:
        predicted = Predictions.read(path, self.frame)
        rows, bin = predicted.rows, self.bins.of(predicted.rows)
        terms = np.ones(len(rows)), predicted.kappa, *frames.convert(predicted.e_ia.T, self.frame).T
        totals = sums.Totals(*(np.bincount(bin, term, self.bins.count) for term in terms))
        density = self.scene.targets.graph.take(Column.DENSITY, rows)
        observed = None
        if self._shape_count:
            has_shape = self._catalog.take(Column.WEIGHT, rows) > 0
            observed = self._observed(predicted.where(has_shape))
            density = np.where(has_shape, density, 0)  # the map should show observed shapes
        pure = self._pure(predicted) if Column.TRUTH in self._catalog else None
        peak = Peak(float(density.max()), int(rows[density.argmax()]))
        return sums.Sums(totals, observed, pure), peak
