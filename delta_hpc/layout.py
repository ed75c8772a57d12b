"""What each stage is made from, and so whether it is done, stale or missing."""

import hashlib
import os
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from delta_hpc.catalog.locate import find_files
from delta_hpc.config import Config, Source
from delta_hpc.engine.schedule import Recipe
from delta_hpc.errors import InputError
from delta_hpc.files import read_json
from delta_hpc.graph.neighbourhood import DEFAULTS, Neighbourhood
from delta_hpc.hashing import digest
from delta_hpc.outputs import PARTIAL, PREVIOUS, Output, damage, read_record, retire

if TYPE_CHECKING:
    from delta_hpc.catalog.store import Store

FOLDERS = {
    "ingest": "catalog",
    "graph": "graph",
    "train": "models",
    "predict": "predictions",
    "evaluate": "evaluation",
    "explain": "explanation",
    "report": "figures",
}
EXPORTS = {"evaluate": ("metrics.json",), "report": ("report.html",)}
NEEDS = {
    "ingest": (),
    "graph": ("ingest",),
    "train": ("ingest",),
    "predict": ("ingest", "train"),
    "evaluate": ("predict",),
    "explain": ("ingest", "train"),
    "report": ("evaluate",),
}
STORE, RESOLVED, FAILURE, SLURM = "store.zarr", "config.resolved.yaml", "failure.json", "slurm"
RESERVED = (
    *FOLDERS.values(),
    "metrics.json",
    "report.html",
    RESOLVED,
    FAILURE,
    PARTIAL,
    PREVIOUS,
    SLURM,
)


def weights_digest(folder: Path) -> str:
    files = sorted(folder.glob("*.safetensors"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class Layout:
    def __init__(self, config: Config) -> None:
        self.config, self.root = config, config.output

    def folder(self, stage: str) -> Path:
        return self.root / FOLDERS[stage]

    def record(self, stage: str) -> dict[str, Any]:
        return read_record(self.folder(stage)) or {}

    def store(self, stage: str) -> "Store":
        from delta_hpc.catalog.store import Store

        return Store(self.folder(stage) / STORE)

    @cached_property
    def models_folder(self) -> Path:
        other = self.config.predict.model
        if other is None:
            return self.folder("train")
        folder = other / FOLDERS["train"] if (other / FOLDERS["train"]).is_dir() else other
        record = read_record(folder)
        if record is None or "models.json" not in record["files"]:
            raise InputError(
                f"predict.model: {other} holds no finished models. Name the output folder of a "
                "run whose train stage is done."
            )
        if broken := damage(folder, record):
            raise InputError(f"predict.model: {folder / broken} is missing or damaged. Restore it.")
        return folder

    @cached_property
    def around(self) -> Neighbourhood:
        given = self.config.graph.model_dump(include={"k", "max_distance"})
        given = {key: value for key, value in given.items() if value != "auto"}
        if self.config.predict.model is None:
            return replace(DEFAULTS[self.config.model.kind], **given)
        models = read_json(self.models_folder / "models.json")
        for key, value in given.items():
            if value != models["neighbourhood"][key]:
                raise InputError(
                    f"graph.{key} is {value}, but the models of predict.model were trained with "
                    f"{models['neighbourhood'][key]}. Leave the key out."
                )
        if [p.lower() for p in models["properties"]] != [p.lower() for p in self.config.properties]:
            raise InputError(
                f"The models of predict.model need the properties {models['properties']}, in "
                f"that order, but this config gives {self.config.properties}."
            )
        return Neighbourhood(**models["neighbourhood"])

    @property
    def recipe(self) -> Recipe:
        train = self.config.train
        return Recipe.of(
            self.config.model.kind, train.schedule, train.steps, train.pretrain_steps, train.seed
        )

    def _files(self, key: str, source: Source) -> str:
        stats = [(path, path.stat()) for path in find_files(source.files, f"{key}.files")]
        # Relative, so that a run can be moved together with its data.
        return digest([(os.path.relpath(p, self.root), s.st_size, s.st_mtime_ns) for p, s in stats])

    @cached_property
    def _ingest_settings(self) -> dict[str, Any]:
        """Keys at their defaults are left out, so that a new key does not make old stores stale."""
        config = self.config
        settings = config.model_dump(
            mode="json", include={"catalog", "shapes", "cosmology"}, exclude_defaults=True
        )
        for key, source in ("catalog", config.catalog), ("shapes", config.shapes):
            if source:
                settings[key]["files"] = self._files(key, source)
        return settings

    def _inputs(self, stage: str) -> dict[str, Any]:
        if stage == "ingest":
            return {}
        digests = self.record("ingest")["summary"]["digests"]
        if stage in ("graph", "train"):
            return {"catalog": digests["positions" if stage == "graph" else "training"]}
        if stage in ("predict", "explain"):
            return {"catalog": digests["all"], "models": weights_digest(self.models_folder)}
        if stage == "evaluate":
            return {"predictions": self.record("predict")["fingerprint"]}
        return {s: self.record(s).get("fingerprint") for s in ("ingest", "evaluate", "explain")}

    def _settings(self, stage: str) -> dict[str, Any]:
        config = self.config
        if stage == "ingest":
            return self._ingest_settings
        if stage == "graph":
            return asdict(self.around)
        if stage == "train":
            settings = config.model.model_dump() | {"folds": config.train.folds}
            return settings | asdict(self.around) | asdict(self.recipe)
        if stage == "explain":
            return config.explain.model_dump()
        return asdict(self.around) if stage == "predict" else {}

    def output(self, stage: str) -> Output:
        """The stages that it needs must be done."""
        inputs, settings, exports = (
            self._inputs(stage),
            self._settings(stage),
            EXPORTS.get(stage, ()),
        )
        return Output(
            self.root, FOLDERS[stage], inputs, settings, exports, precious=stage == "train"
        )

    def needs(self, stage: str) -> list[str]:
        return [s for s in NEEDS[stage] if s != "train" or self.config.predict.model is None]

    def states(self) -> dict[str, str]:
        states: dict[str, str] = {}
        for stage in FOLDERS:
            if stage == "train" and self.config.predict.model:
                continue
            if all(states[needed] == "done" for needed in self.needs(stage)):
                states[stage] = self.output(stage).state()
            else:
                states[stage] = "stale" if self.record(stage) else "missing"
        return states

    def retire_outdated(self, after: str) -> None:
        """Take away later results that were made from what the stage `after` has just replaced."""
        for stage in list(FOLDERS)[list(FOLDERS).index(after) + 1 :]:
            made_from = self.record(stage).get("inputs")
            possible = all(self.record(needed) for needed in self.needs(stage))
            if made_from is not None and (not possible or made_from != self._inputs(stage)):
                retire(self.root, FOLDERS[stage], precious=stage == "train")
