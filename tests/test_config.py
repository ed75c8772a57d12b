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
        ("train.seed=!!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, message, path):
    with pytest.raises(InputError, match=message):
        load_config(path, [override])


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
