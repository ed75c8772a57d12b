"""Print docs/configuration.md from the schema."""

import json
from typing import get_args

from pydantic import BaseModel

from delta_hpc.config import Config, Shape
from delta_hpc.mocks.settings import Box, Survey

INTRODUCTION = """\
# Configuration

<!-- Generated: python tools/config_reference.py > docs/configuration.md -->

One schema serves YAML files, overrides such as `train.seed=3`, and `delta_hpc.Config`. An
override's value is read as YAML. Paths in a file are relative to that file, and paths in an
override to the working directory. Unknown keys are refused. `compute`, `slurm` and
`graph.tile_size` never make a stage stale.

A config needs `output`, `catalog.files`, `catalog.position`, and one of `catalog.shape`, `shapes`
and `predict.model`. A key marked *required* is required only if its section is given.
"""


def choices(schema):
    options = [*schema.get("enum", []), *[schema.get("const")] * ("const" in schema)]
    return options + [option for each in schema.get("anyOf", []) for option in choices(each)]


def default(field):
    if field.is_required():
        return "*required*"
    if field.default_factory or field.default in (None, []):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def rows(model, prefix=""):
    schemas = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        kinds = field.annotation, *get_args(field.annotation)
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        meaning, options = " ".join((field.description or "").split()), choices(schemas[name])
        meaning = meaning.replace("|", r"\|")
        if len(options) > 1:
            meaning += f" One of {', '.join(f'`{option}`' for option in options)}."
        if meaning:
            yield f"| `{prefix}{name}` | {default(field)} | {meaning} |"
        if section and (section is not Shape or prefix + name == "catalog.shape"):
            yield from rows(section, f"{prefix}{name}.")


def page():
    tables = {
        "Runs": Config,
        "`delta-hpc mock FOLDER KEY=VALUE`": Box,
        "`delta-hpc mock FOLDER --survey KEY=VALUE`": Survey,
    }
    head = "| Key | Default | Meaning |", "| --- | --- | --- |"
    return INTRODUCTION + "".join(
        "\n".join(["", f"## {title}", "", *head, *rows(model), ""])
        for title, model in tables.items()
    )


if __name__ == "__main__":
    print(page(), end="")
