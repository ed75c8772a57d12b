"""From a config's patterns and folders to a sorted list of files, each once."""

import glob
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from delta_hpc.config import Config
from delta_hpc.errors import InputError

MAX_FILES = 1_000_000
_TABLE_NAME = re.compile(
    r"[^._].*\.(fits?|parquet|pq|h5|hdf5?|csv|tsv|ecsv|txt|dat)(\.gz)?", re.IGNORECASE
)
_HATS_DEPTH = 6


def hats_properties(folder: Path) -> dict[str, str]:
    """The properties of the HATS catalog in `folder`; empty if there is none."""
    for path in folder / "hats.properties", folder / "properties":
        if path.is_file():
            text = path.read_text(encoding="utf-8", errors="replace")
            return dict(re.findall(r"^(\w+) *= *(.*?) *$", text, re.MULTILINE))
    return {}


def find_files(patterns: Iterable[str], key: str) -> list[Path]:
    properties = lru_cache(maxsize=None)(hats_properties)

    def holds_rows(path: Path) -> bool:
        """False for the margins, indexes and statistics that lie among a HATS catalog's leaves."""
        for folder in path.parents[:_HATS_DEPTH]:
            if kind := properties(folder).get("dataproduct_type"):
                return kind in ("object", "source") and "Npix=" in str(path.relative_to(folder))
        return True

    files: dict[Path, Path] = {}
    for pattern in patterns:
        found = []
        for path in map(Path, glob.iglob(pattern, recursive=True)):
            if path.is_dir():
                found += [p for p in path.rglob("*") if _TABLE_NAME.fullmatch(p.name)]
            else:
                found.append(path)
            if len(files) + len(found) > MAX_FILES:
                raise InputError(f"{key} matches over {MAX_FILES:,} files, which is the limit.")
        found = [path for path in found if not path.is_dir() and holds_rows(path)]
        if not found:
            raise InputError(
                f"{key}: no catalog file matches {pattern}. "
                "Paths in a config are relative to the config's folder."
            )
        for path in found:
            if not path.is_file():
                raise InputError(f"{key}: {path} is a broken link, or not a regular file.")
            files.setdefault(path.resolve(), path)
    return sorted(files.values(), key=str)


def input_files(config: Config) -> dict[str, list[Path]]:
    """Every file that ingest reads, by the key of the config that names it."""
    files = {"catalog.files": find_files(config.catalog.files, "catalog.files")}
    if config.shapes:
        files["shapes.files"] = find_files(config.shapes.files, "shapes.files")
    return files
