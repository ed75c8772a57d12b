import pytest
import yaml
from support import SKY, SKY_SHAPE

from delta_hpc import InputError, load_config
from delta_hpc.config_file import dump_config

MINIMAL = yaml.safe_dump(
    {"output": "out", "catalog": {"files": ["data/*.fits"], "position": SKY, "shape": SKY_SHAPE}}
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a [1]").mkdir()
    (tmp_path / "a [1]/config.yaml").write_text("\ufeff" + MINIMAL.replace("\n", "\r\n"))
    return tmp_path / "a [1]/config.yaml"


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(
    path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = load_config(
        path,
        [
            "train.seed=3",
            "graph.max_distance=null",
            "predict.model=other",
            "catalog.where=[a == 1]",
        ],
    )
    assert config.output == path.with_name("out") and config.predict.model == tmp_path / "other"
    assert config.catalog.files == [f"{tmp_path}/a [[]1]/data/*.fits"]
    assert (config.train.seed, config.graph.max_distance, config.catalog.where) == (
        3,
        None,
        ["a == 1"],
    )
    (tmp_path / "resolved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "resolved.yaml").model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.sed=3", "train.sed: unknown key. Did you mean seed"),
        ("graph.k=100000", "graph.k: .*256; found 100000"),
        ("graph.k=0", "graph.k: "),
        ("train.folds=1", "train.folds: "),
        ("graph.max_distance=.nan", "graph.max_distance: "),
        ("catalog.shape.frame=null", "never guessed"),
        ("catalog.shape.frame=x-y", "a box takes x-y"),
        ("catalog.shape={angle: PA, frame: north-east}", "its unit"),
        ("catalog.shape=null", "nothing to learn from"),
        ("catalog.position.x=x", "ra, dec and redshift"),
        ("catalog.position={x: x, y: y, z: z, periodic: true}", "side of the box"),
        ("cosmology={omega_m: 3}", "cosmology"),
        ("train.pretrain_steps=5", "only for model.kind: paper"),
        ("seed", "KEY=VALUE"),
        ("slurm.minutes=1:30:00", "slurm.minutes: "),
        ("catalog.where=&a [*a]", "alias stands within"),
        ("catalog.position.unit=kpc/h", "the sky takes deg or rad"),
        ("catalog.position.line_of_sight=x", "only for a box"),
        ("catalog.position={x: x, y: y, z: z, ra_unit: hour}", "only for the sky"),
        ("catalog.position={x: x, y: y, z: z, unit: Mpc}", "need h"),
        ("catalog.position={x: x, y: y, z: z, unit: Mpc/h, h: 0.7}", "need no h"),
        ("catalog.shape={axis: [a, b, c], frame: x-y}", "only for a box"),
        ("catalog.shape={axis: [a, b], frame: x-y}", "catalog.shape.axis: .*3 items"),
        ("catalog.shape.axis_ratio=q", "Give e1 and e2"),
        ("catalog.properties=[{name: c, flux: [a, b]}]", "properties.0.flux: .*mean fluxes"),
        ("catalog.properties=[{name: c, fluxes: [a, A]}]", "two different fluxes"),
        ("catalog.properties=[c, {name: c, fluxes: [a, b]}]", "twice"),
        ("train.seed=!!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, message, path):
    with pytest.raises(InputError, match=message):
        load_config(path, [override])


@pytest.mark.parametrize(
    "typed", ["01234567", "0x1F", "1_000", "1.10", "12:30", "no", "2024-01-02"]
)
def test_text_stays_as_it_was_typed(typed, path, tmp_path):
    path.write_text(MINIMAL.replace("output: out", f"output: {typed}\nslurm: {{account: {typed}}}"))
    config = load_config(path, [f"catalog.id={typed}", f"explain.shapley_ids=[{typed}]"])
    (tmp_path / "resolved.yaml").write_text(dump_config(config))
    for each in config, load_config(tmp_path / "resolved.yaml"):
        assert each.slurm.account == each.catalog.id == each.output.name == typed
        assert each.explain.shapley_ids == [typed]


def test_numbers_are_decimal(path):
    overrides = ["train.seed=010", "explain.galaxies=20_000", "explain.density=yes"]
    config = load_config(path, overrides)
    assert (config.train.seed, config.explain.galaxies, config.explain.density) == (10, 20000, True)


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        ("{x: Y, y: Z, z: X}", "{axis: [ax, ay, az], frame: x-y}", "in one order"),
        ("{x: x, y: y, z: z}", "{axis: ['A[1]', 'A[2]', 'A[0]'], frame: x-y}", "in one order"),
        ("{x: x, y: y, z: z, line_of_sight: x}", "{e1: a, e2: b, frame: x-y}", "already projected"),
    ],
)
def test_a_view_that_would_part_shapes_from_positions_is_refused(position, shape, message, path):
    with pytest.raises(InputError, match=message):
        load_config(path, [f"catalog.position={position}", f"catalog.shape={shape}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "output: again", "output is given twice"),
        ("", "holds no keys"),
        ("a: [", "not valid YAML"),
        ("#" * 2**21, "1 MiB"),
        ("a: " + "[" * 100 + "]" * 100, "16 levels"),
        ("a: &a [1]\nb: [" + "*a, " * 50 + "]", "16 aliases"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(text, message, path):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(path)
