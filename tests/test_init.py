"""`delta-hpc init` and the presets."""

import re

import numpy as np
import pytest
import yaml
from astropy.table import Table
from support import SHARED, ingested, needs_shared, sky_rows, write

from delta_hpc import InputError, load_config, pipeline
from delta_hpc.commands.init import propose_config
from delta_hpc.ingest.locate import find_files
from delta_hpc.ingest.presets import presets
from delta_hpc.mocks.settings import Survey
from delta_hpc.mocks.write import write_mock

# A galaxy whose major axis lies 30 degrees east of north, with (a - b) / (a + b) = 0.2, as each
# survey would write it. The numbers follow from what +e1 and +e2 mean there.
ANGLE_DEG = 30
NORTH_SOUTH, NORTHEAST_SOUTHWEST = 0.1, 0.1732051  # how much it is stretched along each
TRACTOR = NORTH_SOUTH, NORTHEAST_SOUTHWEST  # +e1 lies N-S, and +e2 NE-SW
TREECORR = -NORTH_SOUTH, -NORTHEAST_SOUTHWEST  # +e1 lies E-W, and +e2 NW-SE
HSC = -NORTH_SOUTH, NORTHEAST_SOUTHWEST  # +e1 lies E-W, and +e2 NE-SW
ROWS = sky_rows()
PLACE = ROWS["ra"], ROWS["dec"]


def columns(names, *values):
    """Each value fills its column, and the columns that are left hold 1."""
    filled = [*values, *[1] * len(names.split())]
    return {name: np.broadcast_to(v, 40).copy() for name, v in zip(names.split(), filled)}


CLUSTERING = columns("RA DEC Z TARGETID WEIGHT_FKP", *PLACE, ROWS["z"], ROWS["id"])
LEGACY = columns(
    "RA DEC SHAPE_E1 SHAPE_E2 TYPE BRICK_PRIMARY BRICKID", *PLACE, *TRACTOR, "EXP", True
)
RAW_SHE = "SHE_LENSMC_RA SHE_LENSMC_DEC SHE_LENSMC_E1 SHE_LENSMC_E2 SHE_LENSMC_WEIGHT"
SURVEYS = {
    "desi-redshifts-v2": columns(
        "TARGET_RA TARGET_DEC Z_BEST TARGETID Z_CONF SPECTYPE_BEST ZWARN_BEST",
        *(*PLACE, ROWS["z"], ROWS["id"], 3, "GALAXY"),
    ),
    "desi-redshifts": columns(
        "TARGET_RA TARGET_DEC Z TARGETID SHAPE_E1 SHAPE_E2 ZWARN DELTACHI2 SPECTYPE ZCAT_PRIMARY",
        *(*PLACE, ROWS["z"], ROWS["id"], *TRACTOR, 0, 50.0, "GALAXY", True),
    ),
    "desi-clustering": CLUSTERING,
    "euclid-she": columns(RAW_SHE, *PLACE, *TREECORR),
    # Its raw shapes point elsewhere, and its raw weight is a flag.
    "euclid-she-corrected": columns(RAW_SHE, *PLACE, 0.3, 0.0, 0)
    | columns(
        "SHE_LENSMC_E1_CORRECTED SHE_LENSMC_E2_CORRECTED SHE_LENSMC_WEIGHT_CORRECTED", *TREECORR
    ),
    "euclid-mer": columns(
        "RIGHT_ASCENSION DECLINATION POSITION_ANGLE SPURIOUS_FLAG VIS_DET OBJECT_ID",
        *(*PLACE, ANGLE_DEG, 0),
    ),
    "euclid-mer-hats": columns("ra dec mer_position_angle object_id", *PLACE, ANGLE_DEG),
    "legacy": LEGACY,
    "legacy-dr8": columns(
        "RA DEC SHAPEDEV_E1 SHAPEDEV_E2 TYPE SHAPEEXP_E1 BRICKID", *PLACE, *TRACTOR, "DEV"
    ),
    "des": columns("ra dec e_1 e_2 weight R11 R22", *PLACE, *TREECORR),
    "kids-1000": columns("ALPHA_J2000 DELTA_J2000 e1 e2 weight Z_B", *PLACE, *TREECORR),
    "kids-legacy": columns("RAJ2000 DECJ2000 e1 e2 weight TOMOBIN", *PLACE, *TREECORR),
    "kids-other": columns("RAJ2000 DECJ2000 e1 e2 weight Z_B", *PLACE, *TREECORR),
    "hsc": columns(
        "i_ra i_dec i_hsmshaperegauss_e1 i_hsmshaperegauss_e2 i_hsmshaperegauss_derived_weight "
        "b_mode_mask",
        *(*PLACE, *HSC),
    ),
}
# Frames are tested here, and the surveys' calibrations in test_calibration.py.
UNCALIBRATED = [f"shapes.shape.{key}=null" for key in ("response", "c1", "c2")]


