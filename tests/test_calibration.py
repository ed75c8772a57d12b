"""Calibrated shapes, and the presets of the surveys that publish a calibration."""

import numpy as np
import pytest
from stores import Ingested, config_of, part
from support import SKY_SHAPE, sky_rows, write

from delta_hpc import InputError, load_config
from delta_hpc.commands.init import propose_config
from delta_hpc.ingest.summary import data_lines, data_warnings

N, MATCHED = 600, 400
RNG = np.random.default_rng(2)
ROWS = sky_rows(N, w=RNG.uniform(1, 5, N), c=RNG.normal(0.01, 0.01, N), red=RNG.integers(2, size=N))
ROWS["R"] = RNG.normal(0.5 + 0.2 * ROWS["red"] + 30 * (ROWS["z"] - 0.1), 0.15)
E = ROWS["e1"] + 1j * ROWS["e2"]
DESI = {"TARGETID": "id", "RA": "ra", "DEC": "dec", "Z": "z", "WEIGHT_FKP": "w"}


def stored(got):
    return got.by_id("e") @ [1, 1j]


def test_shapes_are_divided_by_the_mean_response_of_their_bin_and_group(tmp_path):
    rows = ROWS | {"R": np.append(np.nan, ROWS["R"][1:])}
    shape = SKY_SHAPE | {"frame": "east-north", "kind": "distortion", "weight": "w"}
    shape |= {"response": "R", "c1": "c", "c2": -0.02}
    path, bins = write(tmp_path / "a.parquet", rows), {"redshift": [0.1, 0.103, 0.107]}
    got = Ingested(config_of(path, {"shape": shape, "groups": "red"}, bins=bins), 64, 128)
    label = 2 * np.digitize(ROWS["z"], [0.103, 0.107]) + ROWS["red"]
    label[0] = -1
    expected, means = np.zeros(N, complex), []
    for own in (label == each for each in (4, 5, 0, 1, 2, 3)):
        means.append(np.average(ROWS["R"][own], weights=ROWS["w"][own]))
        expected[own] = (E - ROWS["c"] + 0.02j)[own] / means[-1]
    np.testing.assert_allclose(stored(got), -expected.conj(), atol=2e-7)
    assert got.stores[0].attributes.shape.kind == "shear"
    assert got.summary["no_shape"] == {"no value for its calibration": 1}
    assert [each["response"] for each in got.summary["responses"]] == pytest.approx(means, abs=1e-6)
    assert f"0.1 <= redshift < 0.103, 1: {means[3]:.4f}" in data_lines(got.summary)[-1]
    assert not any("response" in warning for warning in data_warnings(got.summary))


