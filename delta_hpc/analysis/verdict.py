"""The result in words, for the end of a run and the top of the report."""

from typing import Any

from delta_hpc.constants import scientific

DETECTED_SIGMA = scientific(5.0)
HINT_SIGMA = scientific(3.0)
NULL_SIGMA = scientific(4.0)


def headline(metrics: dict[str, Any]) -> str:
    sigma = metrics["detection_sigma"]
    if sigma is None:
        return "The catalog has no shapes, so these predictions cannot be tested on it."
    if sigma >= DETECTED_SIGMA:
        return f"Alignments are detected at {sigma:.1f} sigma."
    if sigma >= HINT_SIGMA:
        return f"There is a hint of alignments, at {sigma:.1f} sigma, but no detection."
    return f"No alignments are detected ({sigma:.1f} sigma)."


def warnings(metrics: dict[str, Any]) -> list[str]:
    if metrics["detection_sigma"] is None:
        return []
    found = []
    check = metrics["frame_check"]
    if better := check["fits_better"]:
        found.append(
            f"The shapes fit the frame {better['frame']} better than the declared "
            f"{check['declared']}: they look {better['change']}. The radial signal is "
            f"{check['e1_sigma']:+.1f} sigma in e1 and {check['e2_sigma']:+.1f} in e2. Nothing was "
            "flipped: check shape.frame, and run again."
        )
    if abs(metrics["b_mode_sigma"]) > NULL_SIGMA:
        found.append(
            f"The B-mode null test fails at {metrics['b_mode_sigma']:+.1f} sigma. "
            "Are the shapes' axes turned against the positions'?"
        )
    lensing = metrics["lensing_only_sigma"]
    if (
        lensing
        and metrics["detection_sigma"] >= HINT_SIGMA
        and lensing > metrics["detection_sigma"] / 3
    ):
        found.append(
            f"Lensing alone would reach {lensing:.1f} sigma: much of the signal may be lensing."
        )
    return found


def score_text(scores: dict[str, Any], name: str) -> str | None:
    if scores[f"{name}_improvement"] is None:
        return None
    low, high = scores[f"{name}_improvement_interval"]
    return f"{scores[f'{name}_improvement']:.2f}% ({low:.2f} to {high:.2f})"


def result_lines(metrics: dict[str, Any]) -> list[str]:
    lines = []
    if metrics.get("linear_detection_sigma") is not None:
        lines.append(f"A linear tidal fit reaches {metrics['linear_detection_sigma']:.1f} sigma.")
    for name, target in ("noisy", "observed"), ("pure", "true"):
        if text := score_text(metrics, name):
            lines.append(f"Improvement over a random guess, against the {target} angles: {text}.")
    if response := metrics["shear_response"]:
        lines.append(
            f"Cleaned shapes are in e1_clean and e2_clean (R_ia = {response['r_ia']:.4f}). "
            "Only the part that neighbours predict is removed, so some contamination remains."
        )
    else:
        lines.append(f"There are no cleaned shapes, because {metrics['not_cleaned']}.")
    return lines
