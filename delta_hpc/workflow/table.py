"""The table of stages, in the order in which they run."""

from typing import TYPE_CHECKING

from delta_hpc.workflow.stage import Stage
from delta_hpc.workflow.stages import (
    evaluate,
    explain,
    graph,
    ingest,
    measure,
    predict,
    report,
    train,
)

if TYPE_CHECKING:
    from delta_hpc.config import Config

TABLE = [
    ingest.STAGE,
    graph.STAGE,
    train.STAGE,
    predict.STAGE,
    measure.STAGE,
    evaluate.STAGE,
    explain.STAGE,
    report.STAGE,
]
STAGES = {stage.name: stage for stage in TABLE}
RUN = "run"  # the command for every stage that is not optional, or that the config asks for


def chain(command: str, config: "Config") -> list[Stage]:
    """The stages that a command brings up to date, in order."""
    if command == RUN:
        wanted = {stage.name for stage in TABLE if stage.is_part_of_run(config)}
    else:
        wanted = {command} | {stage.name for stage in TABLE if command in stage.uses}
    for stage in reversed(TABLE):
        if stage.name in wanted:
            wanted |= set(stage.needs)
    return [stage for stage in TABLE if stage.name in wanted and stage.applies(config)]
