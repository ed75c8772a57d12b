"""The constants that shape results, and how a stage learns them.

A stage is stale when one of its constants changes. Importing the modules that hold them would load
torch and Numba, and make a rerun with nothing to do take seconds. So they are read from the source.
"""

import ast
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from delta_hpc.errors import DeltaError

PACKAGE = Path(__file__).parent

Value = TypeVar("Value")


def scientific(value: Value) -> Value:
    """Mark a constant that changes results, as in ``SOFTENING = scientific(0.05)``.

    The value must be written out: numbers, text, and lists or dicts of them. Its name must be the
    only one of its stage. A change of code that changes results raises a constant too, by custom
    one whose name ends in REVISION.
    """
    return value


def training_only(value: Value) -> Value:
    """`scientific`, for a model's constant that its trained weights can be applied without."""
    return value


class Constant(NamedTuple):
    value: Any
    training_only: bool


@cache
def source_tree(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), path)


def written_out(expression: ast.expr, path: Path) -> Any:
    try:
        return ast.literal_eval(expression)
    except ValueError as error:
        raise DeltaError(
            f"{path}, line {expression.lineno}: write out the value of {ast.unparse(expression)}. "
            "It is read from the source, where nothing is computed."
        ) from error


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _marks(node: ast.AST) -> list[ast.Call]:
    names = scientific.__name__, training_only.__name__
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if _called(call) in names]


@cache
def constants_in(path: Path) -> dict[str, Constant]:
    """The marked constants of one source file, by name."""
    source = path.read_bytes()
    if b"scientific(" not in source and b"training_only(" not in source:
        return {}
    found = {}
    for statement in source_tree(path).body:
        match statement, _marks(statement):
            case _, []:
                continue
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), [mark]:
                for_training = _called(mark) == training_only.__name__
                found[name] = Constant(written_out(mark.args[0], path), for_training)
            case _, [mark, *_]:
                raise DeltaError(
                    f"{path}, line {mark.lineno}: give {ast.unparse(mark)} a name of its own at "
                    "the top of the file. Only there is a change to it noticed."
                )
    return found


def constants_of(*places: str) -> dict[str, Any]:
    """The marked constants of some files or folders of this package.

    >>> constants_of("graph/shells.py")["KNOTS"][-1]
    40
    """
    found: dict[str, Any] = {}
    for place in places:
        path = PACKAGE / place
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            found |= {name: each.value for name, each in constants_in(file).items()}
    return found
