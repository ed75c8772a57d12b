"""Telling whether what release 0.1.0 stored is up to date, by working out its old fingerprints."""

import os
import shutil
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from delta_hpc.checksums import checksum, receipt_path
from delta_hpc.data.schema import Column
from delta_hpc.errors import InputError
from delta_hpc.files import read_json
from delta_hpc.formats import VERSION_KEY
from delta_hpc.hashing import digest
from delta_hpc.workflow import format_1
from delta_hpc.workflow.format_1 import ORIGINAL, UNKNOWN_INPUTS
from delta_hpc.workflow.keys import flattened
from delta_hpc.workflow.layout import PARTIAL, PREVIOUS, RESOLVED
from delta_hpc.workflow.records import CONFIG_COPY, RECORD, Ingredients, Record
from delta_hpc.workflow.stage import Stage, Values
from delta_hpc.workflow.table import STAGES, TABLE

if TYPE_CHECKING:
    from delta_hpc.workflow.run import Run


def _original(record: Record | None) -> Values:
    return record.summary.get(ORIGINAL, {}) if record else {}


def _was_made_from_what_is_there(run: "Run", stage: str, original: Values) -> bool:
    if stage == "ingest":
        for key, paths in run.input_files.items():
            stats = [(os.path.relpath(path, run.root), path.stat()) for path in paths]
            listing = digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])
            if flattened(original["settings"]).get(key) != listing:
                return False
        return True

    def fingerprint(name: str) -> str | None:
        return _original(run.record(name)).get("fingerprint")

    catalog = run.result("ingest").summary.get("digests", {})
    inputs: Values
    if stage == "graph":
        inputs = {"catalog": catalog.get("positions")}
    elif stage == "train":
        inputs = {"catalog": catalog.get("training")}
    elif stage in ("predict", "explain"):
        models = format_1.weights_digest(run.models_folder)
        inputs = {"catalog": catalog.get("all"), "models": models}
    elif stage == "evaluate":
        inputs = {"predictions": fingerprint("predict")}
    else:  # an explanation of that release is out of date, and so is a report that shows one
        inputs = {name: fingerprint(name) for name in ("ingest", "evaluate")} | {"explain": None}
    return inputs == original["inputs"]


def _constants_then(now: Values) -> Values:
    """What release 0.1.0 had for the constants that a stage has `now`."""
    return {name: value for name, value in read_json(format_1.CONSTANTS).items() if name in now}


def link_records(run: "Run") -> None:
    """Fill `run.upgraded` with the old records in place, each tied to what it was made from."""
    for stage in TABLE:
        record = run.record(stage.name)
        if not record or record.ingredients.inputs != UNKNOWN_INPUTS:
            continue
        run.upgraded[stage.name] = record
        with suppress(InputError):  # something that it was made from is gone
            constants = _constants_then(stage.constants(run))
            then = replace(record.ingredients, constants=constants)
            run.upgraded[stage.name] = replace(record, ingredients=then)
            if _was_made_from_what_is_there(run, stage.name, _original(record)):
                now = run.ingredients(stage.name)
                # The report had no settings of its own.
                then = Ingredients(then.settings or now.settings, now.inputs, constants)
                run.upgraded[stage.name] = replace(record, ingredients=then)


def store_upgraded_records(run: "Run") -> None:
    """From here on their checksums are checked. Each gets the config of the run that made it."""
    for name, record in reversed(run.upgraded.items()):
        folder = run.root / STAGES[name].folder
        if (run.root / RESOLVED).exists() and not (folder / CONFIG_COPY).exists():
            shutil.copyfile(run.root / RESOLVED, folder / CONFIG_COPY)
        record.write(folder)
    run.upgraded.clear()
    for path in (run.root / PREVIOUS).glob(f"*/{RECORD}"):
        with suppress(InputError):
            if read_json(path).get(VERSION_KEY) == 1 and (kept := Record.read(path.parent)):
                kept.write(path.parent)


def _training_fingerprints(run: "Run", labels: list[Values]) -> list[str]:
    """What release 0.1.0 would call this config's models, with each of these labels."""
    catalog, method = run.store("ingest"), run.method
    attributes = catalog.attributes
    columns = Column.POSITION, Column.E, Column.WEIGHT, Column.PROPERTIES
    checksums = [
        [zlib.crc32(catalog.chunk(c, chunk).tobytes()) if c in catalog else None for c in columns]
        for chunk in range(catalog.chunks)
    ]
    settings = {"kind": method.kind, "width": method.width, "folds": method.folds}
    settings |= {key: getattr(method.neighbourhood, key) for key in ("k", "max_distance", "wide")}
    settings |= vars(method.recipe) | {"paper": method.kind == "paper"}
    fingerprints = []
    for each in labels:
        shape = {
            "frame": each["shape.frame"],
            "kind": each["shape.kind"],
            "angles_only": bool(attributes.shape and attributes.shape.angles_only),
        }
        described = [vars(attributes.space), vars(attributes.cells), shape, each["properties"]]
        fingerprints.append(digest([{"catalog": digest([checksums, described])}, settings]))
    return fingerprints


def _trains_as_then(run: "Run") -> bool:
    now = run.ingredients("train").constants
    return _constants_then(now) == now


def is_current(run: "Run", stage: Stage, record: Record) -> bool:
    """Whether these are old models that this config would train again."""
    if stage.name != "train" or not _original(record):
        return False
    if record.ingredients.settings != run.method.settings or not _trains_as_then(run):
        return False
    return _original(record)["fingerprint"] in _training_fingerprints(run, [record.labels])


def _unfinished(run: "Run") -> Path | None:
    """The folder of checkpoints that release 0.1.0 left for this config, if there is one."""
    train = STAGES["train"]
    old = [
        path
        for place in (PARTIAL, PREVIOUS)
        for path in (run.root / place).glob(f"{train.folder}-*")
        if not any((path / name).exists() for name in (RECORD, CONFIG_COPY))
    ]
    if not old or run.method != run.method.of_first_release() or not _trains_as_then(run):
        return None
    labels = [train.labels(run) | {"shape.kind": kind} for kind in (None, "shear", "distortion")]
    names = tuple(f"{train.folder}-{each[:12]}" for each in _training_fingerprints(run, labels))
    return next((path for path in old if path.name.startswith(names)), None)


def adopt_unfinished(run: "Run", stage: Stage, folder: Path) -> None:
    """Make `folder` of those checkpoints. The other stages are quick to redo."""
    if stage.name == "train" and (found := _unfinished(run)):
        for finished in *found.glob("fold-*"), *found.glob("fit-*"):
            receipt_path(finished, checksum(finished)).touch()
        found.rename(folder)


def holds_first_models(run: "Run") -> bool:
    """Whether the output holds models of this config, finished or not, by release 0.1.0's method.

    Those stay in use with the settings that they were trained with. `run.method` must be that one.
    """
    config, train = run.config, STAGES["train"]
    if config.catalog.randoms or config.catalog.weight or config.tracers:
        return False
    folders = [run.root / train.folder, *run.root.glob(f"*/{train.folder}-*")]
    records = []
    for folder in folders:
        with suppress(InputError):
            if (record := run.record_in(folder)) and record.ingredients.settings == train.settings(
                run
            ):
                records.append(record)
    if not records and all((folder / RECORD).exists() for folder in folders[1:]):
        return False
    try:
        now = run.ingredients("train")
        return (
            any(record.ingredients == now or is_current(run, train, record) for record in records)
            or run.partial("train").exists()
            or _unfinished(run) is not None
        )
    except InputError:  # there is no catalog yet to tell by
        return bool(records)
