"""What describes a set of trained models. Reading it needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.numpy

from delta_hpc.errors import InputError
from delta_hpc.files import atomic, check_format, read_json, write_json
from delta_hpc.geometry.cells import Cells
from delta_hpc.graph.folds import FoldMap
from delta_hpc.graph.neighbourhood import Neighbourhood

if TYPE_CHECKING:
    from delta_hpc.model.egnn import Network
    from delta_hpc.ops.interface import Ops

FORMAT = 1
DESCRIPTION, FOLD_MAP, HISTORY = "models.json", "folds.safetensors", "history.jsonl"


@dataclass(frozen=True)
class Architecture:
    kind: str
    width: int
    property_mean: list[float]
    property_spread: list[float]

    def build(self, ops: "Ops", seed: int = 0) -> "Network":
        import torch

        from delta_hpc.model.equivariant import EquivariantNetwork
        from delta_hpc.model.paper import PaperNetwork

        network = PaperNetwork if self.kind == "paper" else EquivariantNetwork
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return network(ops, self.width, self.property_mean, self.property_spread)


def weights_path(folder: Path, fold: int) -> Path:
    return folder / f"fold-{fold}.safetensors"


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it.") from error


def write_tensors(path: Path, arrays: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays))


@dataclass(frozen=True)
class Models:
    """One network for each fold, in `folder`."""

    folder: Path
    architecture: Architecture
    around: Neighbourhood
    properties: list[str]
    shape: dict[str, Any]  # frame, kind and angles_only of the shapes that were learnt
    fold_map: FoldMap
    fits: list[dict[str, Any]]  # for each fold: its amplitude, and how its training went

    def save(self) -> None:
        folds = self.fold_map
        write_tensors(self.folder / FOLD_MAP, {"cells": folds.cells, "regions": folds.regions})
        described = {
            "format": FORMAT,
            "architecture": vars(self.architecture),
            "neighbourhood": vars(self.around),
            "properties": self.properties,
            "shape": self.shape,
            "grid": vars(folds.grid),
            "fits": self.fits,
        }
        write_json(self.folder / DESCRIPTION, described)

    @classmethod
    def load(cls, folder: Path) -> "Models":
        found = read_json(folder / DESCRIPTION)
        check_format(folder, found.get("format"), FORMAT)
        arrays = read_tensors(folder / FOLD_MAP)
        folds = FoldMap(
            Cells(**found["grid"]), arrays["cells"], arrays["regions"], len(found["fits"])
        )
        return cls(
            folder,
            Architecture(**found["architecture"]),
            Neighbourhood(**found["neighbourhood"]),
            found["properties"],
            found["shape"],
            folds,
            found["fits"],
        )

    def network(self, fold: int, ops: "Ops", device: str) -> "Network":
        import torch

        network, arrays = (
            self.architecture.build(ops),
            read_tensors(weights_path(self.folder, fold)),
        )
        network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return network.to(device).requires_grad_(False)
