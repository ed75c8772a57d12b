"""For `init`: which files are randoms, and whose. Names tell, and ingest then checks the pairs."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from delta_hpc.errors import InputError
from delta_hpc.ingest.locate import RANDOMS, Found
from delta_hpc.ingest.recognise import Layout, recognise

# Such as LRG_NGC_clustering.dat.fits, and LRG_NGC_7_clustering.ran.fits.
_DESI_GALAXIES = re.compile(
    r"(?P<stem>(?P<type>.+?)(_(?P<cap>[NS](GC)?))?)_clustering\.dat\.fits(\.\w+)?"
)
_DESI_RANDOMS = r"{stem}(_\d+)?_clustering\.ran\.fits(\.\w+)?"
_DESI_ORDER = "LRG", "BGS"  # the red and the bright galaxies align most
_SAYS_RANDOMS = re.compile(r"(^|[_.-])(randoms?|rands?|ran)\d*([_.-]|$)", re.IGNORECASE)
# Stricter, for a file that `init` was not given.
_PLAINLY_RANDOMS = r"({stem}[_.-])?randoms?([_-]?\d+)?\.(fits?|parquet|pq|h5|hdf5|csv)(\.gz)?"


class Sample(NamedTuple):
    galaxies: Layout
    randoms: Layout | None


def _as_randoms(files: list[Path]) -> Layout | None:
    """None unless they are tables of one layout, without shapes."""
    try:
        layouts = recognise(Found(sorted(set(files)), frozenset(files), {}), [])
    except InputError:  # a damaged file beside the catalog, which nobody asked for
        return None
    return layouts[0] if len(layouts) == 1 and not layouts[0].has_shapes else None


def without_named_randoms(found: Found) -> tuple[Found, Layout | None]:
    """Takes out the tables whose names say that they are randoms, if others are left."""
    named = {
        path
        for path in found.tables
        if _SAYS_RANDOMS.search(path.name) or path.parent.name.lower() == "randoms"
    }
    named |= {
        path
        for path, reason in found.skipped.items()
        if reason == RANDOMS and path.parent.name.lower() == "randoms"
    }
    others = [path for path in found.tables if path not in named]
    randoms = _as_randoms(list(named)) if named and others else None
    return (replace(found, tables=others), randoms) if randoms else (found, None)


def _beside(path: Path, pattern: str, stem: str) -> list[Path]:
    wanted = re.compile(pattern.format(stem=re.escape(stem)), re.IGNORECASE)
    return [other for other in path.parent.iterdir() if wanted.fullmatch(other.name)]


def _desi_sample(catalog: Layout, stems: dict[Path, str], found: Found) -> Sample:
    given = [path for path, reason in found.skipped.items() if reason == RANDOMS]
    files = []
    for path, stem in stems.items():
        pattern = _DESI_RANDOMS.format(stem=re.escape(stem))
        own = [other for other in given if re.fullmatch(pattern, other.name)]
        files += own or _beside(path, _DESI_RANDOMS, stem)
    return Sample(replace(catalog, files=list(stems)), _as_randoms(files))


def _desi_samples(catalog: Layout, found: Found) -> list[Sample]:
    """One for each kind of tracer. Its variants, and mixtures such as LRG+ELG, overlap it."""
    variants: dict[tuple[str, int], dict[Path, str]] = {}
    for path in catalog.files:
        name = _DESI_GALAXIES.fullmatch(path.name)
        if not name:
            return []
        # NGC and SGC, N and S, and a file without a cap each hold the whole sample.
        variant = name["type"], -len(name["cap"] or "")
        variants.setdefault(variant, {})[path] = name["stem"]
    pure = [variant for variant in variants if "+" not in variant[0]] or list(variants)[:1]
    by_kind: dict[str, dict[Path, str]] = {}
    for variant in sorted(pure):
        by_kind.setdefault(re.split(r"[_-]", variant[0])[0], variants[variant])
    kinds = dict.fromkeys([*(kind for kind in _DESI_ORDER if kind in by_kind), *by_kind])
    return [_desi_sample(catalog, by_kind[kind], found) for kind in kinds]


def samples_of(catalog: Layout, found: Found, named: Layout | None) -> list[Sample]:
    """The first is the catalog, and any others are tracers. `named` are randoms that were given."""
    samples = _desi_samples(catalog, found)
    if len(samples) > 1 or (samples and samples[0].randoms):
        return samples
    if samples:
        catalog = samples[0].galaxies
    randoms = named
    if not randoms and not catalog.is_known:
        first = catalog.files[0]
        beside = _beside(first, _PLAINLY_RANDOMS, first.name.split(".")[0])
        randoms = _as_randoms([path for path in beside if path not in catalog.files])
    if randoms and not (randoms.has_distances and all(randoms.section("position").values())):
        randoms = None
    return [Sample(catalog, randoms if randoms and randoms.is_box == catalog.is_box else None)]
