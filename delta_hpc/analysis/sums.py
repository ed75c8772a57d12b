"""The one pass over the predictions: sums for each tile, which add up to every statistic."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from scipy.special import i0e, i1e

from delta_hpc.analysis.correlation import annulus_sums
from delta_hpc.analysis.patch import map_angles_rad, surroundings
from delta_hpc.catalog.columns import Columns
from delta_hpc.geometry import frames
from delta_hpc.graph.folds import REGIONS_PER_FOLD, FoldMap
from delta_hpc.graph.wide import KNOTS, wide_quadrupoles

ERROR_BINS = 360
# Fine logarithmic bins, merged into equal shares once every tile is counted.
FINE_BINS = 2000
LOG_RANGES = {"kappa": (-7.0, 3.0), "density": (-10.0, 8.0), "redshift": (-4.0, 1.4)}
CORRELATION_SHAPES = 2**20
RADIAL_REACH = 12.0  # Mpc/h

Sums = dict[str, np.ndarray]


def _binned(bins: np.ndarray, count: int, *terms: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(bins, term, count) for term in terms], axis=1)


@dataclass(frozen=True)
class TileReader:
    catalog: Columns
    graph: Columns
    regions: FoldMap
    frame: str
    shapes: int

    @property
    def region_count(self) -> int:
        return self.regions.folds * REGIONS_PER_FOLD

    def _compact(self, rows: np.ndarray) -> list[np.ndarray]:
        """Places in `rows`, by chunk: a tile is a long beam, whose bounding box holds far more."""
        places = np.arange(len(rows))
        return np.split(places, np.flatnonzero(np.diff(rows // self.catalog.chunk_rows)) + 1)

    def _radial_template(self, rows: np.ndarray) -> np.ndarray:
        """[2, n]: toward the neighbours. Nothing in it is learnt, so a wrong frame shows."""
        if "wide" in self.graph:
            wide = self.graph.take("wide", rows)
        else:
            parts = [
                wide_quadrupoles(self.catalog, rows[p], RADIAL_REACH) for p in self._compact(rows)
            ]
            wide = np.concatenate(parts)
        scale = (KNOTS[1:-1] * (1 + wide[:, 0])) ** -0.5
        return np.einsum("ncs,ns->cn", wide[:, 1:], scale)

    def _scores(self, name: str, rows: np.ndarray, region: np.ndarray, score: np.ndarray) -> Sums:
        groups = max(1, len(self.catalog.attrs["groups"]))
        group = (
            self.catalog.take("group", rows).astype(int) if "group" in self.catalog else 0 * rows
        )
        error_bin = np.minimum((1 - score) / 2 * ERROR_BINS, ERROR_BINS - 1).astype(int)
        axes = ("region", region, self.region_count), ("error", error_bin, ERROR_BINS)
        sums, ones = {}, np.ones(len(rows))
        for axis, bins, count in axes:
            flat = _binned(bins * groups + group, count * groups, ones, score)
            sums[f"{name} by {axis}"] = flat.reshape(count, groups, 2)
        return sums

    def _pair_sums(
        self,
        rows: np.ndarray,
        region: np.ndarray,
        weight: np.ndarray,
        e: np.ndarray,
        e_ia: np.ndarray,
    ) -> np.ndarray:
        """[regions, rings, 3]: the pairs' weight, and their radial e before and after."""
        sample = np.flatnonzero(rows % -(-self.shapes // CORRELATION_SHAPES) == 0)
        pieces = [
            annulus_sums(self.catalog, rows[sample[p]])
            for p in self._compact(rows[sample])
            if len(p)
        ]
        if not pieces:
            return np.zeros(1)
        count, q1, q2 = np.concatenate(pieces).T * weight[sample]
        before, after = (q1 * x[0, sample] + q2 * x[1, sample] for x in (e, e - e_ia))
        return np.stack(
            [_binned(region[sample], self.region_count, *t) for t in zip(count, before, after)],
            axis=1,
        )

    def _shape_sums(self, columns: dict[str, np.ndarray]) -> Sums:
        catalog, rows, region = self.catalog, columns["row"], columns["region"]
        weight, e = (
            catalog.take("weight", rows).astype(float),
            catalog.take("e", rows).T.astype(float, order="C"),
        )
        signs, radial = np.array(frames.SIGNS[self.frame])[:, None], self._radial_template(rows)
        predictors = {
            name: signs * np.stack([columns[f"e1_{name}"], columns[f"e2_{name}"]])
            for name in ("ia", "linear")
            if f"e1_{name}" in columns
        }
        e_ia = predictors["ia"]
        predictors |= {
            "b_mode": np.stack([-e_ia[1], e_ia[0]]),
            "radial_e1": radial * [[1], [0]],
            "radial_e2": radial * [[0], [1]],
        }
        sums = {"shapes": _binned(region, self.region_count, weight, *(weight * e))}
        for name, p in predictors.items():
            product = weight * (p[0] * e[0] + p[1] * e[1])
            sums[name] = _binned(region, self.region_count, *(weight * p), product, product**2)
        sums["pairs"] = self._pair_sums(rows, region, weight, e, e_ia)

        direction, kappa = columns["direction"].T, columns["kappa"]
        score, ones = frames.agreement(direction, e), np.ones(len(rows))
        sums |= self._scores("noisy", rows, region, score)
        cos = (direction[0] * e[0] + direction[1] * e[1]) / np.sqrt(e[0] ** 2 + e[1] ** 2)
        sums["confidence"] = _binned(
            np.minimum((1 - score) * 6, 11).astype(int), 12, ones, np.sqrt(kappa)
        )
        quantities = {
            "kappa": kappa,
            "density": self.graph.take("density", rows),
            "redshift": columns.get("redshift"),
        }
        for name, values in quantities.items():
            if values is not None:
                low, high = LOG_RANGES[name]
                place = (np.log10(np.maximum(values, 1e-30)) - low) / (high - low)
                bins = np.clip(place * FINE_BINS, 0, FINE_BINS - 1).astype(int)
                terms = [ones, values, score, score**2]
                if name == "kappa":
                    terms += [
                        weight,
                        weight * cos,
                        weight * i1e(kappa) / i0e(kappa),
                        (weight * cos) ** 2,
                    ]
                sums[f"by {name}"] = _binned(bins, FINE_BINS, *terms)
        return sums

    def _read(self, path: Path) -> dict[str, np.ndarray]:
        with pq.ParquetFile(path) as file:
            wanted = "row", "has_shape", "angle_rad", "kappa", "redshift"
            names = [
                n for n in file.schema_arrow.names if n in wanted or n.endswith(("_ia", "_linear"))
            ]
            table = file.read(names, use_threads=False)
        columns = {name: table[name].to_numpy() for name in names}
        columns["row"] = columns["row"].astype(np.int64)
        direction = frames.from_angle(columns.pop("angle_rad").astype(np.float32))
        columns["direction"] = (
            frames.convert(direction, self.frame) * (columns["kappa"] > 0)[:, None]
        )
        return columns

    def sums(self, path: Path) -> tuple[Sums, tuple[float, int]]:
        """Also the tile's highest density, with its row."""
        catalog, columns = self.catalog, self._read(path)
        rows, shaped, sums = columns["row"], columns["has_shape"], {}
        region = columns["region"] = self.regions.region(catalog.take("cell", rows))
        sums["all"] = np.array(
            [len(rows), *(columns[n].sum(dtype=float) for n in ("kappa", "e1_ia", "e2_ia"))]
        )
        if shaped.any():
            sums |= self._shape_sums({name: values[shaped] for name, values in columns.items()})
        if "truth" in catalog:
            truth = catalog.take("truth", rows)
            known = (truth[:, 0] != 0) | (truth[:, 1] != 0)
            score = frames.agreement(columns["direction"][known].T, truth[known].T)
            sums |= self._scores("pure", rows[known], region[known], score)
        density = self.graph.take("density", rows) * (shaped if self.shapes else 1)
        return sums, (float(density.max()), int(rows[density.argmax()]))

    def alignment_map(self, path: Path, centre: int) -> dict[str, Any]:
        catalog, columns = self.catalog, self._read(path)
        rows, offsets = surroundings(catalog, centre)
        rows, inside, places = np.intersect1d(rows, columns["row"], return_indices=True)
        panels = {"Observed": "e", "Predicted": None, "True": "truth"}
        angles = {
            title: map_angles_rad(
                catalog, catalog.take(name, rows) if name else columns["direction"][places]
            )
            for title, name in panels.items()
            if name is None or name in catalog
        }
        return {"offsets": offsets[inside].tolist(), "angles_rad": angles}