def test_a_number_in_a_config_file_is_a_number_and_bins_then_change_no_shape(tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    (tmp_path / "c.yaml").write_text(
        "output: run\ncatalog:\n  files: a.parquet\n  position: {ra: ra, dec: dec, redshift: z}\n"
        "  shape: {e1: e1, e2: e2, weight: w, frame: north-east, response: 2, c1: 1e-2, c2: 0}\n"
    )
    plain, binned, only_c = (
        Ingested(load_config(tmp_path / "c.yaml", overrides))
        for overrides in ([], ["bins.c=[0, 1e-2, 1]"], ["catalog.shape.response=null"])
    )
    np.testing.assert_allclose(stored(plain), (E - 0.01) / 2, atol=1e-7)
    np.testing.assert_array_equal(stored(binned), stored(plain))
    np.testing.assert_allclose(stored(only_c), E - 0.01, atol=1e-7)
    assert only_c.stores[0].attributes.shape.kind is None


def test_a_galaxy_alone_in_its_bin_is_not_divided_by_its_own_response(tmp_path):
    rows = ROWS | {"R": np.append([-3, 0.1, 1.5], ROWS["R"][3:])}
    keys = {"shape": SKY_SHAPE | {"response": "R"}}
    got = Ingested(config_of(write(tmp_path / "a.parquet", rows), keys, bins={"id": [1, 3, N]}))
    assert stored(got)[0] == pytest.approx(E[0] / rows["R"].mean())
    assert "'1 <= id < 3' with 2 shapes" in " ".join(data_warnings(got.summary))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"response": "c"}, "not the bias m"),
        ({"response": -1}, "weighted mean is -1"),
        ({"response": "ra"}, "weighted mean is 11"),
        ({"response": float("nan")}, "finite"),
        ({"c1": 0}, "c1 and c2 together"),
        ({"response": {"by": "z", "edges": [0, 1], "m": [0, 0]}}, "need 1 values"),
        (
            {"response": {"by": "id", "edges": [0, 1, N], "m": [0, 0], "subtract_mean": True}},
            "too few rows",
        ),
        ({"response": {"rms_e": "c", "m": "c"}}, "kind: distortion"),
        ({"e1": None, "e2": None, "angle": "ra", "unit": "deg", "response": 1}, "only an angle"),
    ],
)
def test_a_calibration_that_cannot_be_right_is_refused(keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Ingested(config_of(write(tmp_path / "a.parquet", ROWS), {"shape": SKY_SHAPE | keys}))


def from_init(folder, shapes, *overrides):
    """Only the first `MATCHED` shapes have a redshift."""
    spectra = part({name: ROWS[own] for name, own in DESI.items()}, slice(MATCHED))
    files = write(folder / "desi.parquet", spectra), write(folder / "shapes.parquet", shapes)
    (folder / "c.yaml").write_text(propose_config(list(map(str, files))))
    return load_config(folder / "c.yaml", overrides)


def hsc_rows():
    rng = np.random.default_rng(3)
    regauss = {
        "e1": ROWS["e1"],
        "e2": ROWS["e2"],
        "resolution": rng.uniform(0.3, 0.5, N),
        "derived_weight": ROWS["w"],
        "derived_rms_e": rng.uniform(0.3, 0.45, N),
        "derived_shear_bias_m": rng.normal(-0.1, 0.05, N),
        "derived_shear_bias_c1": ROWS["c"],
        "derived_shear_bias_c2": rng.normal(0, 0.01, N),
    }
    return {f"i_hsmshaperegauss_{name}": values for name, values in regauss.items()} | {
        "i_ra": ROWS["ra"],
        "i_dec": ROWS["dec"],
        "i_apertureflux_10_mag": rng.uniform(25, 25.5, N),
        "i_sdssshape_psf_shape11": rng.uniform(1, 1.3, N),
        "i_sdssshape_psf_shape22": rng.uniform(1, 1.1, N),
        "i_sdssshape_psf_shape12": rng.uniform(0, 0.1, N),
        "b_mode_mask": ROWS["id"] % 10 > 0,
        "hsc_y3_zbin": ROWS["id"] % 7,
    }


def test_hsc_gets_its_responsivity_biases_and_selection(tmp_path):
    rows = hsc_rows()
    got = Ingested(from_init(tmp_path, rows))
    kept = (ROWS["id"] < MATCHED) & rows["b_mode_mask"] & (rows["hsc_y3_zbin"] > 0)
    own = {name.split("regauss_")[-1].removeprefix("derived_"): v for name, v in rows.items()}

    def mean(values):
        return np.average(values[kept], weights=ROWS["w"][kept])

    c = own["shear_bias_c1"] + 1j * own["shear_bias_c2"]
    g = (E / (2 * (1 - mean(own["rms_e"] ** 2))) - c) / (1 + mean(own["shear_bias_m"]))
    faint = mean(own["i_apertureflux_10_mag"] > 25.475) / 0.025
    small = mean(own["resolution"] < 0.31) / 0.01
    xx, yy, xy = (own[f"i_sdssshape_psf_shape{ij}"] for ij in (11, 22, 12))
    g -= (0.00635 * faint + 0.00627 * small) * (xx - yy + 2j * xy) / (xx + yy)
    g /= 1 - 0.05854 * faint + 0.01919 * small
    np.testing.assert_allclose(stored(got), np.where(kept, -g.conj(), 0)[:MATCHED], atol=2e-7)
    assert got.stores[0].attributes.shape.kind == "shear"


@pytest.mark.parametrize("lacking", ["bias_m", "bias_c2", "rms_e", "mag", "shape12", "mask"])
def test_hsc_files_that_lack_part_of_the_calibration_do_not_load(lacking, tmp_path):
    rows = {name: values for name, values in hsc_rows().items() if not name.endswith(lacking)}
    with pytest.raises(InputError, match=r"shapes\.(where|shape\.(response|c2))"):
        from_init(tmp_path, rows)
    lines = (tmp_path / "c.yaml").read_text().splitlines()
    assert [line for line in lines if "REQUIRED" in line and lacking.upper() in line]


@pytest.mark.parametrize("release", ["1000", "legacy"])
def test_kids_gets_each_tomographic_bins_biases(release, tmp_path):
    rows = {"e1": ROWS["e1"] + 0.02, "e2": ROWS["e2"], "weight": ROWS["w"]}
    if release == "1000":
        hundredths = 5 * (ROWS["id"] % 27)
        tomographic = sum(hundredths > edge for edge in (10, 30, 50, 70, 90, 120))
        m = np.array([np.nan, -0.009, -0.011, -0.015, 0.002, 0.007, np.nan])[tomographic]
        rows |= {"ALPHA_J2000": ROWS["ra"], "DELTA_J2000": ROWS["dec"]}
        rows["Z_B"] = (hundredths / 100).astype(np.float32)
    else:
        tomographic = ROWS["id"] % 7
        m = np.array([np.nan, -2.3, -1.6, -1.1, 2.0, 3.0, 4.5])[tomographic] / 100
        rows |= {"RAJ2000": ROWS["ra"], "DECJ2000": ROWS["dec"], "TOMOBIN": tomographic}
    got = Ingested(from_init(tmp_path, rows), 64, 128)
    c = [
        np.average(E[tomographic == own], weights=ROWS["w"][tomographic == own]) for own in range(7)
    ]
    kept = (ROWS["id"] < MATCHED) & np.isfinite(m)
    g = (E - np.array(c)[tomographic]) / np.average(1 + m[kept], weights=ROWS["w"][kept])
    np.testing.assert_allclose(stored(got), np.where(kept, -g, 0)[:MATCHED], atol=2e-7)


def test_des_does_not_load_until_its_selection_and_response_are_given(tmp_path):
    names = {"ra": "ra", "dec": "dec", "e_1": "e1", "e_2": "e2", "weight": "w"}
    rows = {name: ROWS[own] for name, own in names.items()}
    rows |= dict.fromkeys(["R11", "R22", "R"], ROWS["R"])
    answers = ["where=[]", "shape.response=R", "shape.c1=0.001", "shape.c2=0"]
    answers = [f"shapes.{answer}" for answer in answers]
    for open_one in answers:
        with pytest.raises(InputError, match=f"{open_one.split('=')[0]}: it still says REQUIRED"):
            from_init(tmp_path, rows, *(answer for answer in answers if answer != open_one))
    got = Ingested(from_init(tmp_path, rows, *answers))
    mean = np.average(ROWS["R"][:MATCHED], weights=ROWS["w"][:MATCHED])
    np.testing.assert_allclose(stored(got), -(E[:MATCHED] - 0.001) / mean, atol=2e-7)
