"""Checkpoints: the last two of a fold, so that one that is damaged costs only some steps."""

import json
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from delta_hpc.console import say
from delta_hpc.errors import InputError
from delta_hpc.formats import Format
from delta_hpc.models.trained import read_tensors, write_tensors

# Its content is the state, with the arrays under the key `arrays`.
CHECKPOINT_FORMAT = Format()
INTERVAL_S = 5.0
COST_SHARE = 0.005  # on a slow file system the interval grows to keep this


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


class Checkpoints:
    def __init__(self, folder: Path, fold: int) -> None:
        self.folder = folder
        self.prefix = f"checkpoint-{fold}-"
        self.spent_s = 0.0
        self._next_s = time.monotonic() + INTERVAL_S

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.prefix}*.safetensors"))

    def due(self) -> bool:
        return time.monotonic() >= self._next_s

    def save(self, step: int, arrays: dict[str, np.ndarray], state: dict[str, Any]) -> None:
        start_s = time.monotonic()
        text = json.dumps(CHECKPOINT_FORMAT.stamped(state)).encode()
        arrays = arrays | {"state": np.frombuffer(text, np.uint8)}
        path = self.folder / f"{self.prefix}{step:07d}.safetensors"
        write_tensors(path, arrays | {"checksum": np.array([_checksum(arrays)])})
        for old in [other for other in self.paths() if other < path][:-1]:
            old.unlink()
        cost_s = time.monotonic() - start_s
        self.spent_s += cost_s
        self._next_s = time.monotonic() + max(INTERVAL_S, cost_s / COST_SHARE)

    def newest_sound(self) -> str | None:
        for path in reversed(self.paths()):
            try:
                self.load(path.name)
            except _Damaged:
                say(f"  {path} is damaged; going back to before it")
            else:
                return path.name
        return None

    def load(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        try:
            arrays = read_tensors(self.folder / name)
        except InputError as error:
            raise _Damaged(str(error)) from error
        if arrays.pop("checksum", [None])[0] != _checksum(arrays):
            raise _Damaged(f"{self.folder / name} fails its checksum.")
        state = json.loads(arrays.pop("state").tobytes())
        state = CHECKPOINT_FORMAT.opened(state | {"arrays": arrays}, self.folder / name)
        return state.pop("arrays"), state

    def remove(self) -> None:
        for path in self.paths():
            path.unlink()


class _Damaged(InputError):
    pass
