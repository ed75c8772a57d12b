"""Give each galaxy its shape from a second survey, out of core.

The galaxies are indexed in shards on disk, and the shape files stream past them once. Each galaxy
then picks its nearest shape. A shape that several picked goes to the nearest of them, and the
others stay unmatched: their next-nearest shape would belong to another object.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.cluster.tasks import Pool
from delta_hpc.config import Shapes
from delta_hpc.errors import InputError
from delta_hpc.geometry.space import wrap
from delta_hpc.ingest import ids, runs, shape_ids, zones
from delta_hpc.ingest.batches import COORDINATES, DEC, PROPERTY, RA, REDSHIFT, Batches
from delta_hpc.ingest.extent import check_units_are_stated_alike
from delta_hpc.ingest.kept import DROPPED
from delta_hpc.ingest.scan import Job, Scan
from delta_hpc.ingest.tally import Tally

SEPARATION_BINS = 50
_SHIFTED = -1  # the shape serial of a pair with the shifted copy


def shift_arcsec(radius_arcsec: float) -> float:
    return max(120, 10 * radius_arcsec)


@dataclass(frozen=True)
class _Match:
    work: Path
    batches: Batches
    shapes: Shapes
    shard_starts: tuple[int, ...] = ()
    pairs: tuple[Path, ...] = ()

    def files(self, name: str) -> list[Path]:
        return [self.work / f"{name}-{i}.arrow" for i in range(len(self.batches))]

    def _keys(self, table: pa.Table) -> np.ndarray:
        if self.shapes.matched_by_id:
            return ids.keys(table["id"].combine_chunks())
        ra, dec = runs.column(table, RA), runs.column(table, DEC)
        return zones.zone_keys(ra, dec, self.shapes.match_arcsec)

    def _with_comparable_ids(self, table: pa.Table) -> pa.Table:
        return ids.with_ids_as(table, self.batches.id_type) if self.shapes.matched_by_id else table

    def key_batch(self, batch: int) -> dict[str, Any]:
        wanted = ["serial", "id"] if self.shapes.matched_by_id else ["serial", *COORDINATES]
        table = self._with_comparable_ids(self.batches.load(batch).select(wanted))
        runs.write_sorted(self.files("keyed")[batch], table, self._keys(table))
        return vars(self._extent(table))

    def _extent(self, table: pa.Table) -> Tally:
        tally = Tally()
        if not self.shapes.matched_by_id:
            tally.observe("RA", runs.column(table, RA))
            tally.observe("Dec", runs.column(table, DEC))
        elif len(table):
            tally.note("example ID", [str(table["id"][0])])
        return tally

    def write_shard(self, shard: int) -> None:
        """On the sky a shard also holds the zone on either side, so each shape needs only one."""
        margin = 0 if self.shapes.matched_by_id else 2 << zones.RA_BITS
        start, stop = (*self.shard_starts, runs.MAX_KEY - margin)[shard : shard + 2]
        table = runs.read_range(self.files("keyed"), (start - margin, stop + margin))
        tie_breaks = ["serial"] if self.shapes.matched_by_id else [*COORDINATES, "serial"]
        table = table.take(runs.order(runs.column(table, "key"), table, tie_breaks))
        if not self.shapes.matched_by_id:  # of galaxies at one spot only the first can win a shape
            moved = runs.firsts(runs.column(table, RA)) | runs.firsts(runs.column(table, DEC))
            table = table.filter(moved).drop_columns(REDSHIFT)
        runs.write(self.files("shard")[shard], table)

    def _pairs(self, galaxies: pa.Table, shapes: pa.Table) -> list[pa.Table]:
        keys = runs.column(galaxies, "key")

        def pairs(galaxy: np.ndarray, shape: np.ndarray, separation: np.ndarray) -> pa.Table:
            places = [name for name in ("id", RA, DEC) if name in shapes.column_names]
            table = shape_ids.as_text(shapes.drop_columns(places).take(shape))
            table = runs.with_column(table, "key", runs.column(galaxies, "serial")[galaxy])
            return runs.with_column(table, "separation", separation)

        if self.shapes.matched_by_id:
            first = keys.searchsorted(runs.column(shapes, "key"), "left")
            last = keys.searchsorted(runs.column(shapes, "key"), "right")
            shape = np.repeat(np.arange(len(shapes)), last - first)
            galaxy = first[shape] + np.arange(len(shape)) - shape.searchsorted(shape)
            same = pc.equal(galaxies["id"].take(galaxy), shapes["id"].take(shape)).to_numpy()
            return [pairs(galaxy[same], shape[same], np.zeros(same.sum()))]
        radius = self.shapes.match_arcsec
        places = [runs.column(galaxies, RA), runs.column(galaxies, DEC)]
        ra, dec = runs.column(shapes, RA), runs.column(shapes, DEC)
        moved_ra = wrap(ra + shift_arcsec(radius) / 3600 / np.cos(np.radians(dec)), 360)
        moved_ra.flags.writeable = False  # like Arrow's arrays, so that Numba compiles once
        real = pairs(*zones.pairs_within(keys, places, [ra, dec], radius))
        chance = pairs(*zones.pairs_within(keys, places, [moved_ra, dec], radius))
        chance = runs.with_column(chance, "serial", np.full(len(chance), _SHIFTED))
        return [real, chance.select(real.column_names)]

    def stream(self, job: Job) -> dict[str, Any]:
        tally = Tally()
        written = []
        for number, table in enumerate(job.batches(tally, self.work)):
            table = self._with_comparable_ids(shape_ids.with_shape_ids(table))
            tally.add(vars(self._extent(table)))
            keys = self._keys(table)
            order = np.argsort(keys)
            table = runs.with_column(table, "key", keys).take(order)
            edges = [*keys[order].searchsorted(self.shard_starts), len(table)]
            found = [
                pairs
                for path, start, stop in zip(self.files("shard"), edges, edges[1:])
                if stop > start
                for pairs in self._pairs(runs.read(path), table.slice(start, stop - start))
                if len(pairs)
            ]
            if found:
                written.append(f"pairs-{job.number}-{number}.arrow")
                pairs = pa.concat_tables(found)
                runs.write_sorted(self.work / written[-1], pairs, runs.column(pairs, "key"))
        return {"tally": vars(tally), "files": written}

    def pick_shapes(self, batch: int) -> int:
        """Each galaxy's nearest shape. Returns how many galaxies the shifted copy matched."""
        table = runs.read_range(self.pairs, self.batches.serials[batch])
        shifted = runs.column(table, "serial") == _SHIFTED
        by_chance = len(np.unique(runs.column(table, "key")[shifted]))
        table = table.filter(~shifted)
        nearest = _best_for_each(table, "key", ["separation", "e1", "e2", "serial"])
        if self.shapes.matched_by_id and len(nearest) < len(table):
            galaxies = self.batches.load(batch)
            serials = np.sort(runs.column(table, "key"))
            twice = pc.is_in(galaxies["serial"], pa.array(serials[~runs.firsts(serials)]))
            raise InputError(
                f"shapes.id: IDs such as {galaxies['id'].filter(twice)[:3].to_pylist()} have "
                "several rows in the shape files. Keep one of each with shapes.where."
            )
        nearest = runs.with_column(nearest, "galaxy", runs.column(nearest, "key"))
        by_shape = runs.hashed(runs.column(nearest, "serial"))
        runs.write_sorted(self.files("picked")[batch], nearest, by_shape)
        return by_chance

    def settle(self, i: int) -> list[int]:
        """Each shape's nearest galaxy. Returns a histogram of the separations."""
        table = runs.read_range(self.files("picked"), runs.even_ranges(len(self.batches))[i])
        table = _best_for_each(table, "serial", ["separation", "galaxy"])
        shapes = table.drop_columns(["serial", "galaxy", "separation"])
        runs.write_sorted(self.files("matched")[i], shapes, runs.column(table, "galaxy"))
        share = np.minimum(runs.column(table, "separation") / self.shapes.match_arcsec, 1)
        return np.histogram(share, SEPARATION_BINS, (0, 1))[0].tolist()


