"""The one schema behind YAML files, command-line overrides and Python."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from delta_hpc.geometry.frames import Frame
from delta_hpc.models.kinds import kinds

MAX_NEIGHBOURS = 256
MAX_PROPERTIES = 64
MAX_FOLDS = 32


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | Path) else value


def _texts(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return [str(value) if isinstance(value, Path) else value for value in values]
    return _listed(values)


def absolute_pattern(pattern: str, base: Path) -> str:
    """`pattern` below `base`. The name of a file that exists is never read as a pattern."""
    path = Path(pattern).expanduser()
    if (base / path).exists():
        return glob.escape(str(base / path))
    return str(Path(glob.escape(str(base))) / path)


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, strict=True)]
Positive = Annotated[float, Field(gt=0)]
Texts = Annotated[list[str], BeforeValidator(_texts)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Patterns = Annotated[
    Texts,
    Field(min_length=1),
    AfterValidator(lambda patterns: [absolute_pattern(p, Path.cwd()) for p in patterns]),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_assignment=True,
    )

    def given(self, *names: str) -> set[str]:
        return {name for name in names if getattr(self, name) is not None}


class SkyPosition(Section):
    ra: str
    """Column of right ascensions: degrees, or sexagesimal hours."""
    dec: str
    """Column of declinations: degrees, decimal or sexagesimal."""


class Position(Section):
    ra: str | None = None
    """Column of right ascensions: degrees, or sexagesimal hours."""
    dec: str | None = None
    """Column of declinations: degrees, decimal or sexagesimal."""
    redshift: str | None = None
    """Column of redshifts."""
    x: str | None = None
    """Column of x in a box, in Mpc/h."""
    y: str | None = None
    """Column of y."""
    z: str | None = None
    """Column of z, the line of sight."""
    periodic: Positive | None = None
    """The side of a periodic box, in Mpc/h."""

    @model_validator(mode="before")
    @classmethod
    def _side_is_a_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("periodic") is True:
            raise ValueError("periodic is the side of the box in Mpc/h, not true")
        if isinstance(values, dict) and values.get("periodic") is False:
            return values | {"periodic": None}
        return values

    @model_validator(mode="after")
    def _sky_or_box(self) -> Self:
        given = self.given(*type(self).model_fields)
        if given != {"ra", "dec", "redshift"} and given - {"periodic"} != {"x", "y", "z"}:
            raise ValueError(
                f"found {', '.join(sorted(given)) or 'nothing'}. Give ra, dec and redshift, "
                "or x, y and z with an optional periodic"
            )
        return self

    @property
    def sky(self) -> bool:
        return self.ra is not None

    @property
    def columns(self) -> list[str]:
        return [c for c in (self.ra, self.dec, self.redshift, self.x, self.y, self.z) if c]


class Shape(Section):
    e1: str | None = None
    """Column of first ellipticity components."""
    e2: str | None = None
    """Column of second ellipticity components."""
    angle: str | None = None
    """Column of major-axis angles, instead of e1 and e2."""
    unit: Literal["deg", "rad"] | None = None
    """The unit of `angle`."""
    frame: Frame
    """The two axes: angles run from the first toward the second."""
    weight: str | None = None
    """Column of shape weights."""
    kind: Literal["shear", "distortion"] | None = None
    """Whether |e| is (a - b)/(a + b) or (a² - b²)/(a² + b²). Cleaned shapes need it."""

    @model_validator(mode="after")
    def _components_or_angle(self) -> Self:
        given = self.given("e1", "e2", "angle", "unit")
        if given not in ({"e1", "e2"}, {"angle", "unit"}):
            raise ValueError(
                f"found {', '.join(sorted(given)) or 'no columns'}. Give e1 and e2, "
                "or angle and its unit (deg or rad)"
            )
        if self.angle and self.kind:
            raise ValueError("kind describes e1 and e2; remove it where there is only an angle")
        return self

    @property
    def columns(self) -> list[str]:
        return [c for c in (self.e1, self.e2, self.angle, self.weight) if c]


class Duplicates(Section):
    keep: Literal["first", "last", "highest", "lowest"]
    """Which of the rows that share an ID to keep."""
    by: str | None = None
    """The column that `highest` and `lowest` compare."""

    @model_validator(mode="after")
    def _column_where_needed(self) -> Self:
        if (self.keep in ("highest", "lowest")) != (self.by is not None):
            raise ValueError("give `by` with highest or lowest, and not with first or last")
        return self


class Source(Section):
    files: Patterns
    """Files, glob patterns or folders: FITS, Parquet, HDF5, text or HATS."""
    table: str | None = None
    """The FITS extension (name or number) or HDF5 path, where several hold the columns."""
    where: Annotated[Texts, Field(max_length=256)] = []
    """Cuts that a row must pass, such as `ZWARN == 0`, `TYPE in [EXP, DEV]` or `MASK & 6 == 0`."""
    properties: Annotated[Texts, Field(max_length=MAX_PROPERTIES)] = []
    """Columns that the model sees. They must not be changed by lensing."""


class Catalog(Source):
    id: str | None = None
    """Column of IDs. Without it: the row number, over the files in sorted order."""
    position: Position
    shape: Shape | None = None
    truth: Shape | None = None
    """Noise-free orientations, for mocks. It has the keys of `shape`."""
    groups: str | None = None
    """A column with a few values. Each value is scored apart."""
    duplicates: Duplicates | None = None
    """Without it, an ID on two rows is an error."""


class Shapes(Source):
    position: SkyPosition | None = None
    """Match by position."""
    id: str | None = None
    """Instead of `position`: match this column to `catalog.id`."""
    shape: Shape
    """It has the keys of `catalog.shape`."""
    match_arcsec: Annotated[float, Field(gt=0, le=60)] = 1.0
    """The radius of a match by position."""

    @model_validator(mode="after")
    def _one_way_to_match(self) -> Self:
        if len(self.given("position", "id")) != 1:
            raise ValueError("give either position, to match on the sky, or id, to match by ID")
        return self


class FlatCosmology(Section):
    omega_m: Annotated[float, Field(gt=0, le=1)]
    """The matter density of a flat ΛCDM model."""


class Graph(Section):
    k: Annotated[Count, Field(le=MAX_NEIGHBOURS)] | Auto = "auto"
    """Neighbours of each galaxy: 16, or 10 for the `paper` model."""
    max_distance: Positive | Auto | None = "auto"
    """No neighbour is farther, in Mpc/h: 40, or no limit (`null`) for the `paper` model."""
    tile_size: Count | Auto = "auto"
    """Galaxies computed at once. It changes speed and memory, never the result."""


class Model(Section):
    kind: Literal[*kinds()] = "equivariant"  # type: ignore[valid-type]
    """The network."""
    width: Literal[16, 32, 64] = 16
    """Features of each node and edge."""


class Train(Section):
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] = 2
    """Regions of the sky. Each is predicted by a model trained on the others."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the initial weights and every random choice."""
    steps: Count | Auto = "auto"
    """Updates for each fold. `auto` stops when validation does; for `paper` it is 2,000."""
    pretrain_steps: Annotated[int, Field(ge=0)] | Auto = "auto"
    """`paper` only: updates on the first latent vector beforehand. `auto` is as many as `steps`."""
    schedule: Literal["full-batch", "growing", "auto"] = "auto"
    """`growing` starts on parts of the galaxies and ends on all. It is what `auto` means,
    but for `paper`."""


