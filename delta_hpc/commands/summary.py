"""What a command prints at its end."""

from delta_hpc.analysis import verdict
from delta_hpc.analysis.stored import EVALUATION_FORMAT, METRICS
from delta_hpc.config import Config
from delta_hpc.ingest.summary import data_lines, data_warnings
from delta_hpc.workflow.layout import no_commits
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.stage import Placement, Stage
from delta_hpc.workflow.table import RUN, STAGES, chain


def _outdated(run: Run, stages: list[Stage]) -> list[str]:
    """The results that the command has left as they were, although they no longer fit."""
    # A command may have done only some of an array's work.
    surely_done = [stage for stage in stages if stage.placement is not Placement.ARRAY]
    if stages[-1] in surely_done:
        surely_done = stages
    others = [s for s in chain(RUN, run.config) if s not in surely_done and run.record(s.name)]
    if not others:
        return []
    states = run.states(verify=False)
    stale = [stage for stage in others if not states[stage.name].done and not stage.is_cache]
    return [name for stage in stale for name in stage.exports or [f"{stage.folder}/"]]


def summarise(config: Config, command: str) -> str:
    stages = chain(command, config)
    with no_commits(config.output):
        run = Run(config)
        ingested = run.result("ingest").summary
        outdated = _outdated(run, stages)
    lines = data_lines(ingested)
    warnings = data_warnings(ingested)
    results = []
    places = {command: run.folder(command)} if command in STAGES else {}
    if STAGES["evaluate"] in stages:
        metrics = EVALUATION_FORMAT.read(run.root / METRICS)
        lines.append(verdict.headline(metrics))
        warnings += verdict.warnings(metrics)
        results = verdict.result_lines(metrics)
        places = {"predictions": run.folder("predict")}
        for stage in stages:
            places |= {name.partition(".")[0]: run.root / name for name in stage.exports}
    lines += [f"Warning: {warning}" for warning in warnings] + results
    if outdated:
        lines.append(
            f"Still from earlier settings or inputs: {', '.join(outdated)}. "
            "`delta-hpc run` replaces them."
        )
    paths = [f"{name:12} {path}" for name, path in places.items() if path.exists()]
    return "\n".join(["", *lines, "", *paths])
