"""`delta-hpc run` with default settings on a box: its accuracy, and its time in baseline steps."""

import argparse
import json
import shutil
from pathlib import Path

import baseline
from harness import box_config, delta, heading, make_box, row, stage_seconds

PAPER_GALAXIES = 1_140_000

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("settings", nargs="*", help="overrides, such as model.kind=paper")
    parser.add_argument("--maker", help="a script that makes the box, instead of our own mock")
    parser.add_argument("--side", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scenarios", nargs="+", default=["low", "medium", "high"])
    parser.add_argument("--untimed", action="store_true", help="skip the baseline")
    args = parser.parse_intermixed_args()
    catalog = make_box(args.work, args.side, args.maker, args.seed)
    step_s = float("nan") if args.untimed else baseline.measured(catalog) * PAPER_GALAXIES / 133_000
    print(f"A baseline step on {PAPER_GALAXIES:,} galaxies takes {step_s:.1f} s.")
    heading(
        "Scenario",
        "Noisy",
        "Pure",
        "Centrals",
        "Satellites",
        "Removed",
        "Seconds",
        "Baseline steps",
        "Evaluate and report",
        "Checkpoints",
    )
    for scenario in args.scenarios:
        config = box_config(
            catalog.parent / "-".join([scenario, *args.settings]),
            catalog,
            args.side,
            f"phi_{scenario}",
        )
        shutil.rmtree(output := config.with_name("run"), ignore_errors=True)
        seconds = delta("run", config, *args.settings).seconds
        metrics, fits = (
            json.loads((output / "metrics.json").read_text()),
            json.loads((output / "models/models.json").read_text())["fits"],
        )
        row(
            scenario,
            metrics["noisy_improvement"],
            *(scores["pure_improvement"] for scores in (metrics, *metrics["groups"].values())),
            f"{metrics['removed_fraction'] or 0:.0%}",
            seconds,
            seconds / step_s,
            f"{sum(stage_seconds(output, f) for f in ('evaluation', 'figures')) / seconds:.0%}",
            f"{sum(fit['checkpoint_s'] for fit in fits) / stage_seconds(output, 'models'):.2%}",
        )
