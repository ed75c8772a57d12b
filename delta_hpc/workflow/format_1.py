"""The migration of a stage's record from version 1, which release 0.1.0 wrote.

That version listed no checksums and no constants, and described its inputs by digests that cannot
be turned into today's. So the checksums are taken now, the constants are those of that release,
and the old digests stay in the summary, where `upgrade.py` compares them with what is on disk.
"""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from delta_hpc.checksums import checksum
from delta_hpc.files import read_json
from delta_hpc.workflow.keys import flattened
from delta_hpc.workflow.method import SELECTION_KEY, SHELLS_KEY
from delta_hpc.workflow.stage import Values

ORIGINAL = "format_1"  # the summary's key for the old fingerprint, inputs and settings
UNKNOWN_INPUTS = {"what release 0.1.0 made it from": None}
CONSTANTS = Path(__file__).with_name("format_1_constants.json")


def weights_digest(folder: Path) -> str:
    files = sorted(folder.glob("*.safetensors"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _settings(old: Values) -> Values:
    if "catalog" in old:
        return {key: value for key, value in flattened(old).items() if not key.endswith(".files")}
    if "repeats" in old:
        return flattened({"explain": old})
    settings = {}
    if "k" in old:
        settings["graph.k"] = old["k"]
        settings["graph.max_distance"] = old["max_distance"]
        settings["wide quadrupoles"] = old["wide"]
        settings[SHELLS_KEY] = "spheres"
        settings[SELECTION_KEY] = False
    if "seed" in old:
        settings["model.kind"] = old["kind"]
        settings["model.width"] = old["width"]
        settings["train.folds"] = old["folds"]
        settings["train.start"] = "scratch"
        settings["train.seed"] = old["seed"]
        settings["train.schedule"] = "growing" if old["growing"] else "full-batch"
        settings["train.steps"] = old["steps"] or "auto"
        settings["train.pretrain_steps"] = old["pretrain_steps"]
    return settings


def _weights_have_changed(models: Path) -> bool:
    """Trained weights are nearly all other than 0, and the predictions beside them hold their
    digest."""
    for path in models.glob("fold-*.safetensors"):
        if path.read_bytes().count(0) > path.stat().st_size / 3:
            return True
    witness = models.with_name("predictions") / "_stage.json"
    config = models.with_name("config.resolved.yaml")
    if models.name != "models" or not witness.exists():
        return False
    if config.exists() and yaml.safe_load(config.read_bytes())["predict"]["model"]:
        return False  # they were made with another run's models
    predictions = read_json(witness)
    original = predictions["summary"].get(ORIGINAL, predictions)
    return original.get("inputs", {}).get("models") not in (None, weights_digest(models))


def record_from_format_1(old: dict[str, Any], path: Path) -> dict[str, Any]:
    folder = path.parent
    checksums = {
        name: checksum(folder / name) if (folder / name).is_file() else "missing"
        for name in old["files"]
    }
    labels: Values = {}
    if "models.json" in old["files"]:
        labels = {"shape.frame": None, "shape.kind": None, "properties": []}
        if checksums["models.json"] != "missing":
            models = read_json(folder / "models.json")
            labels["shape.frame"] = models["shape"]["frame"]
            labels["shape.kind"] = models["shape"]["kind"]
            labels["properties"] = models["properties"]
        if _weights_have_changed(folder):
            checksums |= {name: "changed" for name in checksums if name.endswith(".safetensors")}
    original = {key: old[key] for key in ("fingerprint", "inputs", "settings")}
    return {
        "ingredients": {
            "settings": _settings(old["settings"]),
            "inputs": UNKNOWN_INPUTS,
            "constants": read_json(CONSTANTS),
        },
        "labels": labels,
        "summary": old["summary"] | {ORIGINAL: original},
        "files": old["files"],
        "checksums": checksums,
    }
