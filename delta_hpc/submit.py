"""`delta-hpc submit`: the missing stages as a chain of Slurm jobs."""

import sys
from pathlib import Path
from typing import Any

from delta_hpc.catalog.presets import check_properties
from delta_hpc.cluster import slurm
from delta_hpc.config import Config, Slurm
from delta_hpc.config_file import dump_config
from delta_hpc.errors import InputError
from delta_hpc.files import read_json, write_json, write_text
from delta_hpc.layout import FAILURE, SLURM, Layout
from delta_hpc.pipeline import claim

JOBS = "jobs.json"
CHAIN = "ingest", "graph", "train", "predict", "report"


def with_site(settings: Slurm) -> Slurm:
    """The settings, with the site's profile where they are silent."""
    values = slurm.site_profile(settings.site) | settings.model_dump(exclude_none=True)
    if values["gpus_per_node"] and settings.tasks_per_node is None:
        values["tasks_per_node"] = values["gpus_per_node"]
    return Slurm(**values)


def _options(settings: Slurm, stage: str) -> dict[str, Any]:
    tasks, cpus = settings.tasks_per_node or 1, settings.cpus_per_task or 1
    # torchrun, and a plain command, start their own ranks on a node.
    if stage in ("predict", "report") or (stage == "train" and settings.launcher == "torchrun"):
        tasks, cpus = 1, tasks * cpus
    return {
        **settings.model_dump(include={"account", "partition", "qos", "constraint"}),
        "nodes": 1 if stage in ("predict", "report") else settings.nodes,
        "ntasks-per-node": tasks,
        "cpus-per-task": cpus,
        # For the node, not the task: a rank that cannot see its siblings' GPUs can break NCCL.
        "gpus-per-node": settings.gpus_per_node or None,
        "mem": settings.memory_gb and f"{round(1000 * settings.memory_gb)}M",
        "time": settings.minutes,
        "signal": f"B:USR1@{settings.warning_seconds}",
        "array": f"0-{(settings.array_tasks or settings.nodes) - 1}"
        if stage == "predict"
        else None,
    }


def submitted_jobs(root: Path) -> dict[str, str]:
    path = root / SLURM / JOBS
    return read_json(path) if path.exists() else {}


def _scripts(config: Config, stages: list[str], snapshot: Path) -> dict[str, str]:
    settings = with_site(config.slurm)
    if 60 * (settings.minutes or 0) <= (settings.warning_seconds or 0) + 60:
        # Slurm may send the warning a minute early.
        longest = max(1, 30 * (settings.minutes or 0) - 29)
        settings.warning_seconds = min(settings.warning_seconds or 1, longest)
    scripts = {}
    for stage in stages:
        template = (
            "train-torchrun" if (stage, settings.launcher) == ("train", "torchrun") else stage
        )
        scripts[stage] = slurm.fill(
            template, _options(settings, stage), settings.setup, sys.executable, snapshot
        )
    return scripts


def submit(config: Config, *, dry_run: bool = False) -> str:
    """Submit the chain, or only write its scripts. Returns what to tell the user."""
    layout, folder = Layout(config), config.output / SLURM
    if set(str(folder)) & set("\n\r%\\"):
        raise InputError(
            f"output: Slurm cannot write logs under {str(folder)!r}. Remove newlines, % and \\."
        )
    check_properties(config)
    states = layout.states()
    # Whether a later stage is stale shows only once the earlier has run, so each is submitted.
    first = next((i for i, s in enumerate(CHAIN) if states.get(s, "done") != "done"), len(CHAIN))
    stages = [s for s in CHAIN[first:] if s in states and (states[s] != "done" or s == "report")]
    if not stages:
        return f"Nothing to submit: {config.output / 'report.html'} is up to date."
    scripts = _scripts(config, stages, folder / "config.yaml")
    if not dry_run and not slurm.available():
        raise InputError(
            "sbatch was not found. Submit from a login node, or use --dry-run or `delta-hpc run`."
        )
    with claim(config.output):
        earlier = submitted_jobs(config.output)
        active = [
            job
            for job, found in slurm.job_states(list(earlier.values())).items()
            if set(found) & set(slurm.ACTIVE)
        ]
        if active:
            raise InputError(
                f"Jobs of an earlier submission are still working on {config.output}. "
                f"Wait for them, or end them: scancel {' '.join(active)}"
            )
        folder.mkdir(exist_ok=True)
        write_text(
            folder / "config.yaml", dump_config(config)
        )  # later edits leave queued jobs alone
        for stage, script in scripts.items():
            write_text(folder / f"{stage}.sbatch", script)
        if dry_run:
            return "\n".join(
                ["Wrote, and did not submit:", *(f"  {folder / s}.sbatch" for s in stages)]
            )
        (config.output / FAILURE).unlink(missing_ok=True)
        jobs = slurm.submit_chain([folder / f"{stage}.sbatch" for stage in stages])
        write_json(folder / JOBS, dict(zip(stages, jobs)))
    slurm.release(jobs[0])
    lines = [f"{stage:8} job {job}" for stage, job in zip(stages, jobs)]
    return "\n".join([*lines, f"Logs go to {folder}. Follow the chain with `delta-hpc status`."])
