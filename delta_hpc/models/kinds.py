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

from delta_hpc.constants import constants_in, source_tree, written_out

if TYPE_CHECKING:
    from delta_hpc.models.interface import Model

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Defaults:
    """What the config's `auto` means for a model. Give each field by name, and written out."""

    k: int
    max_distance: float | None  # Mpc/h
    wide: bool  # whether it sees the wide quadrupoles, and so can allow for the selection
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
                    values = {str(field.arg): written_out(field.value, path) for field in fields}
                    found[path.stem] = Defaults(**values)
    return found


def model_file(kind: str, first_release: bool) -> str:
    """The name, without .py, of the file that defines a model.

    One that has changed since release 0.1.0 keeps its first form in KIND_1.py.
    """
    return f"{kind}_1" if first_release and (FOLDER / f"{kind}_1.py").exists() else kind


def model_class(file: str) -> "type[Model]":
    return import_module(f"{__package__}.{file}").MODEL


@cache
def _imported_files(path: Path) -> set[Path]:
    """The files of this folder that `path` imports from."""
    names = set()
    for statement in source_tree(path).body:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            imported = [f"{statement.module}.{alias.name}" for alias in statement.names]
            names |= {statement.module, *imported}
        elif isinstance(statement, ast.Import):
            names |= {alias.name for alias in statement.names}
    files = {FOLDER / f"{name.removeprefix(f'{__package__}.')}.py" for name in names}
    return {file for file in files if file.exists()}


def model_constants(name: str, *, training: bool) -> dict[str, Any]:
    """The scientific constants of a model's file, and of the files here that it builds on.

    Without `training`, only those that its predictions depend on, given its weights.
    """
    files: set[Path] = set()
    new = {FOLDER / f"{name}.py"}
    while new:
        files |= new
        new = set().union(*map(_imported_files, new)) - files
    constants: dict[str, Any] = {}
    for file in sorted(files):
        for key, constant in constants_in(file).items():
            if training or not constant.training_only:
                constants[f"{file.stem}.{key}"] = constant.value
    return constants
