"""The estimators of the measure stage, from TreeCorr and from measureia, on a run's own points."""

import contextlib
import io
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow.parquet as pq

from delta_hpc.geometry.space import ra_dec_deg
from delta_hpc.workflow.run import Run

PI_STEPS, MU_STEPS = 6, 10  # on each side of 0


class Points(NamedTuple):
    position: np.ndarray  # [n, 3] in Mpc/h
    weight: np.ndarray
    e: np.ndarray | None = None  # [n] complex, north-east

    def where(self, chosen):
        return Points(*(None if each is None else each[chosen] for each in self))


def points_of(config):
    """The shapes, galaxies, randoms and probes of a run on the sky."""

    def read(store, weight, with_shapes=False):
        rows = np.arange(store.rows)
        return Points(
            store.take("position", rows),
            store.take(weight, rows).astype(float) if weight in store else np.ones(len(rows)),
            store.take("e", rows) @ [1, 1j] if with_shapes else None,
        )

    run = Run(config)
    shapes = read(run.store("ingest"), "weight", with_shapes=True)
    others = run.store("ingest"), run.randoms(), run.randoms(spare=True)
    return shapes.where(shapes.weight > 0), *(read(store, "tracer_weight") for store in others)


def ours(config, statistic, shapes="observed", bin="all"):
    """Its columns in correlations.parquet."""
    wanted = [("bin", "=", bin), ("shapes", "=", shapes), ("statistic", "=", statistic)]
    table = pq.read_table(config.output / "measurements/correlations.parquet", filters=wanted)
    return {name: table[name].to_numpy() for name in table.column_names}


def _catalog(points):
    import treecorr

    ra, dec = ra_dec_deg(points.position)
    # TreeCorr's frame is west-north, which negates both components.
    shear = {} if points.e is None else {"g1": -points.e.real, "g2": -points.e.imag}
    distance = np.linalg.norm(points.position, axis=1)
    return treecorr.Catalog(
        ra=ra, dec=dec, r=distance, w=points.weight, ra_units="deg", dec_units="deg", **shear
    )


def _treecorr_sums(tracers, first, edges, pi_edges, threads, slop):
    """[3, rings, cells of Pi]: the weight of the pairs, and that times e_+ and e_x.

    The tracers' weights are taken as shares of their total. `edges` must be evenly spaced in log.
    """
    import treecorr

    kind = treecorr.NNCorrelation if first.e is None else treecorr.NGCorrelation
    catalogs, cells = (_catalog(tracers), _catalog(first)), []
    for low, high in pairwise(pi_edges):
        bins = {"min_sep": edges[0], "max_sep": edges[-1], "nbins": len(edges) - 1}
        pairs = kind(**bins, min_rpar=low, max_rpar=high, bin_slop=slop, angle_slop=min(slop, 0.1))
        pairs.process(*catalogs, metric="Rperp", num_threads=threads)
        # It counts a tangential shear as positive.
        means = (0.0, 0.0) if first.e is None else (-pairs.xi, -pairs.xi_im)
        cells.append([pairs.weight, *(mean * pairs.weight for mean in means)])
    return np.stack(cells, axis=-1) / tracers.weight.sum()


def _excess(first, galaxies, randoms, edges, pi_max, steps, threads, slop):
    """The excess [3, rings, steps] and the expected weight, with both signs of Pi together."""
    pi_edges = np.linspace(-pi_max, pi_max, 2 * steps + 1) if steps > 1 else [-pi_max, pi_max]
    sums = [
        _treecorr_sums(each, first, edges, pi_edges, threads, slop) for each in (galaxies, randoms)
    ]
    if steps > 1:
        sums = [each[..., steps:] + each[..., :steps][..., ::-1] for each in sums]
    return sums[0] - sums[1], sums[1][0]


def treecorr_shapes(shapes, galaxies, randoms, edges, pi_max, steps=PI_STEPS, threads=1, slop=0):
    """w_g+ and w_gx."""
    excess, expected = _excess(shapes, galaxies, randoms, edges, pi_max, steps, threads, slop)
    return 2 * pi_max * (excess[1:] / expected).mean(axis=-1)


def treecorr_clustering(first, probes, galaxies, randoms, edges, pi_max):
    """w_gg. The weights of `first` and of `probes` must already be on one scale."""
    arguments = galaxies, randoms, edges, pi_max, PI_STEPS, 1, 0
    (excess, _), (of_probes, expected) = _excess(first, *arguments), _excess(probes, *arguments)
    return 2 * pi_max * ((excess[0] - of_probes[0]) / expected).mean(axis=-1)


def _measureia_sample(tracers, first):
    """measureia takes redshifts, so distances are turned into those of its cosmology."""
    import pyccl

    cosmology = pyccl.Cosmology(Omega_c=0.25, Omega_b=0.05, h=0.7, sigma8=0.8, n_s=1)
    sample = {}
    for suffix, points in ("", tracers), ("_shape_sample", first):
        a = cosmology.scale_factor_of_chi(np.linalg.norm(points.position, axis=1) / 0.7)
        ra, dec = ra_dec_deg(points.position)
        columns = {"RA": ra, "DEC": dec, "Redshift": 1 / a - 1, "weight": points.weight}
        sample |= {name + suffix: values for name, values in columns.items()}
    return sample, cosmology


def _folded(file, statistic, galaxies, randoms, pi_max):
    """From measureia's counts, with both signs of Pi joined before the division."""
    counts = file["multipoles" if statistic == "xi_22" else "w"]

    def joined(name, points):
        low, high = np.split(counts[name][:] / points.weight.sum(), 2, axis=1)
        return low[:, ::-1] + high

    excess = joined("xi_g_plus/all_SplusD", galaxies) - joined("xi_g_plus/all_SplusR", randoms)
    xi = excess / joined("xi_gg/all_SR", randoms)
    mu = (np.arange(MU_STEPS) + 0.5) / MU_STEPS
    return np.mean(xi * (5 / 8 * (1 - mu**2) if statistic == "xi_22" else 2 * pi_max), axis=1)


def measureia(statistic, first, galaxies, first_randoms, randoms, edges, pi_max, processes=1):
    """`w_g+`, `xi_22` or `w_gg`, by measureia's own estimator for galaxies, and then `_folded`.

    With the shapes as their own `first_randoms`, it divides by S R, as the measure stage does.
    """
    from measureia import MeasureIALightcone

    data, cosmology = _measureia_sample(galaxies, first)
    e = np.zeros(len(first.weight)) if first.e is None else first.e
    data |= {"e1": -e.real, "e2": -e.imag}
    steps = MU_STEPS if statistic == "xi_22" else PI_STEPS
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder) / "out.hdf5"
        peer = MeasureIALightcone(
            data,
            _measureia_sample(randoms, first_randoms)[0],
            str(path),
            [edges[0], edges[-1]],
            len(edges) - 1,
            2 * steps,
            pi_max,
            num_nodes=processes,
        )
        method = peer.measure_xi_multipoles if statistic == "xi_22" else peer.measure_xi_w
        kind = "gg" if statistic == "w_gg" else "g+"
        method(
            "galaxies", "all", kind, cosmology=cosmology, over_h=True, temp_file_path=f"{folder}/"
        )
        group = {"w_g+": "w_g_plus", "xi_22": "multipoles_g_plus", "w_gg": "w_gg"}[statistic]
        with h5py.File(path) as file:
            own = file[group]["all"][:]
            if statistic == "w_gg":
                return own, None
            return own, _folded(file, statistic, galaxies, randoms, pi_max)
