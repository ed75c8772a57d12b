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
    box = Box(**settings, seed=seed)
    metrics = box_run(work / str(seed), make_box(box), box.side)[1]
    shutil.rmtree(work / str(seed))
    return metrics["detection_sigma"], metrics["linear_detection_sigma"]


def no_alignments(work, each):
    sigmas = np.array(
        list(each(partial(one_box, work, {"side": 220, "scenario": "none"}), range(100, 140)))
    )[:, 0]
    return f"spread {sigmas.std(ddof=1):.2f}, mean {sigmas.mean():+.2f}, largest {sigmas.max():.1f}"


def weak_alignments(work, each):
    settings = {"side": 794, "density": 3e-4, "scenario": "low"}  # 150,000 galaxies
    network, linear = np.array(list(each(partial(one_box, work, settings), range(200, 210)))).T
    return (
        f"{network.mean():.1f} sigma, {np.mean(network / linear):.0%} of the linear fit's; "
        f"worst {min(network / linear):.0%}"
    )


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
    observed, predicted, error = (
        np.array(metrics["trends"]["kappa"][n])
        for n in ("observed_cos", "predicted_cos", "cos_error")
    )
    agree = abs(observed - predicted) <= np.maximum(2 * error, 0.1 * predicted)
    return (
        f"{metrics['detection_sigma']:.0f} sigma; "
        f"{agree.sum()} of {len(agree)} tenths of kappa within 2 errors or 10% "
        f"(observed / predicted: {(observed / predicted).round(2).tolist()}); "
        f"{metrics['removed_fraction']:.0%} of the alignment removed"
    )


def permutation(work, each):
    config = load_config(write_mock(Box(side=450), work), ["catalog.properties=[is_satellite]"])
    pipeline.train(config)
    pipeline.explain(config)
    results = json.loads((config.output / "explanation/explanation.json").read_text())[
        "permutation"
    ]
    return "; ".join(
        f"{r['property']}: {r['mean']:+.2f} ± {r['error']:.2f} points" for r in results
    )


CASES = {
    case.__name__: case
    for case in (
        no_alignments,
        additive_bias,
        only_lensing,
        high_box,
        weak_alignments,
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
