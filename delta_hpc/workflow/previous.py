"""`previous/`: results that were replaced but are too costly to lose, and finding them again."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from delta_hpc.console import say
from delta_hpc.errors import InputError
from delta_hpc.workflow import upgrade
from delta_hpc.workflow.layout import PREVIOUS, RESOLVED
from delta_hpc.workflow.records import CONFIG_COPY, Record, stored_files
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.stage import Stage
from delta_hpc.workflow.table import TABLE


def _kept(run: Run, stage: Stage) -> Iterator[tuple[Path, Record]]:
    """The newest first."""
    folders = (run.root / PREVIOUS).glob(f"{stage.folder}-*")
    for folder in sorted(folders, key=lambda path: (len(path.name), path.name), reverse=True):
        with suppress(InputError):  # one that cannot be read must not stop other work
            if record := run.record_in(folder):
                yield folder, record


def known_results(run: Run, stage: Stage) -> list[tuple[Path, Record]]:
    """A precious stage's result in place, and then those that were kept."""
    record = run.record(stage.name)
    in_place = [(run.folder(stage.name), record)] if record else []
    return in_place + list(_kept(run, stage))


def find(run: Run, stage: Stage) -> Path | None:
    """A whole, undamaged folder that was made from just what the stage would be made from now."""
    partial = run.partial(stage.name)
    candidates = known_results(run, stage) if stage.precious else []
    if sealed := run.record_in(partial):  # a crash came between its record and its move
        candidates.insert(0, (partial, sealed))
    fingerprint = run.ingredients(stage.name).fingerprint
    for folder, record in candidates:
        same = record.ingredients.fingerprint == fingerprint or upgrade.is_current(run, record)
        if same and not run.damaged_file(folder, record):
            return folder
    return None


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
        if not stage.precious:
            return False
        copies = [(replacement, run.record_in(replacement)), *_kept(run, stage)]
        for folder, other in copies:
            same = other and other.digest("*.safetensors") == record.digest("*.safetensors")
            if other and same and not run.damaged_file(folder, other):
                if folder != replacement:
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
