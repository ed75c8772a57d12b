"""A finished stage's record: what it was made from, and the size and checksum of each file."""

import json
import reprlib
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Self

from delta_hpc.checksums import checksum
from delta_hpc.errors import InputError
from delta_hpc.formats import VERSION_KEY, Format
from delta_hpc.hashing import digest
from delta_hpc.workflow.format_1 import UNKNOWN_INPUTS, record_from_format_1
from delta_hpc.workflow.stage import Values

RECORD_FORMAT = Format(migrations=(record_from_format_1,))
# Parquet readers skip names that start with _
RECORD = "_stage.json"
CONFIG_COPY = "_config.yaml"  # the config that made the folder; it is for people, and never read


class DamagedRecord(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged. Restore it.")


def _changed_keys(before: Values, now: Values) -> list[str]:
    return [key for key in now | before if key not in before or before[key] != now.get(key, ...)]


def describe_changes(before: Values, now: Values) -> list[str]:
    """Such as "train.seed was 0, and is now 1"."""
    short = reprlib.Repr()
    short.maxstring = 80

    def text(values: Values, key: str) -> str:
        return short.repr(values[key]) if key in values else "not set"

    return [
        f"{key} was {text(before, key)}, and is now {text(now, key)}"
        for key in _changed_keys(before, now)
    ]


@dataclass(frozen=True)
class Ingredients:
    """What a result is made from. `Stage` explains the three."""

    settings: Values
    inputs: Values
    constants: Values

    @classmethod
    def as_stored(cls, settings: Values, inputs: Values, constants: Values) -> Self:
        """With the values that a record would give back, such as lists for tuples."""
        return cls(*json.loads(json.dumps([settings, inputs, constants])))

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.settings, self.inputs, self.constants])

    def changes_since(self, before: "Ingredients") -> list[str]:
        """In words, for `status`."""
        changes = describe_changes(before.settings, self.settings)
        for name in _changed_keys(before.inputs, self.inputs):
            if before.inputs == UNKNOWN_INPUTS:
                changes.append("its inputs have changed since release 0.1.0 made it")
                break
            if name not in before.inputs:
                changes.append(f"{name} is new")
            elif name not in self.inputs:
                changes.append(f"{name} is gone")
            else:
                changes.append(f"{name} has changed")
        if names := _changed_keys(before.constants, self.constants):
            changes.append(
                f"this version of delta-hpc does it differently ({', '.join(names[:3])})"
            )
        return changes


def stored_files(folder: Path) -> dict[str, Path]:
    """The files that a record of `folder` would list, by their names there."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path for path in paths}
    return {name: path for name, path in files.items() if name not in (RECORD, CONFIG_COPY)}


@dataclass(frozen=True)
class Record:
    ingredients: Ingredients
    labels: Values
    summary: Values
    sizes: dict[str, int]  # in bytes
    checksums: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / RECORD
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise DamagedRecord(path) from error
        stated = stored.pop("checksum", None)
        version = stored.get(VERSION_KEY, 0)
        from_first_release = version == 1 and stated is None  # it wrote no checksum
        if version <= RECORD_FORMAT.version and not from_first_release and stated != digest(stored):
            raise DamagedRecord(path)
        content = RECORD_FORMAT.opened(stored, path)
        ingredients = Ingredients(**content["ingredients"])
        sizes, checksums = content["files"], content["checksums"]
        return cls(ingredients, content["labels"], content["summary"], sizes, checksums)

    def write(self, folder: Path) -> None:
        content = {
            "fingerprint": self.ingredients.fingerprint,
            "ingredients": asdict(self.ingredients),
            "labels": self.labels,
            "summary": self.summary,
            "files": self.sizes,
            "checksums": self.checksums,
        }
        as_read_back = json.loads(json.dumps(RECORD_FORMAT.stamped(content)))
        RECORD_FORMAT.write(folder / RECORD, content | {"checksum": digest(as_read_back)})

    def digest(self, pattern: str = "*") -> str:
        """Of the contents of the files whose names match."""
        chosen = {name: value for name, value in self.checksums.items() if fnmatch(name, pattern)}
        return digest(chosen)[:16]

    def is_intact(self, name: str, path: Path) -> bool:
        """Whether `path` holds what the file `name` did when it was recorded."""
        return (
            path.is_file()
            and path.stat().st_size == self.sizes[name]
            and checksum(path) == self.checksums[name]
        )

    def damaged_file(self, folder: Path) -> Path | None:
        """A file that is gone or has changed, as after a purge of scratch space."""
        paths = {name: folder / name for name in self.sizes}
        return next((path for name, path in paths.items() if not self.is_intact(name, path)), None)
