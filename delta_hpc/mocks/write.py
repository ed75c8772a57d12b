"""A mock and its config, in a folder of their own."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from delta_hpc.errors import InputError
from delta_hpc.mocks.box import write_box
from delta_hpc.mocks.settings import Box, Survey
from delta_hpc.mocks.survey import write_survey


def write_mock(
    mock: Box | Survey, folder: Path, more_sections: dict[str, Any] | None = None
) -> Path:
    """Returns the config's path. A folder that already holds this very mock is left as it is."""
    config = folder / "config.yaml"
    heading = f"# delta-hpc mock: {mock.model_dump_json()}\n"
    if config.is_file() and config.read_bytes().startswith(heading.encode()):
        return config
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Name a new one for this mock.")
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".mock-", dir=folder))
    try:
        sections = (
            write_box(mock, scratch) if isinstance(mock, Box) else write_survey(mock, scratch)
        )
        for made in list(scratch.iterdir()):
            made.rename(folder / made.name)
    finally:
        shutil.rmtree(scratch)
    sections |= more_sections or {}
    text = yaml.safe_dump({"output": "run", **sections}, sort_keys=False, default_flow_style=None)
    config.write_text(heading + text)
    return config
