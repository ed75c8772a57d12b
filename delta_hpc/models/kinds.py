"""The kinds of model, and what each declares. This module needs no torch.

Every file of this folder that sets `DEFAULTS = Defaults(...)` is a kind, named after the file. Its
`MODEL` is its subclass of `interface.Model`. The declaration is read from the source, so that
checking a config, or a rerun with nothing to do, does not import torch.
"""

import ast
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from delta_hpc.constants import constants_in, source_tree

if TYPE_CHECKING:
    from delta_hpc.models.interface import Model

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Defaults:
    """What the config's `auto` means for a model. Give each field by name, and written out."""

    k: int
    max_distance: float | None  # Mpc/h
    wide: bool  # whether it sees the wide quadrupoles
    schedules: tuple[str, ...] = ("growing", "full-batch")  # that suit it; the first is `auto`
    steps: int | None = None  # None: until validation stops improving
    pretrains: bool = False  # whether `Model.loss` has a pre-training phase


@cache
def kinds() -> dict[str, Defaults]:
    found = {}
    for path in sorted(FOLDER.glob("*.py")):
        if b"\nDEFAULTS = " not in path.read_bytes():
            continue
        for statement in source_tree(path).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="DEFAULTS")], value=ast.Call(keywords=fields)):
                    values = {str(field.arg): ast.literal_eval(field.value) for field in fields}
                    found[path.stem] = Defaults(**values)
    return found


def model_class(kind: str) -> "type[Model]":
    return import_module(f"{__package__}.{kind}").MODEL


def _imported_files(path: Path) -> set[Path]:
    """The files of this folder that `path` imports from."""
    names = set()
    for statement in source_tree(path).body:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            imported = [f"{statement.module}.{alias.name}" for alias in statement.names]
            names |= {statement.module, *imported}
    files = {FOLDER / f"{name.removeprefix(f'{__package__}.')}.py" for name in names}
    return {file for file in files if file.exists()}


@cache
def model_constants(kind: str) -> dict[str, Any]:
    """The scientific constants of a model's file, and of the files here that it builds on."""
    files: set[Path] = set()
    new = {FOLDER / f"{kind}.py"}
    while new:
        files |= new
        new = set().union(*map(_imported_files, new)) - files
    constants: dict[str, Any] = {}
    for file in sorted(files):
        for name, value in constants_in(file).items():
            constants[f"{file.stem}.{name}"] = value
    return constants
