"""Every set of files that a config names, in the one form that a scan reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from delta_hpc.config import Catalog, Config, Files, Position, Shapes, Tracers
from delta_hpc.errors import InputError
from delta_hpc.ingest.locate import Found
from delta_hpc.ingest.positions import period


def _in_the_space_of(key: str, position: Position, own: Position) -> Position:
    """`position`, with the period and the line of sight of the catalog's."""
    side = period(own)
    if position.periodic and not np.isclose(period(position), side):
        raise InputError(
            f"{key}.position.periodic is {period(position):g} Mpc/h, but the catalog's box has a "
            f"side of {side:g} Mpc/h."
        )
    periodic = None
    if side:
        unit_mpc_over_h = period(position.model_copy(update={"periodic": 1.0}))
        periodic = side / unit_mpc_over_h
        if periodic * unit_mpc_over_h > side:  # by rounding; no point may lie outside the box
            periodic = float(np.nextafter(periodic, 0))
    return position.model_copy(update={"periodic": periodic, "line_of_sight": own.line_of_sight})


def _as_catalog(section: Files, position: Position) -> Catalog:
    keys: dict[str, Any] = dict(section) | {"position": position}
    return Catalog.model_construct(**keys)


def sources_of(config: Config) -> dict[str, Catalog | Shapes]:
    """By their keys in the config. Tracers and randoms are read as catalogs without shapes."""
    own = config.catalog.position
    sources: dict[str, Catalog | Shapes] = {}
    for key, each in config.galaxy_catalogs.items():
        sources[key] = config.catalog
        if key != "catalog":
            sources[key] = _as_catalog(each, _in_the_space_of(key, each.position, own))
        if each.randoms:
            name = f"{key}.randoms"
            position = _in_the_space_of(name, each.randoms.position or each.position, own)
            sources[name] = _as_catalog(each.randoms, position)
    if config.shapes:
        sources["shapes"] = config.shapes
    return sources


def _reads_the_same_rows(galaxies: Tracers) -> bool:
    """One file may hold both galaxies and randoms, if something tells them apart."""
    randoms = galaxies.randoms
    if randoms is None:
        return False
    same_columns = (randoms.position or galaxies.position).columns == galaxies.position.columns
    return same_columns and (randoms.table, randoms.where) == (galaxies.table, galaxies.where)


def check_randoms_are_apart(config: Config, found: dict[str, Found]) -> None:
    for key, each in config.galaxy_catalogs.items():
        if not each.randoms:
            continue
        galaxies, randoms = (
            {path.resolve() for path in found[name].tables}
            for name in (f"{key}.files", f"{key}.randoms.files")
        )
        both = galaxies & randoms
        if both and (galaxies != randoms or _reads_the_same_rows(each)):
            raise InputError(
                f"{min(both)} is among both {key}.files and {key}.randoms.files. Name the "
                "galaxies and the randoms apart, or give both the same files and tell their rows "
                "apart with `table` or `where`."
            )


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Point the errors of the code that reads a catalog to the section that it was reading."""
    try:
        yield
    except InputError as error:
        if key in ("catalog", "shapes"):
            raise
        message = str(error)
        for name in "files", "where", "position", "id", "duplicates", "weight":
            message = message.replace(f"catalog.{name}", f"{key}.{name}")
        raise InputError(f"{key}: {message}") from error
