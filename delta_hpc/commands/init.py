"""`delta-hpc init`: a commented config for some files."""

import glob
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from delta_hpc.config import absolute_pattern
from delta_hpc.errors import InputError
from delta_hpc.ingest import readers
from delta_hpc.ingest.cuts import Cut
from delta_hpc.ingest.locate import find_files, hats_properties
from delta_hpc.ingest.presets import presets

_GUESSES = {
    "id": ["id", "targetid", "object_id", "objectid", "galaxy_id", "name"],
    "ra": ["ra", "right_ascension", "raj2000", "ra_deg", "coord_ra", "ra_gal"],
    "dec": ["dec", "declination", "decj2000", "dej2000", "dec_deg", "coord_dec", "dec_gal"],
    "redshift": ["redshift", "z", "zspec", "z_spec", "spe_z"],
    "e1": ["e1", "e_1", "g1", "eps1", "ellipticity_1"],
    "e2": ["e2", "e_2", "g2", "eps2", "ellipticity_2"],
    "angle": ["pa", "posang", "position_angle", "phi", "angle", "theta"],
    "weight": ["shape_weight", "w"],
}
_FRAME_NOTE = (
    "REQUIRED: west-north, east-north, north-east or south-east (x-y in a box); never guessed"
)


def _text(value: Any) -> str:
    """A YAML scalar on one line, whatever it holds."""
    plain = isinstance(value, str) and re.fullmatch(r"[\w/][\w/*.-]*", value, re.ASCII)
    return (
        value if plain and yaml.safe_load(value) == value else json.dumps(value, ensure_ascii=False)
    )


def _pattern(files: list[Path]) -> list[str]:
    """One pattern if it matches exactly these files; otherwise each of them."""
    if len(files) > 3:
        parts = zip(*(glob.escape(str(path)).split("/") for path in files))
        pattern = "/".join(p[0] if len(set(p)) == 1 else re.sub(r"\d+", "*", p[0]) for p in parts)
        if sorted(glob.glob(pattern)) == sorted(map(str, files)):
            return [pattern]
    return [glob.escape(str(path)) for path in files]


@dataclass
class _Layout:
    files: list[Path]
    tables: dict[str, list[str]]
    preset: dict[str, Any]

    def find(self, wanted: str | Sequence[str]) -> str | None:
        names = {name.lower(): name for names in self.tables.values() for name in names}
        options = [wanted] if isinstance(wanted, str) else wanted
        return next((names[o.lower()] for o in options if o.lower() in names), None)

    def columns(self, section: str) -> dict[str, Any]:
        values = self.preset.get(section, {})
        return {k: v if k in ("frame", "kind", "unit") else self.find(v) for k, v in values.items()}

    @property
    def has_distances(self) -> bool:
        return bool({"redshift", "z"} & set(self.preset["position"]))

    @property
    def has_shapes(self) -> bool:
        shape = self.columns("shape")
        return bool(shape.get("angle") or shape.get("e1"))


def _guess(layout: _Layout) -> dict[str, Any]:
    hats = next(filter(None, map(hats_properties, layout.files[0].parents)), {})
    box = not hats and not layout.find(_GUESSES["ra"]) and all(map(layout.find, "xyz"))
    position: dict[str, Any] = (
        {c: c for c in "xyz"}
        if box
        else {n: hats.get(f"hats_col_{n}", _GUESSES[n]) for n in ("ra", "dec")}
    )
    components = all(layout.find(_GUESSES[n]) for n in ("e1", "e2"))
    if not box and (
        layout.find(_GUESSES["redshift"]) or not (components or layout.find(_GUESSES["angle"]))
    ):
        position["redshift"] = _GUESSES["redshift"]
    shape = (
        {n: _GUESSES[n] for n in ("e1", "e2", "weight")}
        if components
        else {"angle": _GUESSES["angle"], "unit": None}
    )
    return {
        "title": f"{'A HATS catalog' if hats else 'Files'} of no known survey: check every column",
        "id": _GUESSES["id"],
        "position": position,
        "shape": shape | {"frame": None},
        "notes": ["With e1 and e2, add kind: shear or kind: distortion to get cleaned shapes."]
        * components,
    }


def _layouts(files: list[Path], forced: list[str]) -> list[_Layout]:
    alike: dict[str, list[Path]] = {}
    for path in files:  # of many files whose paths differ only in digits, one is opened
        alike.setdefault(
            re.sub(r"\d+", "", str(path)) if len(files) > 20 else str(path), []
        ).append(path)
    layouts: dict[str, _Layout] = {}
    for paths in alike.values():
        tables = next(filter(None, (readers.describe(p) for p in paths if p.stat().st_size)), None)
        if tables is None:
            continue
        layout = _Layout(paths, tables, {})
        known = [
            p
            for p in presets().values()
            if "signature" in p and all(map(layout.find, p["signature"]))
        ]
        asked = [
            p
            for p in map(presets().__getitem__, forced)
            if all(map(layout.find, p["position"].values()))
        ]
        fitting = [p for p in asked if p in known] + asked + known
        layout.preset = fitting[0] if fitting else _guess(layout)
        key = layout.preset["title"] + ("" if known or asked else str(tables))
        layouts.setdefault(key, _Layout([], tables, layout.preset)).files += paths
    return list(layouts.values())


