"""Report: the page and its figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from delta_hpc.analysis.stored import REPORT
from delta_hpc.constants import constants_of
from delta_hpc.hashing import digest
from delta_hpc.workflow.stage import Disk, Size, Stage, Summary, Values
from delta_hpc.workflow.stages import ingest

if TYPE_CHECKING:
    from delta_hpc.workflow.job import Job
    from delta_hpc.workflow.run import Run

OPTIONAL = "measure", "explain"
FIGURES = 7
FIGURES_OF_MEASURE = 3
FIGURE_BYTES = 200_000  # as PNG and PDF, and inside both copies of the page


def _current(run: Run) -> list[str]:
    """The optional stages whose results are up to date."""
    return [name for name in OPTIONAL if run.record(name) is not None and run.state(name).done]


def settings(run: Run) -> Values:
    """The page prints them."""
    return ingest.settings(run) | run.method.settings


def inputs(run: Run) -> Values:
    counts = {key: value for key, value in run.result("ingest").summary.items() if key != "seconds"}
    found = {"the summary of ingest": digest(counts)[:16]}
    for name in "train", "evaluate", *_current(run):
        found |= run.result_input(name)
    return found


def work(job: Job) -> Summary:
    from delta_hpc.analysis.report import write_report

    run = job.run
    optional = {name: run.folder(name) for name in _current(run)}
    write_report(
        run.config,
        run.result("ingest").summary,
        run.trained(),
        run.folder("evaluate"),
        optional.get("explain"),
        job.folder,
        optional.get("measure"),
    )
    return {}


def disk(size: Size) -> Disk:
    figures = FIGURES + (FIGURES_OF_MEASURE if size.config.measure else 0)
    return Disk(figures * FIGURE_BYTES, files=2 * figures + 2)


STAGE = Stage(
    name="report",
    help="Write report.html.",
    folder="figures",
    work=work,
    needs=("ingest", "train", "evaluate"),
    uses=OPTIONAL,
    settings=settings,
    inputs=inputs,
    constants=lambda run: constants_of(
        *(f"analysis/{name}.py" for name in ("report", "verdict", "findings", "measure_verdict"))
    ),
    exports=(REPORT,),
    disk=disk,
)