def proposed(folder, *paths, overrides=()):
    (folder / "config.yaml").write_text(text := propose_config(list(map(str, paths))))
    return load_config(folder / "config.yaml", overrides), text


def test_every_preset_is_tested():
    known = {name for name, preset in presets().items() if "signature" in preset}
    assert known == {*SURVEYS, "euclid-metacal", "rockstar", "ahf"}


@pytest.mark.parametrize("name", SURVEYS)
def test_each_preset_reads_a_galaxy_at_its_true_position_angle(name, tmp_path):
    Table(SURVEYS[name]).write(tmp_path / "it.fits")
    files = [tmp_path / "it.fits"]
    if name != "desi-redshifts":
        partner = LEGACY if name.startswith("desi") else CLUSTERING
        files.append(write(tmp_path / "partner.parquet", partner))
    overrides = UNCALIBRATED if name.split("-")[0] in ("des", "kids", "hsc") else []
    if name == "des":
        overrides = [*overrides, "shapes.where=[]"]
    config, text = proposed(tmp_path, *files, overrides=overrides)
    arrays, summary = ingested(config)
    assert presets()[name]["title"] + "\n" in text and summary["with_shape"] == 40
    e1, e2 = arrays["e"].T  # the store's angles run from north through east
    np.testing.assert_allclose(np.degrees(np.arctan2(e2, e1)) / 2, ANGLE_DEG, atol=1e-4)


def test_a_frame_that_no_source_gives_is_left_to_the_user(tmp_path):
    names = [f"SHE_METACAL_{n}" for n in ("RA", "DEC", "E1_CORRECTED", "E2_CORRECTED", "E1", "E2")]
    path = write(tmp_path / "a.parquet", columns(" ".join(names)))
    shape = yaml.safe_load(propose_config([str(path)]))["shapes"]["shape"]
    assert shape == {"e1": names[2], "e2": names[3], "frame": None}


@pytest.mark.parametrize("given", [[""], ["*.fits"], ["a_clustering.ran.fits", "b.dat.fits"]])
def test_desi_randoms_are_never_galaxies(given, tmp_path):
    (lss := tmp_path / "lss").mkdir()
    Table(CLUSTERING).write(lss / "b.dat.fits")
    Table(CLUSTERING | {"TARGETID": ROWS["id"] + 99}).write(lss / "a_clustering.ran.fits")
    shapes = write(tmp_path / "shapes.parquet", LEGACY)
    config, text = proposed(tmp_path, *(lss / name for name in given), shapes)
    assert ingested(config)[1]["read"] == 40
    assert 'randoms and not galaxies: "a_clustering.ran.fits"' in text
    with pytest.raises(InputError, match="random catalogs"):
        propose_config([str(lss / "a_clustering.ran.fits")])