def _section(key: str, layout: _Layout, with_shape: bool, folders: list[Path]) -> list[str]:
    preset, files = layout.preset, sorted(layout.files, key=str)
    whole = [f for f in folders if find_files([glob.escape(str(f))], "FILE") == files]
    lines = [f"{key}:  # {preset['title']}", "  files:"]
    lines += [f"    - {_text(pattern)}" for pattern in _pattern(whole[:1] or files)]
    if preset.get("table") in layout.tables:
        lines.append(f"  table: {preset['table']}")
    if key == "catalog" and (identifier := layout.find(preset.get("id", []))):
        lines.append(f"  id: {_text(identifier)}")

    def mapping(name: str, values: dict[str, Any]) -> None:
        lines.append(f"  {name}:")
        for field, value in values.items():
            hint = {"frame": _FRAME_NOTE, "unit": "REQUIRED: deg or rad"}.get(
                field, "REQUIRED: no such column was found"
            )
            if value or field != "weight":
                lines.append(
                    f"    {field}: {_text(value)}" + (f"  # {hint}" if value is None else "")
                )

    mapping("position", layout.columns("position"))
    if "x" in preset["position"]:
        lines.append("    # periodic: 1000  # the side in Mpc/h, if the box is periodic")
    cuts = {
        cut: why
        for cut, why in preset.get("where", {}).items()
        if layout.find(Cut.parse(cut).column)
    }
    lines += [
        "  where:" + " []" * (not cuts),
        *(f"    - {_text(cut)}  # {why}" for cut, why in cuts.items()),
    ]
    unsure = [cut for cut in preset.get("maybe", []) if layout.find(Cut.parse(cut).column)]
    lines += [f"    # - {_text(cut)}  # often used; check it for your release" for cut in unsure]
    if with_shape:
        lines += [f"  # {note}" for note in preset.get("notes", [])]
        mapping("shape", layout.columns("shape"))
    if "signature" not in preset:
        names = [name for names in layout.tables.values() for name in names]
        lines.append(f"  # Columns: {', '.join(json.dumps(name)[1:-1] for name in names[:40])}")
    return lines + ["  match_arcsec: 1.0"] * (key == "shapes")


def _forced(surveys: Sequence[str]) -> list[str]:
    known = [name for name, preset in presets().items() if "signature" in preset]
    forced = []
    for survey in map(str.lower, surveys):
        matches = [name for name in known if f"{name}-".startswith(f"{survey}-")]
        if not matches and survey != "hats":
            raise InputError(
                f"--survey: {survey!r} is not known. Use one of {', '.join(known)} or hats."
            )
        forced += matches
    return forced


def propose_config(paths: Sequence[str], surveys: Sequence[str] = ()) -> str:
    """The text of a config. Paths in it are absolute, so it can be saved anywhere."""
    forced = _forced(surveys)
    layouts = _layouts(find_files([absolute_pattern(p, Path.cwd()) for p in paths], "FILE"), forced)
    if not layouts:
        raise InputError(f"No table was found in {', '.join(paths[:3])}.")
    if forced and not any(
        layout.preset is presets()[name] for layout in layouts for name in forced
    ):
        raise InputError(
            f"--survey: none of these files has the position columns of {', '.join(surveys)}."
        )
    catalog = next((each for each in layouts if each.has_distances), None)
    shapes = next((each for each in layouts if not each.has_distances), None)
    folders = [Path(p).absolute() for p in paths if Path(p).is_dir()]
    lines = ["output: runs/alignments  # relative to this file"]
    if catalog:
        lines += _section("catalog", catalog, not shapes and catalog.has_shapes, folders)
    else:
        lines += [
            "catalog:  # REQUIRED: these files have no redshifts. Give init a redshift catalog too."
        ]
        lines += ["  files: []", "  position: {ra: null, dec: null, redshift: null}"]
    if shapes:
        lines += _section("shapes", shapes, True, folders)
    elif catalog and not catalog.has_shapes:
        lines += [
            "# REQUIRED: no shapes were found. Give init a shape catalog too, add catalog.shape,"
        ]
        lines += ["# or apply another run's models with  predict: {model: runs/other}"]
    for other in layouts:
        if other is not catalog and other is not shapes:
            names = ", ".join(json.dumps(path.name) for path in other.files[:3])
            lines.append(
                f"# Left out, since their columns differ: {names} ({other.preset['title']})"
            )
    return "\n".join([*lines, "cosmology: desi", "train: {folds: 2, seed: 0}", ""])
