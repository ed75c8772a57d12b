"""Report: the page and its figures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from delta_hpc.analysis.stored import REPORT
from delta_hpc.constants import constants_of
from delta_hpc.hashing import digest
from delta_hpc.workflow.stage import Disk, Stage, Summary, Values
from delta_hpc.workflow.stages import ingest

if TYPE_CHECKING:
    from delta_hpc.workflow.job import Job
    from delta_hpc.workflow.run import Run

FIGURES = 7
FIGURE_BYTES = 200_000  # as PNG and PDF, and inside both copies of the page


def _explained(run: Run) -> bool:
    return run.record("explain") is not None and run.state("explain").done


def settings(run: Run) -> Values:
    """The page prints them."""
    return ingest.settings(run) | run.method.settings


def inputs(run: Run) -> Values:
    counts = {key: value for key, value in run.result("ingest").summary.items() if key != "seconds"}
    return {
        "the summary of ingest": digest(counts)[:16],
        **run.result_input("train"),
        **run.result_input("evaluate"),
        **(run.result_input("explain") if _explained(run) else {}),
    }


def work(job: Job) -> Summary:
    from delta_hpc.analysis.report import write_report

    run = job.run
    write_report(
        run.config,
        run.result("ingest").summary,
        run.trained(),
        run.folder("evaluate"),
        run.folder("explain") if _explained(run) else None,
        job.folder,
    )
    return {}


STAGE = Stage(
    name="report",
    help="Write report.html.",
    folder="figures",
    work=work,
    needs=("ingest", "train", "evaluate"),
    uses=("explain",),
    settings=settings,
    inputs=inputs,
    constants=lambda run: constants_of(
        "analysis/report.py", "analysis/verdict.py", "analysis/findings.py"
    ),
    exports=(REPORT,),
    disk=lambda size: Disk(FIGURES * FIGURE_BYTES, files=2 * FIGURES + 2),
)
