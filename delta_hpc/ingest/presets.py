"""What is known of each survey's files, from `presets.yaml`."""

import re
from functools import cache
from importlib import resources
from typing import Any

import yaml

from delta_hpc.config import Config
from delta_hpc.errors import InputError

_UNLENSED = re.compile(r".*(colou?r|_?minus_?|flux_?ratio|surface_?bright).*", re.IGNORECASE)


@cache
def presets() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(resources.files(__package__).joinpath("presets.yaml").read_bytes())


def check_properties(config: Config) -> None:
    """Refuse an input through which the model could learn lensing, or the answer itself."""
    shapes = filter(None, [config.shape, config.catalog.truth])
    own = {column.lower() for shape in shapes for column in shape.columns}
    lensed = "|".join(
        pattern for preset in presets().values() for pattern in preset.get("lensed", [])
    )
    for name in config.properties:
        if name.lower() in own or (
            re.fullmatch(lensed, name.lower()) and not _UNLENSED.fullmatch(name)
        ):
            what = (
                "is a shape column"
                if name.lower() in own
                else "is a flux, size or shape, which lensing changes"
            )
            raise InputError(
                f"properties: {name!r} {what}. The model would learn lensing from it, and remove "
                "it with the alignments. Use colours, surface brightness or size ratios."
            )
