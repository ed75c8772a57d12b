"""`previous/`: results that were replaced but are too costly to lose, and finding them again."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from delta_hpc.console import say
from delta_hpc.errors import InputError
from delta_hpc.workflow import upgrade
from delta_hpc.workflow.layout import PARTIAL, PREVIOUS, RESOLVED
from delta_hpc.workflow.records import CONFIG_COPY, Record, stored_files
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.stage import Stage
from delta_hpc.workflow.table import TABLE

WEIGHTS = "*.safetensors"  # the files that make a folder too costly to lose


def _results_in(run: Run, place: str, stage: Stage) -> Iterator[tuple[Path, Record]]:
    """The whole ones in `previous/` or `partial/`, the highest number first."""
    folders = (run.root / place).glob(f"{stage.folder}-*")
    for folder in sorted(folders, key=lambda path: (len(path.name), path.name), reverse=True):
        with suppress(InputError):  # one that cannot be read must not stop other work
            if record := run.record_in(folder):
                yield folder, record


def known_results(run: Run, stage: Stage) -> list[tuple[Path, Record]]:
    """Every whole result that could serve, the likeliest first."""
    # There a crash has come between the record and the move.
    results = list(_results_in(run, PARTIAL, stage))
    if stage.precious:
        if record := run.record(stage.name):
            results.append((run.folder(stage.name), record))
        results += _results_in(run, PREVIOUS, stage)
    return results


def find(run: Run, stage: Stage) -> Path | None:
    """A whole, undamaged folder that was made from just what the stage would be made from now."""
    fingerprint = run.ingredients(stage.name).fingerprint
    for folder, record in known_results(run, stage):
        same = record.ingredients.fingerprint == fingerprint
        if (same or upgrade.is_current(run, stage, record)) and not run.damaged_file(
            folder, record
        ):
            return folder
    return None


def _is_twin(run: Run, record: Record, folder: Path) -> bool:
    """Whether `folder` holds the same weights, from the same ingredients, undamaged."""
    other = run.record_in(folder)
    return (
        other is not None
        and other.ingredients == record.ingredients
        and other.digest(WEIGHTS) == record.digest(WEIGHTS)
        and not run.damaged_file(folder, other)
    )


def _describe(run: Run, stage: Stage, record: Record, source: Path, kept: Path) -> None:
    """Put beside a kept result its config, and the metrics and report that were made from it."""
    config = source / CONFIG_COPY
    for later in TABLE:
        made = run.record(later.name)
        made_from = made.ingredients.inputs.get(f"the result of {stage.name}") if made else None
        if later.exports and made_from == record.digest():
            folder = run.folder(later.name)
            for name in later.exports:
                with suppress(FileNotFoundError):
                    shutil.copyfile(folder / name, kept / name)
            if (folder / CONFIG_COPY).exists():
                config = folder / CONFIG_COPY
    with suppress(FileNotFoundError):
        shutil.copyfile(config, kept / RESOLVED)


def keep_if_needed(run: Run, stage: Stage, replacement: Path) -> bool:
    """Move the result in place to `previous/`, if it is precious or holds someone else's files.

    Returns whether it was moved.
    """
    place = run.root / stage.folder
    record = run.record_in(place)
    only_ours = record is not None and set(stored_files(place)) <= set(record.sizes)
    if record and only_ours:
        if not stage.precious or _is_twin(run, record, replacement):
            return False
        for folder, _ in _results_in(run, PREVIOUS, stage):
            if _is_twin(run, record, folder):
                _describe(run, stage, record, place, folder)
                return False
    names = (run.root / PREVIOUS / f"{stage.folder}-{number}" for number in count(1))
    kept = next(name for name in names if not name.exists())
    kept.parent.mkdir(exist_ok=True)
    place.rename(kept)
    if record:
        _describe(run, stage, record, kept, kept)
    say(f"  the earlier {stage.folder} folder is kept as {kept}")
    return True
