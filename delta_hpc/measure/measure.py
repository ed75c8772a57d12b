"""The measure stage: count the pairs, and turn the counts into results and files."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from delta_hpc.cluster.ranks import World
from delta_hpc.config import Config, Measure
from delta_hpc.constants import scientific
from delta_hpc.geometry.distances import (
    MAX_REDSHIFT,
    comoving_distance,
    distance_table,
    redshift_at,
)
from delta_hpc.graph.wide import grid_kernel
from delta_hpc.measure import export, scales, tasks
from delta_hpc.measure.counting import TASK_ROWS, Counter, Counts, slab_edges
from delta_hpc.measure.depths import Depths
from delta_hpc.measure.estimators import estimate
from delta_hpc.measure.power import Parameters
from delta_hpc.measure.regions import Regions, suitable_count
from delta_hpc.measure.results import Fitter, Result
from delta_hpc.measure.samples import Samples
from delta_hpc.measure.stored import ABOUT, FITS, MEASUREMENTS_FORMAT
from delta_hpc.measure.theory import C1_RHO_CRIT
from delta_hpc.ops.pair_grid import PairGrid

MEASURE_REVISION = scientific(1)
STEPS_OF_N_OF_Z = scientific(50)  # about so many, over the middle 98% of the galaxies
_TRACERS_BYTES = 2 * 10**8  # a batch of tracers as it is sorted, and the kernel's room for it
_CELL_BYTES = 64  # the arrays that hold one cell of one first point


def task_bytes(grid: PairGrid) -> int:
    return _TRACERS_BYTES + TASK_ROWS * grid.cells * _CELL_BYTES


@dataclass(frozen=True)
class Measurement:
    config: Config
    samples: Samples
    depths: Depths

    @classmethod
    def prepare(cls, config: Config, samples: Samples, world: World) -> "Measurement":
        return cls(config, samples, Depths(**world.once(lambda: asdict(Depths.of(samples)))))

    @property
    def settings(self) -> Measure:
        return self.config.measure or Measure()

    @cached_property
    def grid(self) -> PairGrid:
        return scales.pair_grid(self.settings, self.samples.catalog, self.depths)

    @cached_property
    def _distances(self) -> np.ndarray:
        cosmology = self.config.cosmology
        return distance_table(cosmology if isinstance(cosmology, str) else cosmology.omega_m)

    def _edges_of_bins(self) -> np.ndarray:
        """The distances of those in redshift."""
        if not (column := self.config.catalog.position.redshift):
            return np.empty(0)
        names = "redshift", column.lower()
        edges = [z for name, own in self.config.bins.items() if name.lower() in names for z in own]
        return comoving_distance(np.clip(edges, 0, MAX_REDSHIFT), self._distances)

    def counter(self, device: str = "cpu") -> Counter:
        catalog, grid = self.samples.catalog, self.grid
        middle = float(self.depths.quantile(0.5))
        count = self.settings.regions or suitable_count(catalog, middle, grid.edges[-1])
        slabs = slab_edges(self.depths, self._edges_of_bins())
        regions = Regions(catalog, count)
        return Counter(self.samples, self.depths, grid, regions, slabs, grid_kernel(device))

    def _why_no_shear(self) -> str | None:
        convention = self.samples.catalog.attributes.shape
        if convention is None or not self.samples.has_shapes:
            return "the catalog has no shapes"
        if convention.angles_only:
            return "angles alone do not say how elliptical the galaxies are"
        if convention.kind is None:
            return "shape.kind does not say whether the shapes are shears or distortions"
        return None

    def results(self, counter: Counter, counts: Counts) -> list[Result]:
        fitter = Fitter(self.settings, Parameters.of(self.config), self._why_no_shear())
        results = []
        for description, bins in self.samples.selections():
            measured = estimate(counts, bins, counter)
            redshift = self.settings.redshift
            if measured and self.grid.sky:
                redshift = float(redshift_at(np.array(measured.distance), self._distances))
            results.append(fitter.result(description, measured, redshift))
        return results

    def _n_of_z(self, counts: Counts) -> dict[str, Any]:
        """Weighted densities in redshift, each with an integral of 1. A box has none."""
        shapes = {
            description["name"]: counts.shapes_in_steps[bins].sum(axis=(0, 2))
            for description, bins in self.samples.selections()
        }
        if not self.grid.sky:
            return {"redshift": None, "galaxies": None, "bins": dict.fromkeys(shapes)}
        edges = self.depths.edges
        near, far = edges.searchsorted(self.depths.quantile(np.array([0.01, 0.99])))
        first = int(np.flatnonzero(self.depths.galaxies)[0])
        starts = np.arange(first, len(edges) - 1, max(1, (far - near) // STEPS_OF_N_OF_Z))
        redshift = redshift_at(edges[[*starts, -1]], self._distances)

        def density(weights: Any) -> list[float]:
            in_steps = np.add.reduceat(weights, starts)
            return (in_steps / (in_steps.sum() or 1) / np.diff(redshift)).tolist()

        return {
            "redshift": ((redshift[1:] + redshift[:-1]) / 2).tolist(),
            "galaxies": density(self.depths.galaxies),
            "bins": {name: density(weights) for name, weights in shapes.items()},
        }

    def _about(self, counts: Counts, of_all: Result) -> dict[str, Any]:
        settings, catalogs = self.settings, self.config.galaxy_catalogs.values()
        return {
            "selection": self.samples.selection,
            "stand_ins": sum(each.position.sky and not each.randoms for each in catalogs),
            "rp_edges": self.grid.edges.tolist(),
            "pi_max": self.grid.pi_max,
            "fit_range": scales.fitted_range(settings, self.grid.edges),
            "regions": counts.shape_totals.shape[1],
            "cosmology": asdict(Parameters.of(self.config)),
            "c1_rho_crit": C1_RHO_CRIT,
            "redshift_space": self.grid.sky
            if settings.redshift_space is None
            else settings.redshift_space,
            "pair_dispersion_km_s": of_all.fit["pair_dispersion_km_s"] or 0.0,
            "n_of_z": self._n_of_z(counts),
        }

    def write(self, counter: Counter, folder: Path) -> None:
        """Every file of the stage, from the tasks' files in `folder`, which then go."""
        counts = tasks.add_up(counter, folder)
        results = self.results(counter, counts)
        about = self._about(counts, results[0])
        export.write_tables(folder, results, self.grid.edges)
        export.write_sacc(folder, results, about)
        MEASUREMENTS_FORMAT.write(folder / FITS, {each.name: each.fit for each in results})
        MEASUREMENTS_FORMAT.write(folder / ABOUT, about)
        tasks.remove_tasks(folder)
