"""A stage's folder: built under `partial/`, recorded, and only then moved into place."""

import shutil
from contextlib import suppress
from pathlib import Path

from delta_hpc.checksums import RECEIPT_SUFFIX, checksum, receipt_path, receipted_files
from delta_hpc.config_file import dump_config
from delta_hpc.errors import DeltaError
from delta_hpc.files import UNFINISHED_SUFFIX, atomic, flush_to_disk, write_text
from delta_hpc.workflow import previous, upgrade
from delta_hpc.workflow.layout import FAILURE, PARTIAL, RESOLVED
from delta_hpc.workflow.records import CONFIG_COPY, RECORD, Record, stored_files
from delta_hpc.workflow.run import Run
from delta_hpc.workflow.stage import Stage, Values


def begin(run: Run, stage: Stage) -> Path:
    """The folder to work in. It holds whatever an interrupted try has finished."""
    folder = run.partial(stage.name)
    folder.parent.mkdir(exist_ok=True)
    if not folder.exists():
        upgrade.adopt_unfinished(run, stage, folder)
    folder.mkdir(exist_ok=True)
    (folder / RECORD).unlink(missing_ok=True)
    write_text(folder / CONFIG_COPY, dump_config(run.config))
    return folder


def discard(folder: Path) -> None:
    """Remove a folder of `partial/`, and `partial/` with it if nothing else is there."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()


def seal(run: Run, stage: Stage, folder: Path, summary: Values) -> None:
    """Write the record, once everything that it lists is on the disk and as it was written."""
    for leftover in list(folder.rglob(f"*{UNFINISHED_SUFFIX}")):  # of writers that were killed
        leftover.unlink()
    files = {
        name: path for name, path in stored_files(folder).items() if path.suffix != RECEIPT_SUFFIX
    }
    checksums = {name: checksum(path) for name, path in files.items()}
    for name in receipted_files(folder) & set(files):
        if not receipt_path(files[name], checksums[name]).exists():
            files[name].unlink()
            raise DeltaError(
                f"{files[name]} was damaged after it was written, and has been removed. Run "
                f"`delta-hpc {stage.name}` on the whole config to redo it."
            )
    for path in *files.values(), *{path.parent for path in files.values()}:
        flush_to_disk(path)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    Record(run.ingredients(stage.name), stage.labels(run), summary, sizes, checksums).write(folder)


def reuse(run: Run, stage: Stage, source: Path) -> Path:
    """A sealed folder with the result that `previous.find` found. The source stays as it is."""
    folder = run.partial(stage.name)
    record = run.record_in(source)
    if record is None:
        raise FileNotFoundError(source / RECORD)
    if source != folder:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name in record.sizes:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source / name, folder / name)
    write_text(folder / CONFIG_COPY, dump_config(run.config))
    if stage.relabel and record.labels != stage.labels(run):
        stage.relabel(run, folder)
    seal(run, stage, folder, record.summary)
    return folder


def publish(run: Run, stage: Stage, sealed: Path) -> None:
    """Move a sealed folder into place. The results of later stages stay until they are redone."""
    root, place = run.root, run.root / stage.folder
    for receipt in list(sealed.glob(f".*{RECEIPT_SUFFIX}")):
        receipt.unlink()
    retired = root / PARTIAL / f"retired-{stage.folder}"
    shutil.rmtree(retired, ignore_errors=True)
    if place.exists() and not previous.keep_if_needed(run, stage, sealed):
        place.rename(retired)  # in one move, so that no reader sees half of it
    sealed.rename(place)
    flush_to_disk(root)
    for name in stage.exports:
        with atomic(root / name) as scratch:
            shutil.copyfile(place / name, scratch)
    (root / FAILURE).unlink(missing_ok=True)
    write_text(root / RESOLVED, dump_config(run.config))
    for other in list((root / PARTIAL).glob(f"{stage.folder}-*")):
        # An unfinished training stays, for the day that its config comes back.
        if not (stage.precious and any(other.glob(previous.WEIGHTS))):
            shutil.rmtree(other)
    discard(retired)
