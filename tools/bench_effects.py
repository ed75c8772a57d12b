"""What each observational effect costs in accuracy on the light cone, beside a box."""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import heading, row

from delta_hpc import console, load_config, pipeline
from delta_hpc.cluster import resources
from delta_hpc.mocks.settings import NO_EFFECTS, Box, Survey
from delta_hpc.mocks.write import write_mock

EFFECTS = {
    "a periodic box": None,
    "light cone, no effect": {},
    "20% of the sky masked": {"masked": 0.2},
    "stripes of 10%": {"stripe_amplitude": 0.1},
    "35% blue galaxies": {"blue_share": 0.35},
    "density falling to 37%": {"falloff_redshift": 0.4},
    "redshift-space distortions": {"velocities": 1},
    "redshift errors of 1e-4": {"redshift_error": 1e-4},
    "redshift errors of 1e-3 (grism)": {"redshift_error": 1e-3},
    "astrometry of 0.3 arcsec, 10 more shapes a galaxy": {
        "astrometry_arcsec": 0.3,
        "extra_shapes": 10,
    },
    "lensing shear of 0.02": {"shear": 0.02},
    "the same, with a magnification slope of 1": {"shear": 0.02, "magnification_slope": 1},
    "stripes of 10%, and a PSF pattern of 0.02": {"stripe_amplitude": 0.1, "psf_e1": 0.02},
    "additive bias of 0.05": {"bias_e1": 0.05},
    "all, at the mock's defaults": {name: Survey.model_fields[name].default for name in NO_EFFECTS},
}


def score(work, seed, name):
    folder = work / f"effect-{list(EFFECTS).index(name)}-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    # The box is one period of the light cone's density field, and holds as many galaxies.
    mock = (
        Box(side=512, seed=seed)
        if EFFECTS[name] is None
        else Survey(**NO_EFFECTS | EFFECTS[name], ra_width_deg=29, seed=seed)
    )
    config = load_config(write_mock(mock, folder), ["compute.processes=1"])
    config.catalog.magnification_slope = None  # the lensing response is not needed
    pipeline.train(config)
    metrics = pipeline.evaluate(config)
    scores = (each["pure_improvement"] for each in (metrics, *metrics["groups"].values()))
    return name, f"{metrics['galaxies']:,}", *scores, metrics["detection_sigma"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=len(EFFECTS), help="only so many cases")
    args = parser.parse_args()
    heading("Case", "Galaxies", "Pure improvement", "Centrals", "Satellites", "Sigma")
    with ProcessPoolExecutor(resources.cores(), get_context("spawn"), console.quiet) as pool:
        for cells in pool.map(partial(score, args.work, args.seed), list(EFFECTS)[: args.first]):
            row(*cells)
