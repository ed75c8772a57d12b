"""A stage's folder: built under `partial/`, recorded last, then moved into place."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from delta_hpc.console import say
from delta_hpc.files import UNFINISHED_SUFFIX, atomic, check_format, read_json, write_json
from delta_hpc.hashing import digest

FORMAT = 1
RECORD = "_stage.json"  # Parquet readers skip names that start with _
PARTIAL, PREVIOUS = "partial", "previous"


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(files)}


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / RECORD).exists():
        return None
    record = read_json(folder / RECORD)
    check_format(folder, record.get("format"), FORMAT)
    return record


def damage(folder: Path, record: dict[str, Any]) -> str | None:
    """A recorded file that is gone or has another size, as after a purge of scratch space."""
    for name, size_bytes in record["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size_bytes:
            return name
    return None


def _set_aside(folder: Path, root: Path) -> None:
    names = (root / PREVIOUS / f"{folder.name}-{number}" for number in count(1))
    target = next(name for name in names if not name.exists())
    target.parent.mkdir(exist_ok=True)
    folder.rename(target)
    say(f"  the earlier {folder.name} folder is kept as {target}")


def retire(root: Path, name: str, *, precious: bool) -> None:
    """Take a finished result away. Trained models, and files that are not ours, are only moved."""
    folder = root / name
    if not folder.exists():
        return
    record = read_record(folder)
    for export in record["exports"] if record else []:
        (root / export).unlink(missing_ok=True)
    if precious or record is None or set(_sizes(folder)) - set(record["files"]):
        _set_aside(folder, root)
        return
    doomed = root / PARTIAL / f"{name}-retired"  # in one move, so that no reader sees half of it
    shutil.rmtree(doomed, ignore_errors=True)
    doomed.parent.mkdir(exist_ok=True)
    shutil.rmtree(folder.rename(doomed))


@dataclass(frozen=True)
class Output:
    root: Path
    name: str
    inputs: dict[str, Any]  # digests of what earlier stages made
    settings: dict[str, Any]
    exports: tuple[str, ...] = ()  # files that are copied up into `root`
    precious: bool = False

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.inputs, self.settings])

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def partial(self) -> Path:
        """Named by fingerprint, so work on other inputs or settings is never mixed in."""
        return self.root / PARTIAL / f"{self.name}-{self.fingerprint[:12]}"

    def state(self) -> str:
        """done, stale, damaged, started or missing."""
        record = read_record(self.path)
        if record and record["fingerprint"] == self.fingerprint:
            whole = not damage(self.path, record) and all(
                (self.root / e).exists() for e in self.exports
            )
            return "done" if whole else "damaged"
        return "started" if self.partial.exists() else "stale" if record else "missing"

    def begin(self) -> None:
        self.partial.mkdir(parents=True, exist_ok=True)

    def commit(self, summary: dict[str, Any]) -> None:
        for pattern in f"*{UNFINISHED_SUFFIX}", "*.partial":  # left by killed writers: ours, zarr's
            for leftover in self.partial.rglob(pattern):
                leftover.unlink(missing_ok=True)
        record = {
            "format": FORMAT,
            "fingerprint": self.fingerprint,
            "inputs": self.inputs,
            "settings": self.settings,
            "summary": summary,
            "exports": self.exports,
            "files": _sizes(self.partial),
        }
        write_json(self.partial / RECORD, record)
        retire(self.root, self.name, precious=self.precious)
        for export in self.exports:
            with atomic(self.root / export) as scratch:
                shutil.copyfile(self.partial / export, scratch)
        self.partial.rename(self.path)
        for abandoned in (self.root / PARTIAL).glob(f"{self.name}-*"):
            if self.precious and any(abandoned.glob("*.safetensors")):
                _set_aside(abandoned, self.root)
            else:
                shutil.rmtree(abandoned)
