"""Which models a run uses, and how they are trained: every `auto` of the config, resolved."""

from dataclasses import dataclass, replace
from typing import Any, Self

from delta_hpc.config import Config
from delta_hpc.constants import constants_of
from delta_hpc.graph.neighbourhood import Neighbourhood
from delta_hpc.models.kinds import kinds, model_constants
from delta_hpc.training.schedule import Recipe

SHELLS_KEY = "the shape of the shells"
SELECTION_KEY = "allowing for the selection"


@dataclass(frozen=True)
class Method:
    kind: str
    width: int
    folds: int
    neighbourhood: Neighbourhood
    recipe: Recipe

    @classmethod
    def of(cls, config: Config) -> Self:
        """Spheres suit a box. On the sky, velocities smear them along the line of sight."""
        kind, graph, train = config.model.kind, config.graph, config.train
        defaults = kinds()[kind]
        neighbourhood = Neighbourhood(
            k=defaults.k if graph.k == "auto" else graph.k,
            max_distance=defaults.max_distance
            if graph.max_distance == "auto"
            else graph.max_distance,
            wide=defaults.wide,
            rings=defaults.wide and config.catalog.position.sky,
            selection=defaults.wide,
        )
        recipe = Recipe.of(kind, train.schedule, train.steps, train.pretrain_steps, train.seed)
        return cls(kind, config.model.width, train.folds, neighbourhood, recipe)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """The reverse of `settings`, for models that another run has trained."""
        steps = settings["train.steps"]
        return cls(
            settings["model.kind"],
            settings["model.width"],
            settings["train.folds"],
            Neighbourhood(
                settings["graph.k"],
                settings["graph.max_distance"],
                settings["wide quadrupoles"],
                settings[SHELLS_KEY] == "rings",
                settings[SELECTION_KEY],
            ),
            Recipe(
                growing=settings["train.schedule"] == "growing",
                steps=None if steps == "auto" else steps,
                pretrain_steps=settings["train.pretrain_steps"],
                seed=settings["train.seed"],
            ),
        )

    def of_first_release(self) -> Self:
        """Release 0.1.0 had spheres everywhere, and knew no selection."""
        return replace(
            self, neighbourhood=replace(self.neighbourhood, rings=False, selection=False)
        )

    @property
    def graph_settings(self) -> dict[str, Any]:
        return {
            "graph.k": self.neighbourhood.k,
            "graph.max_distance": self.neighbourhood.max_distance,
            "wide quadrupoles": self.neighbourhood.wide,
            SHELLS_KEY: "rings" if self.neighbourhood.rings else "spheres",
            SELECTION_KEY: self.neighbourhood.selection,
        }

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "model.kind": self.kind,
            "model.width": self.width,
            **self.graph_settings,
            "train.folds": self.folds,
            "train.seed": self.recipe.seed,
            "train.schedule": "growing" if self.recipe.growing else "full-batch",
            "train.steps": self.recipe.steps or "auto",
            "train.pretrain_steps": self.recipe.pretrain_steps,
        }

    @property
    def shell_constants(self) -> dict[str, Any]:
        """Those behind the wide quadrupoles, if the models see them."""
        if not self.neighbourhood.wide:
            return {}
        selection = ["graph/selection.py"] if self.neighbourhood.selection else []
        return constants_of("graph/shells.py", "graph/wide.py", *selection)

    @property
    def prediction_constants(self) -> dict[str, Any]:
        """Those between a catalog and its eta."""
        tiles = constants_of("graph/margins.py", "data/folds.py")
        return self.shell_constants | tiles | model_constants(self.kind, training=False)

    @property
    def training_constants(self) -> dict[str, Any]:
        own = model_constants(self.kind, training=True)
        amplitudes = ["models/amplitudes.py"] if self.neighbourhood.selection else []
        return self.prediction_constants | own | constants_of("training", *amplitudes)