HALO_FILES = {
    "out_3.list": (
        "#ID DescID Np X Y Z b_to_a A[x] A[y] A[z] A[x](500c) T/|U|\n#a = 1.000000\n"
        "#Box size: 100.000000 Mpc/h\n#Units: Positions in Mpc / h (comoving)\n",
        "{id} -1 999 {x} {y} {z} 0.5 {ax} {ay} {az} 0 0.6\n",
        1,
    ),
    "hlist_1.00000.list": (
        "#scale(0) id(1) x(17) y(18) z(19) A[x](47) A[y](48) A[z](49) A[x](500c)(52)\n"
        "#Full box size = 100.000000 Mpc/h\n",
        " 1.0000 {id} {x} {y} {z} {ax} {ay} {az} 0\n",
        1,
    ),
    "snap.z0.000.AHF_halos": (
        "#ID(1)\thostHalo(2)\tXc(6)\tYc(7)\tZc(8)\tEax(27)\tEay(28)\tEaz(29)\tEbx(30)\t\n",
        "{id:20}  0\t{x:16}\t{y}\t{z}\t{ax}\t{ay}\t{az}\t0\n",
        1000,
    ),
}


@pytest.mark.parametrize("name", HALO_FILES)
def test_init_knows_halo_finders(name, tmp_path):
    header, line, per_mpc = HALO_FILES[name]
    rng = np.random.default_rng(0)
    position, axis = rng.uniform(0, 100, (200, 3)), rng.normal(size=(200, 3))
    axis[:7] = 0
    (folder := tmp_path / "halos").mkdir()
    (folder / "finder.parameter").write_text("box 100\nparticles 512\n")
    rows = np.hstack([position * per_mpc, axis]).tolist()
    fields = [dict(zip(["x", "y", "z", "ax", "ay", "az"], row)) for row in rows]
    (folder / name).write_text(
        header + "".join(line.format(id=i, **f) for i, f in enumerate(fields))
    )
    config, _ = proposed(tmp_path, folder)
    arrays, summary = ingested(config)
    assert config.catalog.position.periodic == (100 if "size" in header else None)
    assert summary["no_shape"] == {"an axis of 0, or along the line of sight": 7}
    np.testing.assert_allclose(arrays["position"], position)
    direction = axis[7:, 0] + 1j * axis[7:, 1]
    np.testing.assert_allclose(
        arrays["e"][7:] @ [1, 1j], (direction / abs(direction)) ** 2, atol=1e-6
    )


def test_init_proposes_the_weight_and_axis_ratio_and_says_who_uses_each_frame(tmp_path):
    table = Table(columns("ra dec z PA axis_ratio weight"), units={"PA": "deg"})
    table.write(tmp_path / "a.fits")
    text = propose_config([str(tmp_path / "a.fits")])
    shape = {"angle": "PA", "unit": "deg", "axis_ratio": "axis_ratio", "weight": "weight"}
    assert yaml.safe_load(text)["catalog"]["shape"] == shape | {"frame": None}
    assert re.search(
        r"frame: null.*north-east \(IAU.*west-north \(TreeCorr.*east-north \(HSC", text
    )


def test_init_proposes_columns_for_unknown_files_and_leaves_the_frame(tmp_path):
    path = write(tmp_path / "odd: #name\n.parquet", sky_rows(**{"note\noutput: /x": np.ones(40)}))
    (tmp_path / "config.yaml").write_text(propose_config([str(path)]))
    with pytest.raises(InputError, match="never guessed"):
        load_config(tmp_path / "config.yaml")
    config = load_config(tmp_path / "config.yaml", ["catalog.shape.frame=west-north"])
    assert config.catalog.files == [str(path)] and config.catalog.position.columns == [
        "ra",
        "dec",
        "z",
    ]
    with pytest.raises(InputError, match="not known"):
        propose_config([str(path)], ["sdss"])


@needs_shared
@pytest.mark.parametrize("shapes", [[], ["sweep-330m005-340p000.fits"]])
def test_init_on_real_desi_files(shapes, tmp_path):
    files = [str(SHARED / "desi" / name) for name in ("redrock-4-80613-thru20210324.fits", *shapes)]
    (tmp_path / "config.yaml").write_text(propose_config(files))
    config = load_config(tmp_path / "config.yaml")
    assert config.shape.frame == "north-east" and config.shape.kind == "shear"
    if shapes:
        with pytest.raises(InputError, match="footprints do not overlap"):
            pipeline.ingest(config)
    else:  # its one galaxy, spread over two extensions, passes the cuts and is round
        with pytest.raises(InputError, match="'e1 = e2 = 0': 1"):
            pipeline.ingest(config)