def _best_for_each(table: pa.Table, owner: str, preferences: list[str]) -> pa.Table:
    owners = runs.column(table, owner)
    order = runs.order(owners, table, preferences)
    return table.take(order[runs.firsts(owners[order])])


def _no_match(shapes: Shapes, galaxies: Tally, others: Tally) -> InputError:
    def extent(tally: Tally) -> str:
        if shapes.matched_by_id:
            return f"IDs such as {tally.labels.get('example ID', ['none'])[0]}"
        return "RA {:.4f} to {:.4f} and Dec {:.4f} to {:.4f}".format(
            *tally.ranges["RA"], *tally.ranges["Dec"]
        )

    if others.counts["read"] == sum(others.under(DROPPED).values()):
        return InputError(
            f"No row of the shape files is left: {others.counts['read']:,} were read, and "
            f"dropped for {others.under(DROPPED)}. Check shapes.files and shapes.where."
        )
    if shapes.matched_by_id:
        cause = "The two columns likely come from different ID schemes: match by position."
    elif others.ranges["RA"][1] < 6.3 < galaxies.ranges["RA"][1]:
        cause = "The shapes' positions are likely in radians: set shapes.position.unit: rad."
    elif others.ranges["RA"][1] <= 24 < galaxies.ranges["RA"][0]:
        cause = "The footprints do not overlap, or the shapes need position.ra_unit: hour."
    elif any(
        a[1] < b[0] or b[1] < a[0]
        for a, b in ((galaxies.ranges[n], others.ranges[n]) for n in ("RA", "Dec"))
    ):
        cause = (
            "The footprints do not overlap: check the files, and whether ra and dec are swapped."
        )
    else:
        cause = (
            f"They overlap, so an astrometric offset likely exceeds shapes.match_arcsec "
            f"({shapes.match_arcsec:g}): raise it."
        )
    return InputError(
        f"No galaxy matches a shape. The galaxies have {extent(galaxies)}; the shapes have "
        f"{extent(others)}. {cause}"
    )


