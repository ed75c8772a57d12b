"""The one schema behind YAML files, command-line overrides and Python."""

import glob
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from delta_hpc.geometry.frames import Frame
from delta_hpc.models.kinds import kinds

MAX_NEIGHBOURS = 256
MAX_PROPERTIES = 64
MAX_CLASSES = 32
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
    """Column of right ascensions: numbers, or sexagesimal hours."""
    dec: str
    """Column of declinations: numbers, or sexagesimal degrees."""
    unit: Literal["deg", "rad"] | None = None
    """Of `ra` and `dec`. Without it: the unit that the file states, or else degrees."""
    ra_unit: Literal["hour", "deg", "rad"] | None = None
    """Of `ra` alone, where it differs from `unit`."""


class Position(Section):
    ra: str | None = None
    """Column of right ascensions: numbers, or sexagesimal hours."""
    dec: str | None = None
    """Column of declinations: numbers, or sexagesimal degrees."""
    redshift: str | None = None
    """Column of spectroscopic redshifts."""
    x: str | None = None
    """Column of comoving x in a box."""
    y: str | None = None
    """Column of y."""
    z: str | None = None
    """Column of z."""
    unit: Literal["deg", "rad", "Mpc/h", "kpc/h", "Mpc", "kpc"] | None = None
    """Of `ra` and `dec`, or of `x`, `y`, `z` and `periodic`. Without it: the unit that the file
    states, or else degrees or Mpc/h."""
    ra_unit: Literal["hour", "deg", "rad"] | None = None
    """Of `ra` alone, where it differs from `unit`."""
    h: Annotated[float, Field(gt=0, le=2)] | None = None
    """H0 over 100 km/s/Mpc. Only lengths in Mpc or kpc need it."""
    periodic: Positive | None = None
    """The side of a periodic box: in `unit` if that is given, and otherwise in Mpc/h."""
    line_of_sight: Literal["x", "y", "z"] = "z"
    """The axis along which a box is seen. `x` and `y` need shapes that are given as `axis`."""

    @field_validator("periodic", mode="before")
    @classmethod
    def _side_is_a_length(cls, side: Any) -> Any:
        if side is True:
            raise ValueError("periodic is the side of the box, not true")
        return None if side is False else side

    @model_validator(mode="after")
    def _sky_or_box(self) -> Self:
        given = self.given("ra", "dec", "redshift", "x", "y", "z", "periodic")
        if given != {"ra", "dec", "redshift"} and given - {"periodic"} != {"x", "y", "z"}:
            raise ValueError(
                f"found {', '.join(sorted(given)) or 'nothing'}. Give ra, dec and redshift, "
                "or x, y and z with an optional periodic"
            )
        return self

    @model_validator(mode="after")
    def _units_suit_the_space(self) -> Self:
        if self.unit and (self.unit in ("deg", "rad")) != self.sky:
            raise ValueError(
                f"unit is {self.unit}, but the sky takes deg or rad, and a box a length: Mpc/h"
            )
        if self.sky and (self.h or self.line_of_sight != "z"):
            raise ValueError("h and line_of_sight are only for a box")
        if self.ra_unit and not self.sky:
            raise ValueError("ra_unit is only for the sky")
        if self.unit in ("Mpc", "kpc") and not self.h:
            raise ValueError(f"lengths in {self.unit} need h, as in h: 0.7")
        if self.h and self.unit in ("Mpc/h", "kpc/h"):
            raise ValueError(f"lengths in {self.unit} need no h; remove it")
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
    axis_ratio: str | None = None
    """Column of minor over major axes. With `angle`, it gives an ellipticity."""
    axis: Annotated[list[str], Field(min_length=3, max_length=3)] | None = None
    """In a box: the three columns of the major axis, along `position`'s x, y and z."""
    frame: Frame
    """The two axes: angles run from the first toward the second."""
    weight: str | None = None
    """Column of shape weights."""
    kind: Literal["shear", "distortion"] | None = None
    """Whether |e| is (a - b)/(a + b) or (a² - b²)/(a² + b²). Cleaned shapes need it.
    With `axis_ratio` it is `shear` unless given."""

    @model_validator(mode="after")
    def _one_way_to_give_it(self) -> Self:
        given = self.given("e1", "e2", "angle", "unit", "axis_ratio", "axis")
        if given not in ({"e1", "e2"}, {"axis"}) and given - {"axis_ratio"} != {"angle", "unit"}:
            raise ValueError(
                f"found {', '.join(sorted(given)) or 'no columns'}. Give e1 and e2; or angle and "
                "its unit (deg or rad), with an optional axis_ratio; or axis"
            )
        if self.angles_only and self.kind:
            raise ValueError("kind describes |e|; remove it where there is only an angle or axis")
        return self

    @property
    def angles_only(self) -> bool:
        """Whether it gives only a direction, and no size of the ellipticity."""
        return self.e1 is None and self.axis_ratio is None

    @property
    def columns(self) -> list[str]:
        named = self.e1, self.e2, self.angle, self.axis_ratio, *(self.axis or []), self.weight
        return [column for column in named if column]


