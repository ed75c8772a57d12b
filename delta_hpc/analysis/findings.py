"""In words: what the model adds to the linear fit, and what `explain` found."""

from typing import Any

from delta_hpc.constants import scientific

BETTER_SIGMA = scientific(2.0)
_UNTRAINED = {
    "linear fit": "Training found nothing to add, so the model is only that fit.",
    "templates": "Training found nothing to add to the start: the model is a fit of the templates "
    "that ship with it.",
}


def model_lines(metrics: dict[str, Any]) -> list[str]:
    if metrics["signal_to_noise"] is None:
        return []
    line = f"The signal-to-noise is {metrics['signal_to_noise']:.1f}"
    if metrics["linear_signal_to_noise"] is None:
        return [f"{line}."]
    lines = [f"{line}, and that of a linear fit {metrics['linear_signal_to_noise']:.1f}."]
    sigma = metrics["gain_over_linear_sigma"]
    if sigma is not None and metrics["kept"] != "linear fit":
        gain = f"{metrics['gain_over_linear']:+.1f} ± {metrics['gain_over_linear_error']:.1f}"
        if abs(sigma) < BETTER_SIGMA:
            lines.append(f"The model is no better than that fit, within the error ({gain}).")
        else:
            better = "better" if sigma > 0 else "worse"
            lines.append(f"On the same galaxies the model is {better} than that fit ({gain}).")
    if metrics["kept"] in _UNTRAINED:
        lines.append(_UNTRAINED[metrics["kept"]])
    return lines


def property_lines(explanation: dict[str, Any]) -> list[str]:
    results = explanation["permutation"]
    if results is None:
        return ["There are too few shapes to tell which properties carry information."]
    return [
        f"{each['property']}: {'' if each['informative'] else 'not shown to be '}informative. "
        f"Shuffling it loses {each['mean']:.2f} ± {each['error']:.2f} "
        f"({explanation['lost_unit']})."
        for each in results
    ]
