"""A line of JSON for each step of a fold. This module needs no torch."""

import json
from pathlib import Path
from typing import Any

from delta_hpc.files import write_text


class History:
    def __init__(self, folder: Path, fold: int) -> None:
        self.path = folder / f"history-{fold}.jsonl"

    @property
    def size_bytes(self) -> int:
        return self.path.stat().st_size

    def cut_back_to(self, size_bytes: int) -> None:
        """Forget the steps that came after a checkpoint."""
        kept = self.path.read_text()[:size_bytes] if self.path.exists() else ""
        write_text(self.path, kept[: kept.rfind("\n") + 1])

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps(record) + "\n")


def latest_step(folder: Path) -> dict[str, Any] | None:
    """The record of the last step that a training in `folder` has made."""
    paths = sorted(folder.glob("history-*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    for path in reversed(paths):
        *whole_lines, _ = path.read_text().split("\n")
        if whole_lines:
            return json.loads(whole_lines[-1])
    return None
