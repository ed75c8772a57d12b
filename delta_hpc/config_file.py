"""Reading a config and its overrides, and saying what is wrong with them."""

import difflib
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from delta_hpc.config import Config, absolute_pattern
from delta_hpc.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_ALIASES = 16
MAX_DEPTH = 16

Schema = TypeVar("Schema", bound=BaseModel)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        depth = aliases = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH or aliases > MAX_ALIASES:
                raise InputError(
                    f"{origin} is past the limits of {MAX_DEPTH} levels and {MAX_ALIASES} aliases."
                )
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def _anchor_paths(values: dict[str, Any], base: Path) -> None:
    for holder, key in (values, "output"), (values.get("predict"), "model"):
        if isinstance(holder, dict) and isinstance(holder.get(key), str | int):
            holder[key] = base / Path(str(holder[key])).expanduser()
    for source in values.get("catalog"), values.get("shapes"):
        files = source.get("files") if isinstance(source, dict) else None
        files = [files] if isinstance(files, str) else files
        if source and isinstance(files, list) and all(isinstance(name, str) for name in files):
            source["files"] = [absolute_pattern(name, base) for name in files]


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override. Write KEY=VALUE: train.seed=3.")
        *sections, last = key.split(".")
        holder = values
        for section in sections:
            inner = holder.get(section)
            holder[section] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[section]
        holder[last] = text if last == "output" else _parse(text, f"The value of {key}")
    return values


def _locate(schema: type[BaseModel], location: tuple[Any, ...]) -> tuple[str, list[str]]:
    """The dotted key, without pydantic's labels of union members, and its section's keys."""
    parts, known = [], list(schema.model_fields)
    section: Any = schema
    for part in location:
        if section is None or part == section.__name__ or part == "str":
            continue
        parts.append(str(part))
        known, field = list(section.model_fields), section.model_fields.get(part)
        options = (field.annotation, *get_args(field.annotation)) if field else ()
        section = next((o for o in options if hasattr(o, "model_fields")), None)
    return ".".join(parts), known


def validate(schema: type[Schema], values: dict[str, Any], origin: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors()[:20]:
            key, known = _locate(schema, problem["loc"])
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(key.rpartition(".")[2], known, 1)
                hint = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}."
                message = f"unknown key. {hint}"
            elif problem["type"] == "missing":
                message = "this key is required"
            elif problem["type"] == "model_type":
                message = f"expected a mapping of keys; found {reprlib.repr(problem['input'])}"
            elif problem["type"] != "value_error":
                message += f"; found {reprlib.repr(problem['input'])}"
            if key.endswith(".frame") and (problem["type"] == "missing" or not problem["input"]):
                message = (
                    "a frame is never guessed. Give west-north, east-north, north-east, "
                    "south-east or x-y"
                )
            problems.setdefault(key, f"{key}: {message}" if key else message)
        raise InputError(f"{origin}: " + "\n  ".join(problems.values())) from error


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML config, with overrides such as ``train.seed=3``.

    Paths in the file are relative to it; paths in overrides, to the working directory.
    """
    path = Path(path)
    try:
        with path.open("rb") as stream:
            text = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from error
    if len(text) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the 1 MiB limit for a config. Is it a catalog?")
    values = _parse(text, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no keys. `delta-hpc init FILE` prints a config.")
    _anchor_paths(values, path.absolute().parent)
    return validate(Config, apply_overrides(values, overrides), str(path))


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
