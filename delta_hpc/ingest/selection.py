"""The survey's selection: each catalog's randoms, or their stand-in, in two stores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from delta_hpc.cluster.tasks import Pool
from delta_hpc.data.schema import RANDOMS, SPARE_RANDOMS
from delta_hpc.ingest import randoms, stand_in
from delta_hpc.ingest.galaxies import Galaxies
from delta_hpc.ingest.kept import DROPPED
from delta_hpc.ingest.placing import Placing
from delta_hpc.ingest.random_stores import RunWriter, write_stores
from delta_hpc.ingest.scan import Scan
from delta_hpc.ingest.sources import blaming


def pool_within(pool: Pool, folder: Path) -> Pool:
    """One that keeps its records apart, so that the same steps can run for several catalogs."""
    folder.mkdir(exist_ok=True)
    return replace(pool, records=folder)


def _rows(written: list[dict[str, Any]], store: str) -> int:
    return sum(run["rows"] for run in written if run["store"] == store)


def write_selection(
    pool: Pool,
    work: Path,
    catalog_path: Path,
    catalogs: list[Galaxies],
    scans: dict[str, Scan],
    placing: Placing,
    chunk_rows: int,
    task_rows: int,
) -> list[dict[str, Any]]:
    """Returns, for each catalog, what became of its randoms."""
    written, summaries = [], []
    for number, galaxies in enumerate(catalogs):
        key = f"{galaxies.key}.randoms"
        scan, writer = scans.get(f"{key}.files"), RunWriter(work, placing, number)
        summary: dict[str, Any] = {"key": galaxies.key, "stand_in": scan is None}
        if not galaxies.weight:  # an earlier catalog lists all of these galaxies
            continue
        if scan:
            own_pool = pool_within(pool, work / key)
            with blaming(key):
                thinned = randoms.read_randoms(own_pool, work / key, scan, galaxies, task_rows)
            own = randoms.write_runs(own_pool, thinned, writer)
            surplus = thinned.usable - sum(run["rows"] for run in own)
            summary |= {
                "files": len(scan.files),
                "skipped_files": scan.skipped_summary(),
                "read": thinned.tally.counts["read"],
                "dropped": thinned.tally.under(DROPPED) | {randoms.NOT_NEEDED: surplus},
            }
        elif placing.distances is not None:
            own = stand_in.write_runs(pool, galaxies, placing.distances, writer)
        else:
            continue
        written += own
        summaries.append(
            summary | {"used": _rows(own, RANDOMS), "spare": _rows(own, SPARE_RANDOMS)}
        )
    write_stores(pool, work, catalog_path, catalogs, written, placing, chunk_rows, task_rows)
    return summaries
