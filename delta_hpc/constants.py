"""The constants that shape results, and how a stage learns them.

A stage is stale when one of its constants changes. Importing the modules that hold them would load
torch and Numba, and make a rerun with nothing to do take seconds. So they are read from the source.
"""

import ast
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

PACKAGE = Path(__file__).parent

Value = TypeVar("Value")


def scientific(value: Value) -> Value:
    """Mark a constant that changes results, as in ``SOFTENING = scientific(0.05)``.

    The value must be written out: numbers, text, and lists or dicts of them. Its name must be the
    only one of its stage. A change of code that changes results raises a constant too, by custom
    one whose name ends in REVISION.
    """
    return value


@cache
def source_tree(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), path)


def _marked_value(expression: ast.expr) -> ast.expr | None:
    for node in ast.walk(expression):
        match node:
            case ast.Call(func=ast.Name(id="scientific"), args=[value]):
                return value
    return None


@cache
def constants_in(path: Path) -> dict[str, Any]:
    """The marked constants of one source file, by name."""
    if b"scientific(" not in path.read_bytes():
        return {}
    found = {}
    for statement in source_tree(path).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=expression):
                if value := _marked_value(expression):
                    found[name] = ast.literal_eval(value)
    return found


def constants_of(*places: str) -> dict[str, Any]:
    """The marked constants of some files or folders of this package.

    >>> constants_of("graph/wide.py")["KNOTS"][-1]
    40
    """
    found: dict[str, Any] = {}
    for place in places:
        path = PACKAGE / place
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            found |= constants_in(file)
    return found
