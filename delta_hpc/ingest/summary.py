"""What ingest found, in words, for the end of a command and for the report."""

from typing import Any


def counted(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in counts.items() if count)


def data_lines(ingested: dict[str, Any]) -> list[str]:
    galaxies, match = ingested["galaxies"], ingested["match"]
    lines = [
        f"{galaxies:,} galaxies kept of {ingested['read']:,} rows; "
        f"{ingested['with_shape']:,} have shapes."
    ]
    for title, counts in (
        ("Dropped", ingested["dropped"]),
        ("Kept without a shape", ingested["no_shape"]),
        ("Missing property values, replaced by the mean", ingested["missing_properties"]),
        (
            "Also",
            {"empty files": ingested["empty_files"], "rows without an ID": ingested["missing_ids"]},
        ),
    ):
        if counted(counts):
            lines.append(f"{title} ({counted(counts)}).")
    if match:
        lines.append(
            f"{match['matched'] / galaxies:.1%} of the galaxies matched one of "
            f"{match['shapes_read']:,} shape rows."
        )
    if match and "matched_by_chance" in match:
        lines[-1] += (
            f" The median separation is {match['median_separation_arcsec']:.2f} arcsec, and a "
            f"shifted copy matches {match['matched_by_chance'] / galaxies:.2%}."
        )
    return lines


def data_warnings(ingested: dict[str, Any]) -> list[str]:
    """Faults of the input that put every result in doubt. They stand under the verdict."""
    match = ingested["match"] or {}
    if match.get("matched_by_chance", 0) > match.get("matched", 0) / 2:
        return ["Chance explains most matches. Check the positions and the radius."]
    return []
