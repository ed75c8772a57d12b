"""zarr folders."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import LocalStore

from delta_hpc.errors import InputError
from delta_hpc.ingest.readers import arrays
from delta_hpc.ingest.readers.common import Block, Description, Request, Span


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        yield zarr.open_group(LocalStore(path, read_only=True), mode="r", use_consolidated=False)
    except InputError:
        raise
    except (ValueError, RuntimeError, KeyError, TypeError) as error:  # each codec has its own
        raise OSError(f"it is not a readable zarr group of columns ({error})") from error


def _tables(path: Path, root: Any) -> arrays.Tables:
    for metadata in [*path.rglob(".zarray"), *path.rglob("zarr.json")]:
        described = json.loads(metadata.read_bytes())
        codecs = [described.get(key) for key in ("compressor", "filters", "codecs")]
        if "pickle" in json.dumps(codecs).lower():  # reading it could run any code
            raise InputError(
                f"the array {metadata.parent.name!r} is pickled, and pickles are never opened. "
                "Save it as numbers or text."
            )
    members = sorted(root.members(max_depth=None), key=lambda member: member[0])
    return arrays.find_tables(m for m in members if isinstance(m[1], zarr.Array))


def describe(path: Path, request: Request) -> Description:
    with _open(path) as root:
        return arrays.describe(root, _tables(path, root))


def spans(path: Path, request: Request) -> Iterator[Span]:
    with _open(path) as root:
        yield from arrays.spans(_tables(path, root), request)


def read(path: Path, request: Request, span: Span) -> Iterator[Block]:
    with _open(path) as root:
        block = arrays.read(root, span)
    yield block
