"""The statistical checks on mocks, at full size, with default settings."""

import argparse
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from harness import heading, row
from null_cases import box_run, leaked_bias, strip

from delta_hpc import console, load_config, pipeline
from delta_hpc.cluster import resources
from delta_hpc.mocks.box import make_box
from delta_hpc.mocks.settings import NO_EFFECTS, Box, Survey
from delta_hpc.mocks.write import write_mock


def one_box(work, settings, seed):
    box, folder = Box(**settings, seed=seed), work / f"{settings['side']}-{seed}"
    metrics = box_run(folder, make_box(box), box.side)[1]
    shutil.rmtree(folder)
    return metrics


def one_empty_survey(work, seed):
    """Shapes with wide tails, in a footprint with holes and stripes, but no lensing."""
    effects = {"shear": 0, "magnification_slope": 0, "extra_shapes": 0, "randoms": 0}
    footprint = {"ra_width_deg": 20, "dec_min_deg": 0, "dec_max_deg": 15, "redshift_max": 0.2}
    survey = Survey(**effects, **footprint, scenario="none", seed=seed)
    config = load_config(write_mock(survey, work / str(seed)), ["compute.processes=1"])
    pipeline.train(config)
    metrics = pipeline.evaluate(config)
    shutil.rmtree(work / str(seed))
    return metrics


def spread_of(runs, key):
    values = np.array([metrics[key] or 0 for metrics in runs])
    return f"mean {values.mean():+.2f}, spread {values.std(ddof=1):.2f}, largest {values.max():.1f}"


def no_alignments(work, each):
    runs = list(each(partial(one_empty_survey, work), range(100, 200)))
    keys = "detection_sigma", "signal_to_noise", "gain_over_linear_sigma"
    spreads = "; ".join(f"{key}: {spread_of(runs, key)}" for key in keys)
    return f"{runs[0]['with_shape']:,} shapes. {spreads}"


def tenths_that_agree(metrics):
    """Of kappa, within 3 errors or 10%."""
    observed, predicted, error = (
        np.array(metrics["trends"]["kappa"][name])
        for name in ("observed_cos", "predicted_cos", "cos_error")
    )
    return abs(observed - predicted) <= np.maximum(3 * error, 0.1 * predicted)


def against_linear(runs):
    ours, linear, detection = (
        np.array([metrics[key] for metrics in runs])
        for key in ("signal_to_noise", "linear_signal_to_noise", "detection_sigma")
    )
    agree = np.concatenate([tenths_that_agree(metrics) for metrics in runs])
    return (
        f"detection {detection.mean():.1f}, signal-to-noise {ours.mean():.1f}, against the linear "
        f"fit's {linear.mean():.1f} (worst ratio {min(ours / linear):.2f}); "
        f"{agree.sum()} of {len(agree)} tenths of kappa agree"
    )


def weak_alignments(work, each):
    settings = {"side": 794, "density": 3e-4, "scenario": "low"}  # 150,000 galaxies
    return against_linear(list(each(partial(one_box, work, settings), range(200, 210))))


def densities(work, each):
    results = []
    for density, side in (8e-5, 1080), (2.3e-3, 350), (8e-2, 108):  # 100,000 galaxies each
        settings = {"side": side, "density": density, "scenario": "medium"}
        runs = list(each(partial(one_box, work, settings), range(300, 302)))
        results.append(f"{density:g}: {against_linear(runs)}")
    return ". ".join(results)


def one_bias(work, case):
    shape, bias = case
    side = 400 if shape == "box" else 800
    box = make_box(Box(side=side, scenario="none", bias_e1=bias))
    return box_run(
        work / f"{shape}-{bias}", *((box, side) if shape == "box" else (strip(box, side),))
    )


def additive_bias(work, each):
    runs = list(
        each(partial(one_bias, work), [(s, b) for s in ("box", "strip") for b in (0.05, 0)])
    )
    return "; ".join(
        f"{shape}: {metrics['detection_sigma']:+.1f} sigma, "
        f"mean prediction {metrics['mean_e_ia'][0] / 0.05:+.2%} "
        f"of it, {leaked_bias(config, unbiased, 0.05):+.2%} due to it"
        for shape, (config, metrics), (unbiased, _) in zip(("box", "strip"), runs[::2], runs[1::2])
    )


def only_lensing(work, each):
    survey = Survey(**NO_EFFECTS | {"shear": 0.02}, scenario="none", ra_width_deg=30.5)
    metrics = pipeline.run(load_config(write_mock(survey, work)))
    return (
        f"{metrics['galaxies']:,} galaxies: {metrics['detection_sigma']:+.1f} sigma; "
        f"the report expects {metrics['lensing_only_sigma']:.2f}"
    )


def high_box(work, each):
    metrics = pipeline.run(load_config(write_mock(Box(side=500), work)))
    kappa, agree = metrics["trends"]["kappa"], tenths_that_agree(metrics)
    ratios = np.divide(kappa["observed_cos"], kappa["predicted_cos"])
    return (
        f"{metrics['detection_sigma']:.0f} sigma; "
        f"{agree.sum()} of {len(agree)} tenths of kappa within 3 errors or 10% "
        f"(observed / predicted: {ratios.round(2).tolist()}); "
        f"{metrics['removed_fraction']:.0%} of the alignment removed"
    )


def permutation(work, each):
    config = load_config(write_mock(Box(side=450), work), ["catalog.properties=[is_satellite]"])
    pipeline.train(config)
    pipeline.explain(config)
    results = json.loads((config.output / "explanation/explanation.json").read_text())[
        "permutation"
    ]
    return "; ".join(f"{r['property']}: {r['mean']:+.2f} ± {r['error']:.2f}" for r in results)


CASES = {
    case.__name__: case
    for case in (
        no_alignments,
        additive_bias,
        only_lensing,
        high_box,
        weak_alignments,
        densities,
        permutation,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    args = parser.parse_args()
    console.quiet()
    heading("Case", "Result")
    with ProcessPoolExecutor(resources.cores(), get_context("spawn"), console.quiet) as pool:
        for name in args.cases:
            shutil.rmtree(args.work / name, ignore_errors=True)
            row(name.replace("_", " "), CASES[name](args.work / name, pool.map))