def cross_match(
    pool: Pool, work: Path, batches: Batches, shapes: Shapes, scan: Scan
) -> tuple[list[Path], dict[str, Any], Tally]:
    """Runs of shape columns keyed by the galaxy's serial, the figures, and the shapes' tally."""
    match = _Match(work, batches, shapes)
    each = range(len(batches))
    galaxies = Tally.total(pool.map("indexing galaxies", match.key_batch, each))
    match = replace(match, shard_starts=tuple(runs.splitters(match.files("keyed"), len(batches))))
    pool.map("writing the index", match.write_shard, range(len(match.shard_starts)))
    streamed, others = scan.run(pool, "matching shapes", match.stream)
    if shapes.position:
        check_units_are_stated_alike([shapes.position.ra, shapes.position.dec], others)
    match = replace(match, pairs=tuple(work / f for result in streamed for f in result["files"]))
    if not match.pairs:
        raise _no_match(shapes, galaxies, others)
    by_chance = sum(pool.map("picking nearest shapes", match.pick_shapes, each))
    histogram = np.sum(pool.map("settling shared shapes", match.settle, each), axis=0)
    if not histogram.any():
        raise _no_match(shapes, galaxies, others)
    figures = {
        "shapes_read": others.counts["read"],
        "shapes_dropped": others.under(DROPPED),
        "matched": int(histogram.sum()),
    }
    if not shapes.matched_by_id:
        edges_arcsec = np.linspace(0, shapes.match_arcsec, SEPARATION_BINS + 1)
        below = np.append(0, histogram.cumsum()) / histogram.sum()
        figures |= {
            "radius_arcsec": shapes.match_arcsec,
            "matched_by_chance": by_chance,
            "median_separation_arcsec": float(np.interp(0.5, below, edges_arcsec)),
            "separation_histogram": histogram.tolist(),
        }
    return match.files("matched"), figures, others


def attach(table: pa.Table, matched: pa.Table) -> pa.Table:
    """Add the matched shapes' columns to a batch: 0, NaN or null for a galaxy without one."""
    rows = runs.column(table, "serial").searchsorted(runs.column(matched, "key"))
    source = np.full(len(table), -1)
    source[rows] = np.arange(len(matched))
    identifiers = matched[shape_ids.SHAPE_ID].take(pa.array(source, mask=source < 0))
    table = table.append_column(shape_ids.SHAPE_ID, identifiers)
    for name in matched.drop_columns(["key", shape_ids.SHAPE_ID]).column_names:
        values = np.full(len(table), np.nan if name.startswith(PROPERTY) else 0, np.float32)
        values[rows] = runs.column(matched, name)
        table = table.append_column(name, [values])
    return table