class Predict(Section):
    model: Folder | None = None
    """Another run's output folder: apply its models, and train nothing."""


class Explain(Section):
    repeats: Annotated[int, Field(ge=2, le=100)] = 4
    """Trainings in the permutation test."""
    galaxies: Annotated[int, Field(ge=1000, le=2_000_000)] = 200_000
    """The permutation test trains on compact patches with about this many shapes."""
    density: bool = False
    """Offer local density as a property in the permutation test."""
    sample: Annotated[int, Field(ge=100, le=100_000)] = 4000
    """Galaxies in the UMAP projection."""
    shapley_galaxies: Annotated[int, Field(ge=1, le=10_000)] = 200
    """Galaxies, drawn at random, whose neighbours get Shapley values."""
    shapley_ids: Annotated[Texts, Field(max_length=10_000)] = []
    """IDs of galaxies to use instead of the random ones."""


class Compute(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPUs if there are any."""
    memory_gb: Annotated[float, Field(ge=0.5)] | Auto = "auto"
    """Memory for all processes on one machine. `auto` is 70% of what the job may use."""
    processes: Annotated[Count, Field(le=4096)] | Auto = "auto"
    """Ranks that a plain command starts: one for each GPU, or each core that has enough work."""
    dask_scheduler: str | None = None
    """The address of a `dask.distributed` scheduler whose workers share the file system."""
    neighbours: Literal["auto", "tree", "faiss"] = "auto"
    """The candidate search. `auto` is FAISS where there is a GPU and `faiss-gpu`."""
    kernels: Literal["fused", "plain"] = "fused"
    """`plain` runs the slow PyG definitions of the operations."""


class Slurm(Section):
    site: Literal["generic", "perlmutter"] = "generic"
    """The profile that fills in the keys left out here."""
    account: str | None = None
    """`sbatch --account`."""
    partition: str | None = None
    """`sbatch --partition`."""
    qos: str | None = None
    """`sbatch --qos`."""
    constraint: str | None = None
    """`sbatch --constraint`."""
    nodes: Count = 1
    """Nodes for ingest, graph and train."""
    gpus_per_node: Annotated[int, Field(ge=0)] | None = None
    """GPUs on each node."""
    tasks_per_node: Count | None = None
    """Ranks on each node: one for each GPU, or one."""
    cpus_per_task: Count | None = None
    """Cores for each rank."""
    memory_gb: Positive | None = None
    """Memory to ask for on each node. Without it, the site's default."""
    minutes: Count | None = None
    """The time limit of each job. A job that reaches it saves and requeues itself."""
    warning_seconds: Annotated[Count, Field(le=65535)] | None = None
    """How long before the limit a job saves."""
    launcher: Literal["srun", "torchrun"] = "srun"
    """What starts the training ranks."""
    array_tasks: Count | None = None
    """Tasks of the prediction array. Without it, one for each node."""
    setup: Texts = []
    """Shell lines that each job runs first, such as `module load python`."""


class Config(Section):
    """Everything about a run. `load_config` reads one from a file.

    >>> catalog = {"files": "box.parquet", "position": {"x": "x", "y": "y", "z": "z"}}
    >>> Config(output="runs/a", catalog=catalog, predict={"model": "runs/b"}).train.folds
    2
    """

    output: Folder
    """The folder for everything that the run writes."""
    catalog: Catalog
    shapes: Shapes | None = None
    """A second survey that has the shapes, instead of `catalog.shape`."""
    cosmology: str | FlatCosmology = "desi"
    """`desi`, the name of an astropy cosmology, or `{omega_m: 0.3}`."""
    graph: Graph = Field(default_factory=Graph)
    model: Model = Field(default_factory=Model)
    train: Train = Field(default_factory=Train)
    predict: Predict = Field(default_factory=Predict)
    explain: Explain = Field(default_factory=Explain)
    compute: Compute = Field(default_factory=Compute)
    slurm: Slurm = Field(default_factory=Slurm)

    @field_validator(
        "graph", "model", "train", "predict", "explain", "compute", "slurm", mode="before"
    )
    @classmethod
    def _null_is_empty(cls, section: Any) -> Any:
        """YAML gives null for a section whose keys are all commented out."""
        return {} if section is None else section

    @property
    def shape(self) -> Shape | None:
        return self.shapes.shape if self.shapes else self.catalog.shape

    @property
    def properties(self) -> list[str]:
        return self.catalog.properties + (self.shapes.properties if self.shapes else [])

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        catalog, shapes = self.catalog, self.shapes
        if shapes and catalog.shape:
            raise ValueError("give catalog.shape or shapes, not both")
        if not self.shape and not self.predict.model:
            raise ValueError(
                "there is nothing to learn from. Give catalog.shape or shapes, "
                "or predict.model to apply another run's models"
            )
        if shapes and shapes.position and not catalog.position.sky:
            raise ValueError("shapes.position needs a catalog on the sky; match a box by shapes.id")
        if not catalog.id and (catalog.duplicates or (shapes and shapes.id)):
            raise ValueError("catalog.duplicates and shapes.id need catalog.id")
        own = "shapes.shape" if shapes else "catalog.shape"
        for key, shape in (own, self.shape), ("catalog.truth", catalog.truth):
            if shape and (shape.frame == "x-y") == catalog.position.sky:
                raise ValueError(
                    f"{key}.frame is {shape.frame}, but a box takes x-y, and the sky "
                    "west-north, east-north, north-east or south-east"
                )
        if len(set(self.properties)) < len(self.properties):
            raise ValueError(f"properties names a column twice: {self.properties}")
        return self

    @model_validator(mode="after")
    def _training_suits_model(self) -> Self:
        kind, train = self.model.kind, self.train
        defaults = kinds()[kind]
        if train.schedule not in ("auto", *defaults.schedules):
            raise ValueError(
                f"train.schedule is {train.schedule}, but the {kind} model is always "
                f"{' or '.join(defaults.schedules)}"
            )
        if not defaults.pretrains and train.pretrain_steps not in ("auto", 0):
            able = [name for name, other in kinds().items() if other.pretrains]
            raise ValueError(f"train.pretrain_steps is only for model.kind: {' or '.join(able)}")
        if self.predict.model == self.output:
            raise ValueError("predict.model is this run's own output; name another run's")
        return self
