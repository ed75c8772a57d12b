"""What a run has done: the summary at a command's end, and `delta-hpc status`."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

from delta_hpc.analysis import verdict
from delta_hpc.cluster import slurm
from delta_hpc.cluster.claim import is_locked
from delta_hpc.config import Config
from delta_hpc.errors import Interrupted
from delta_hpc.files import read_json
from delta_hpc.layout import FAILURE, SLURM, Layout
from delta_hpc.pipeline import LOCK
from delta_hpc.submit import submitted_jobs

LOG_LINES = 6


def summary(config: Config, stage: str) -> str:
    layout, root = Layout(config), config.output
    lines = verdict.data_lines(layout.record("ingest")["summary"])
    places = {stage: layout.folder("report" if stage == "run" else stage)}
    if stage in ("run", "evaluate", "explain", "report"):
        metrics = read_json(root / "metrics.json")
        lines += [verdict.headline(metrics), *(f"Warning: {w}" for w in verdict.warnings(metrics))]
        lines += verdict.result_lines(metrics)
        places = {
            "predictions": layout.folder("predict"),
            "metrics": root / "metrics.json",
            "report": root / "report.html",
        }
    return "\n".join(
        ["", *lines, "", *(f"{name:12} {path}" for name, path in places.items() if path.exists())]
    )


def _progress(layout: Layout, stage: str) -> str:
    folder = layout.output(stage).partial
    if stage == "predict":
        return f"{len(list(folder.glob('tile-*.parquet')))} tiles written"
    for history in sorted(folder.glob("history-*.jsonl"), key=lambda p: -p.stat().st_mtime_ns):
        with suppress(IndexError, ValueError):  # its last line may be half written
            record = json.loads(history.read_text().split("\n")[-2])
            return f"fold {record['fold']}, step {record['step']}"
    return ""


def _log_tail(root: Path, job: str) -> list[str]:
    logs = sorted([*(root / SLURM).glob(f"*-{job}.log"), *(root / SLURM).glob(f"*-{job}_*.log")])
    tails = {log: log.read_text(errors="replace").splitlines()[-LOG_LINES:] for log in logs}
    failed = [log for log in logs if any("error" in line.lower() for line in tails[log])]
    return [
        line
        for log in (failed or logs)[:1]
        for line in (f"  From {log}:", *(f"    {t}" for t in tails[log]))
    ]


def describe_status(config: Config) -> str:
    layout, root = Layout(config), config.output
    jobs = submitted_jobs(root)
    job_states = slurm.job_states(list(jobs.values()))
    failure = read_json(root / FAILURE) if (root / FAILURE).exists() else None
    running, lines, causes = is_locked(root / LOCK), [], []
    for stage, state in layout.states().items():
        notes = []
        if state == "done":
            record = layout.record(stage)["summary"]
            notes += [f"{record['seconds']:.0f} s", record.get("ran_on")]
        elif state == "started":
            notes.append(_progress(layout, stage))
            state = "running" if running else "stopped"
        elif stage == "explain":
            notes.append("optional")
        if failure and failure["stage"] == stage and state not in ("done", "running"):
            state = "failed" if failure["exit_status"] != Interrupted.exit_status else state
            causes.append(f"{stage}: {failure['cause']}")
        if job := jobs.get(stage):
            counts = Counter(job_states[job])
            found = [f"{n} {name}" if counts.total() > 1 else name for name, n in counts.items()]
            notes.append(f"job {job}: {', '.join(found) or 'no longer known to Slurm'}")
            if state != "done" and not set(counts) & set(slurm.ACTIVE):
                causes += _log_tail(root, job)
        lines.append(f"{stage:9} {state:8} {'; '.join(filter(None, notes))}".rstrip())
    return "\n".join([*lines, *([""] if causes else []), *causes])
