"""What ingest found, in words, for the end of a command and for the report."""

from typing import Any

# A commented-out row is someone's choice. This many are more likely IDs that begin with #.
_MANY_COMMENTED = 0.01
COMMENTED = "line begins with #"


def counted(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in counts.items() if count)


def _titled(title: str, counts: dict[str, int]) -> list[str]:
    return [f"{title} ({counted(counts)})."] if counted(counts) else []


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"


def _skipped_lines(title: str, skipped: dict[str, Any]) -> list[str]:
    reasons = [
        f"{reason}: {found['files']:,}, such as {', '.join(found['examples'])}"
        for reason, found in skipped.items()
    ]
    return [f"{title} ({'; '.join(reasons)})."] if reasons else []


def _match_lines(ingested: dict[str, Any]) -> list[str]:
    galaxies, match = ingested["galaxies"], ingested["match"]
    line = (
        f"{match['matched'] / galaxies:.1%} of the galaxies matched one of "
        f"{match['shapes_read']:,} shape rows in {_files(ingested['shape_files'])}."
    )
    if "matched_by_chance" in match:
        line += (
            f" The median separation is {match['median_separation_arcsec']:.2f} arcsec, and a "
            f"shifted copy matches {match['matched_by_chance'] / galaxies:.2%}."
        )
    return [
        line,
        *_titled("Shape rows dropped", match["shapes_dropped"]),
        *_skipped_lines("Shape files skipped", ingested.get("skipped_shape_files", {})),
    ]


def data_lines(ingested: dict[str, Any]) -> list[str]:
    first = (
        f"{ingested['galaxies']:,} galaxies kept of {ingested['read']:,} rows in "
        f"{_files(ingested['files'])}; {ingested['with_shape']:,} have shapes"
    )
    effective = ingested.get("effective_shapes")
    if effective is not None and round(effective) != ingested["with_shape"]:
        first += f", and by their weights the effective number is {effective:,.0f}"
    also = {
        "empty files": ingested["empty_files"],
        "rows without an ID": ingested["missing_ids"],
        "galaxies at the position of another": ingested.get("repeated_positions", 0),
    }
    lines = [
        f"{first}.",
        *_skipped_lines("Files skipped", ingested.get("skipped_files", {})),
        *_titled("Dropped", ingested["dropped"]),
        *_titled("Kept without a shape", ingested["no_shape"]),
        *_titled("Missing property values, replaced by the mean", ingested["missing_properties"]),
        *_titled("Also", also),
    ]
    if converted := ingested.get("converted_units"):
        listed = ", ".join(f"{column} from {unit}" for column, unit in converted.items())
        lines.append(f"Converted to degrees or Mpc/h: {listed}.")
    if viewed := ingested.get("viewed_columns"):
        lines.append(
            f"The box is seen along {viewed[2]}: x, y and z in the results are {', '.join(viewed)}."
        )
    return lines + _match_lines(ingested) if ingested["match"] else lines


def data_warnings(ingested: dict[str, Any]) -> list[str]:
    """Faults of the input that put every result in doubt. They stand under the verdict."""
    warnings = []
    peak = ingested.get("redshift_peak")
    if peak and peak["absent"]:
        warnings.append(
            "The redshifts look photometric: galaxies that are close on the sky show no peak in "
            f"their redshift difference (a contrast of {peak['contrast']:.2f} ± "
            f"{peak['error']:.2f}, where 1 is none). Such redshifts cannot place a galaxy among "
            "its neighbours, so alignments are missed or come out too weak. Give "
            "spectroscopic ones."
        )
    if doubt := ingested.get("doubt_about_units"):
        warnings.append(doubt)
    commented = ingested["dropped"].get(COMMENTED, 0)
    if commented > _MANY_COMMENTED * ingested["read"]:
        warnings.append(
            f"{commented:,} rows were skipped as comments, because their lines begin with #. If "
            "they are galaxies, put their first field in quotes."
        )
    match = ingested["match"] or {}
    if match.get("matched_by_chance", 0) > match.get("matched", 0) / 2:
        warnings.append("Chance explains most matches. Check the positions and the radius.")
    return warnings
