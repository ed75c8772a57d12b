"""Galaxies that stand on several rows: with one ID, or at one position."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.cluster.tasks import Pool
from delta_hpc.config import Catalog, Duplicates
from delta_hpc.constants import scientific
from delta_hpc.errors import InputError
from delta_hpc.ingest import ids, runs
from delta_hpc.ingest.batches import COORDINATES, Batches
from delta_hpc.ingest.kept import DROPPED
from delta_hpc.ingest.tally import Tally

# Real catalogs hold a few blends at one position. More than this share are copies.
MAX_REPEATED_SHARE = scientific(0.01)
EXAMPLES = 3
_WHICH_TO_KEEP = (
    "say which to keep: catalog.duplicates: {keep: first}, or {keep: highest, by: COLUMN}"
)


def repeats_previous(table: pa.Table, columns: tuple[str, ...]) -> np.ndarray:
    """True where a row has the same `columns` as the one before it."""
    same = np.ones(len(table), bool)
    for name in columns:
        same &= ~runs.firsts(runs.column(table, name))
    return same


@dataclass(frozen=True)
class _Search:
    """Tasks that find the rows to drop because an earlier or better row has their `columns`."""

    work: Path
    batches: Batches
    what: str  # "ID" or "position"
    rule: Duplicates | None

    @property
    def columns(self) -> tuple[str, ...]:
        return ("id",) if self.what == "ID" else COORDINATES

    def files(self, name: str) -> list[Path]:
        return [self.work / f"{name}-{self.what}-{i}.arrow" for i in range(len(self.batches))]

    def hash_batch(self, batch: int) -> None:
        table = self.batches.load(batch)
        table = table.select(
            [name for name in (*self.columns, "serial", "preference") if name in table.column_names]
        )
        if self.what == "ID":
            table = ids.with_ids_as(table, self.batches.id_type)
            keys = ids.keys(table["id"].combine_chunks())
        else:
            keys = np.zeros(len(table), np.int64)
            for name in COORDINATES:
                coordinate = runs.column(table, name) + 0.0  # -0 becomes 0
                keys = runs.hashed(keys ^ coordinate.view(np.int64))
        runs.write_sorted(self.files("hashed")[batch], table, keys)

    def search_range(self, i: int) -> dict[str, Any]:
        table = runs.read_range(self.files("hashed"), runs.even_ranges(len(self.batches))[i])
        hashes = np.sort(runs.column(table, "key"))
        table = table.filter(pc.is_in(table["key"], pa.array(hashes[~runs.firsts(hashes)])))
        keep = self.rule.keep if self.rule else "first"
        sorting = [(name, "ascending") for name in self.columns]
        if keep in ("highest", "lowest"):
            sorting.append(("preference", "descending" if keep == "highest" else "ascending"))
        sorting.append(("serial", "descending" if keep == "last" else "ascending"))
        table = table.sort_by(sorting)
        table = table.filter(repeats_previous(table, self.columns))
        serials = runs.column(table, "serial")
        runs.write_sorted(self.files("repeated")[i], table.select(["serial"]), serials)
        examples = pc.unique(table[self.columns[0]])[:EXAMPLES].to_pylist()
        return {"rows": len(table), "examples": examples}

    def run(self, pool: Pool) -> tuple[int, list[Any]]:
        """The number of rows to drop, and a few of their values."""
        each = range(len(self.batches))
        pool.map(f"hashing {self.what}s", self.hash_batch, each)
        found = pool.map(f"checking {self.what}s", self.search_range, each)
        examples = sorted(example for result in found for example in result["examples"])
        return sum(result["rows"] for result in found), examples[:EXAMPLES]

    def without_repeats(self) -> Batches:
        return replace(self.batches, repeated=self.batches.repeated + self.files("repeated"))


def drop_repeats(
    pool: Pool, work: Path, batches: Batches, catalog: Catalog, tally: Tally
) -> Batches:
    """Leave out the rows that `catalog.duplicates` does not keep, and count them."""
    rule = catalog.duplicates
    if rule and rule.keep == "all":
        rule = None
    if catalog.id:
        search = _Search(work, batches, "ID", rule)
        repeated, examples = search.run(pool)
        if repeated and not rule:
            raise InputError(
                f"catalog.id: in the column {catalog.id!r}, {repeated:,} rows repeat the ID of "
                f"another, such as {', '.join(map(str, examples))}. Is a file there twice? Cut "
                f"them with catalog.where, or {_WHICH_TO_KEEP}."
            )
        if repeated:
            tally.count(DROPPED + "repeated ID", repeated)
            batches = search.without_repeats()
    if rule:  # without one, the sort counts repeated positions at no cost
        search = _Search(work, batches, "position", rule)
        repeated, _ = search.run(pool)
        rows = tally.counts["read"] - sum(tally.under(DROPPED).values())
        # Different IDs say that these are different galaxies, which is believed of a few.
        if repeated > (MAX_REPEATED_SHARE * rows if catalog.id else 0):
            tally.count(DROPPED + "repeated position", repeated)
            batches = search.without_repeats()
    return batches


def _listed(places: list[list[float]]) -> str:
    return ", ".join("({:.9g}, {:.9g}, {:.9g})".format(*place) for place in places[:EXAMPLES])


def check_repeated_positions(rows: int, repeated: int, examples: list[list[float]]) -> None:
    if repeated > MAX_REPEATED_SHARE * rows:
        raise InputError(
            f"{repeated:,} of the {rows:,} galaxies repeat the position of another, such as "
            f"{_listed(examples)}. A file may be there twice, or files may overlap. Name each "
            f"galaxy once in catalog.files, or {_WHICH_TO_KEEP}. If they are different galaxies, "
            "set {keep: all}."
        )


def check_near_repeats(share: float, examples: list[list[float]]) -> None:
    if share > MAX_REPEATED_SHARE:
        raise InputError(
            f"About {share:.0%} of the galaxies repeat the position of another but for rounding, "
            f"such as {_listed(examples)}. The catalog may be there twice, in two formats: name "
            "one in catalog.files, or give catalog.id and say in catalog.duplicates which to "
            "keep. If they are different galaxies, set catalog.duplicates: {keep: all}."
        )