class Colour(Section):
    name: str
    """What a colour is called."""
    fluxes: Annotated[list[str], Field(min_length=2, max_length=2)]
    """Two columns of fluxes. The colour is -2.5 log10 of their ratio, where both are positive."""

    @model_validator(mode="after")
    def _two_fluxes(self) -> Self:
        if self.fluxes[0].lower() == self.fluxes[1].lower():
            raise ValueError("a colour needs two different fluxes")
        return self


class Classes(Section):
    name: str
    """A column of classes."""
    classes: Annotated[list[str], Field(min_length=1, max_length=MAX_CLASSES)]
    """Its classes. Give them where some are numbers, or where a catalog lacks one."""


def _kind_of_property(value: Any) -> str:
    if isinstance(value, Section):
        return type(value).__name__
    if isinstance(value, dict):
        return "Classes" if "classes" in value else "Colour"
    return "str"


Property = Annotated[
    Annotated[str, Tag("str")]
    | Annotated[Colour, Tag("Colour")]
    | Annotated[Classes, Tag("Classes")],
    Discriminator(_kind_of_property),
]


class Duplicates(Section):
    keep: Literal["first", "last", "highest", "lowest", "all"]
    """Which of the rows that share an ID or a position to keep. `all` is only for positions."""
    by: str | None = None
    """The column that `highest` and `lowest` compare."""

    @model_validator(mode="after")
    def _column_where_needed(self) -> Self:
        if (self.keep in ("highest", "lowest")) != (self.by is not None):
            raise ValueError("give `by` with highest or lowest, and only with those")
        return self


class Source(Section):
    files: Patterns
    """Files, glob patterns or folders, in any of the [formats](files.md)."""
    table: str | None = None
    """The FITS extension (name or number) or HDF5 path, where several hold the columns."""
    where: Annotated[Texts, Field(max_length=256)] = []
    """Cuts that a row must pass, such as `ZWARN == 0`, `TYPE in [EXP, DEV]` or `MASK & 6 == 0`."""
    properties: Annotated[
        list[Property], BeforeValidator(_listed), Field(max_length=MAX_PROPERTIES)
    ] = []
    """What the model sees: columns, colours or classes. Lensing must not change them."""

    @property
    def property_names(self) -> list[str]:
        return [each if isinstance(each, str) else each.name for each in self.properties]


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
    """Without it, an ID on two rows is an error, and so is a position that over 1% repeat."""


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


def _axis_order(columns: list[str]) -> list[int] | None:
    """[1, 2, 0] for names such as Y, Z, X or A[1], A[2], A[0]; None if they do not tell."""
    names = [re.sub(r"\(\d+\)$", "", column).lower() for column in columns]
    for letters in zip(*names):
        if "".join(sorted(letters)) in ("xyz", "012", "123"):
            return [sorted(letters).index(letter) for letter in letters]
    return None


def _check_shape_suits_position(key: str, shape: Shape, position: Position) -> None:
    if shape.axis and position.sky:
        raise ValueError(f"{key}.axis is only for a box")
    if (shape.frame == "x-y") == position.sky:
        raise ValueError(
            f"{key}.frame is {shape.frame}, but a box takes x-y, and the sky "
            "west-north, east-north, north-east or south-east"
        )
    if position.line_of_sight != "z" and not shape.axis:
        raise ValueError(
            f"line_of_sight is {position.line_of_sight}, but {key} is already projected. Give it "
            "as axis, or name the columns of its plane as position's x and y"
        )
    if shape.axis:
        orders = _axis_order(position.columns), _axis_order(shape.axis)
        if None not in orders and orders[0] != orders[1]:
            raise ValueError(
                f"{key}.axis is {shape.axis}, but the position is {position.columns}. Give both "
                "in one order, and choose the view with position.line_of_sight"
            )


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
        """Their names. One that holds classes becomes several of the model's inputs."""
        return self.catalog.property_names + (self.shapes.property_names if self.shapes else [])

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
        if shapes and shapes.id and not catalog.id:
            raise ValueError("shapes.id needs catalog.id")
        own = "shapes.shape" if shapes else "catalog.shape"
        for key, shape in (own, self.shape), ("catalog.truth", catalog.truth):
            if shape:
                _check_shape_suits_position(key, shape, catalog.position)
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