@needs_shared
def test_init_on_a_hats_folder():
    proposed = yaml.safe_load(propose_config([str(SHARED / "hats")]))["catalog"]
    assert proposed["position"] == {"ra": "ra", "dec": "dec", "redshift": None} and proposed[
        "files"
    ] == [str(SHARED / "hats")]


def names_of(section):
    return sorted(path.name for path in find_files(section.files, "randoms.files").tables)


def test_init_pairs_each_desi_tracer_with_its_own_randoms(tmp_path):
    (lss := tmp_path / "lss").mkdir()
    stems = "LRG_NGC", "LRG_SGC", "LRG", "ELG_LOPnotqso_NGC", "LRG+ELG_LOPnotqso_NGC", "QSO_NGC"
    for number, stem in enumerate(stems):
        files = {f"{stem}_clustering.dat.fits": 40}
        if stem != "QSO_NGC":
            files |= {f"{stem}_{i}_clustering.ran.fits": 200 for i in range(2)}
        for name, n in files.items():
            rows = sky_rows(n, seed=len(list(lss.iterdir())))
            table = {"TARGETID": rows["id"] + 1000 * number, "WEIGHT": 1 + rows["e1"]}
            table |= {"RA": rows["ra"], "DEC": rows["dec"], "Z": rows["z"]}
            Table(table | {"WEIGHT_FKP": np.ones(n)}).write(lss / name)
    config, text = proposed(tmp_path, lss, write(tmp_path / "shapes.parquet", LEGACY))
    catalog, (elg, qso) = config.catalog, config.tracers
    assert names_of(catalog) == [f"LRG_{cap}_clustering.dat.fits" for cap in ("NGC", "SGC")]
    assert names_of(catalog.randoms) == [
        f"LRG_{cap}_{i}_clustering.ran.fits" for cap in ("NGC", "SGC") for i in range(2)
    ]
    assert names_of(elg.randoms) == [f"ELG_LOPnotqso_NGC_{i}_clustering.ran.fits" for i in range(2)]
    assert names_of(qso) == ["QSO_NGC_clustering.dat.fits"] and qso.randoms is None
    assert {each.weight for each in (catalog, catalog.randoms, elg, elg.randoms, qso)} == {"WEIGHT"}
    assert re.search(r"overlap a sample above: \S+LRG\+ELG\S+ .LRG_clustering.dat", text)
    assert "# magnification_slope:" in text and catalog.magnification_slope is None
    summary = ingested(config)[1]
    assert [each.get("read") for each in summary["randoms"]] == [800, 400, None]
    alone = yaml.safe_load(propose_config([str(lss / "LRG_SGC_clustering.dat.fits")]))
    assert len(alone["catalog"]["randoms"]["files"]) == 2 and "tracers" not in alone


@pytest.mark.parametrize("given", [[""], ["galaxies.parquet"], ["*.parquet"]])
def test_init_finds_plainly_named_randoms(given, tmp_path):
    (data := tmp_path / "data").mkdir()
    write(data / "galaxies.parquet", sky_rows())
    rows = sky_rows(400, seed=1)
    write(data / "randoms.parquet", {"RA": rows["ra"], "DEC": rows["dec"], "zspec": rows["z"]})
    paths = (data / name for name in given)
    config, _ = proposed(tmp_path, *paths, overrides=["catalog.shape.frame=north-east"])
    summary = ingested(config)[1]
    assert summary["read"] == 40 and summary["randoms"][0]["read"] == 400


def test_a_random_sample_of_galaxies_with_shapes_is_no_random_catalog(tmp_path):
    paths = [write(tmp_path / name, sky_rows()) for name in ("a.parquet", "random_half.parquet")]
    catalog = yaml.safe_load(propose_config(list(map(str, paths))))["catalog"]
    assert len(catalog["files"]) == 2 and "randoms" not in catalog


def test_init_pairs_the_survey_mock_with_its_randoms(tmp_path):
    folder = write_mock(Survey(ra_width_deg=1), tmp_path / "mock").parent
    config, _ = proposed(tmp_path, *(folder / name for name in ("desi", "euclid", "randoms")))
    assert "randoms" in config.catalog.randoms.files[0]
