"""Every file and row is accounted for, and no galaxy is read twice."""

import gzip
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from support import SKY_SHAPE, ingested, sky_config, sky_rows, write

from delta_hpc import InputError, pipeline
from delta_hpc.cluster.tasks import Pool
from delta_hpc.commands.init import propose_config
from delta_hpc.ingest.build import ingest
from delta_hpc.ingest.locate import find_files, input_files
from delta_hpc.ingest.readers import whole
from delta_hpc.ingest.summary import data_lines, data_warnings

ROWS = Table(sky_rows(200))


def write_csv(path, rows):
    pyarrow.csv.write_csv(
        pa.table(dict(rows)), path, pyarrow.csv.WriteOptions(quoting_style="none")
    )
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_a_folders_files_are_read_whatever_their_names_or_counted_as_skipped(folder, tmp_path):
    ROWS[:50].write(folder / "a.fits")
    ROWS[50:100].write(folder / "b.cat", format="fits")
    write_csv(folder / "part-0001", ROWS[100:150])
    (tmp_path / "elsewhere").mkdir()
    ROWS[150:].write(tmp_path / "elsewhere/c.fits")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / ".ipynb_checkpoints").mkdir()
    write_csv(folder / ".ipynb_checkpoints/a-checkpoint.csv", ROWS)
    (folder / "README.txt").write_text("id ra dec z e1 e2\nare the columns\n")
    (folder / "notes").write_text("Made in 2024\n")
    (folder / "plot.bin").write_bytes(bytes(range(256)))
    _, summary = ingested(sky_config(tmp_path, folder))
    assert (summary["files"], summary["galaxies"]) == (4, 200)
    assert data_lines(summary)[:2] == [
        "200 galaxies kept of 200 rows in 4 files; 200 have shapes.",
        "Files skipped (hidden: 1, such as .ipynb_checkpoints; not tables of the catalog: 3, "
        "such as README.txt, notes, plot.bin).",
    ]
    assert str(tmp_path) not in json.dumps(summary)


def test_a_file_with_another_suffix_that_lacks_one_column_is_refused(folder, tmp_path):
    ROWS[:50].write(folder / "a.fits")
    ROWS[50:]["id", "ra", "dec", "z", "e1"].write(folder / "b.cat", format="fits")
    with pytest.raises(InputError, match=r"b\.cat: there is no column 'e2'"):
        ingested(sky_config(tmp_path, folder))


@pytest.mark.parametrize("table", [None, "LDAC_OBJECTS"])
def test_extensions_of_one_name_are_one_catalog(table, tmp_path):
    halves = [fits.BinTableHDU(rows, name="LDAC_OBJECTS") for rows in (ROWS[:100], ROWS[100:])]
    fits.HDUList([fits.PrimaryHDU(), *halves]).writeto(path := tmp_path / "a.cat")
    assert ingested(sky_config(tmp_path, path, table=table))[0]["id"].tolist() == list(range(200))
    with fits.open(path) as file:
        second_header = file.fileinfo(2)["hdrLoc"]
    path.write_bytes(path.read_bytes()[: second_header + 400])
    with pytest.raises(InputError, match="truncated"):
        ingested(sky_config(tmp_path, path, table=table))


@pytest.mark.parametrize("output", ["run", "."])
def test_a_run_never_reads_its_own_results_nor_anothers(output, folder, tmp_path):
    path = write(folder / "a.parquet", sky_rows(200))
    config = sky_config(tmp_path, [tmp_path / "**/*.parquet"])
    config.output = tmp_path / output
    pipeline.run(config)
    assert list(config.output.glob("predictions/*.parquet"))
    for files in tmp_path / "**/*.parquet", tmp_path, tmp_path / "**":
        config.catalog.files = [files]
        assert input_files(config) == {"catalog.files": [path]}
        assert find_files([str(files)], "files", config.output).skipped == {}
        assert find_files([str(files)], "files").tables == [path]
    config.catalog.files = [config.output / "predictions"]
    with pytest.raises(InputError, match="never reads its own output"):
        input_files(config)
    assert find_files([str(config.output / "predictions")], "files").tables  # another run may


def test_rows_that_begin_with_a_hash_are_counted(tmp_path):
    names = [f"#{i}" if i % 2 else f"A{i}" for i in range(200)]
    path = write_csv(tmp_path / "a.csv", sky_rows(200, id=names))
    path.write_text(path.read_text() + "# 1 comment on 200 rows\n")
    _, summary = ingested(sky_config(tmp_path, path))
    assert (summary["read"], summary["dropped"]) == (200, {"line begins with #": 100})
    assert "put their first field in quotes" in data_warnings(summary)[0]
    pyarrow.csv.write_csv(pa.table(sky_rows(200, id=names)), path)
    assert sorted(ingested(sky_config(tmp_path, path))[0]["id"]) == sorted(names)


def test_a_long_field_and_a_lone_inch_mark_are_read(tmp_path):
    notes = ["x" * 200_000, 'within 5" of a star', *["ok"] * 38]
    path = write_csv(tmp_path / "a.csv", sky_rows(note=["?"] * 40))
    path.write_text(path.read_text().replace("?", "{}").format(*notes))
    assert ingested(sky_config(tmp_path, path))[1]["galaxies"] == 40


def test_a_hive_partition_is_a_column(tmp_path):
    table = pa.table(sky_rows(200, field=np.arange(200) % 2, cap=["N/E", None] * 100))
    pq.write_to_dataset(table, tmp_path / "set", partition_cols=["field", "cap"])
    config = sky_config(tmp_path, tmp_path / "set", where=["field == 1"])
    assert ingested(config)[0]["id"].tolist() == list(range(1, 200, 2))
    config.catalog.where = ["cap == N/E"]
    assert ingested(config)[1]["dropped"] == {"no value for the cut cap == N/E": 100}


def test_the_file_at_fault_is_named_among_many_small_ones(folder, tmp_path):
    for i in range(5):
        write_csv(folder / f"{i}.csv", sky_rows(2, i, z=["0.1", "0.2 km" if i == 3 else "0.2"]))
    with pytest.raises(InputError, match=r"3\.csv: the column 'z' holds '0\.2 km'"):
        ingested(sky_config(tmp_path, folder, id=None))


@pytest.mark.parametrize("with_ids", [False, True])
def test_two_copies_are_refused_unless_the_config_says_what_to_keep(with_ids, folder, tmp_path):
    ROWS.write(folder / "a.fits")
    copy = Table(sky_rows(200, id=np.arange(200, 400), e1=np.full(200, 0.25)))
    copy[:50].write(tmp_path / "copy.fits")
    (folder / "a.fits.gz").write_bytes(gzip.compress((tmp_path / "copy.fits").read_bytes()))
    config = sky_config(tmp_path, folder, id="id" if with_ids else None)
    example = f"{ROWS['ra'][:50].min():.9g}"
    with pytest.raises(
        InputError, match=rf"50 of the 250 galaxies repeat.*\({example}.*duplicates"
    ):
        ingested(config)
    for keep, copies in ("first", 0), ("last", 50):
        config.catalog.duplicates = {"keep": keep}
        arrays, summary = ingested(config)
        assert summary["dropped"] == {"repeated position": 50}
        assert (arrays["e"][:, 0] == 0.25).sum() == copies
    config.catalog.duplicates = {"keep": "all"}
    assert "Also (galaxies at the position of another: 50)." in data_lines(ingested(config)[1])


def test_a_few_galaxies_may_share_a_position(tmp_path):
    rows = sky_rows(200)
    for name in "ra", "dec", "z":
        rows[name][:2] = rows[name][2:4]
    config = sky_config(tmp_path, write(tmp_path / "a.parquet", rows), duplicates={"keep": "first"})
    summary = ingested(config)[1]
    assert (summary["galaxies"], summary["repeated_positions"]) == (200, 2)


@pytest.mark.parametrize("rows", [200, 70_000])
def test_a_rounded_copy_is_refused(rows, folder, tmp_path):
    exact = sky_rows(rows)
    write(folder / "a.parquet", exact)
    write(folder / "b.parquet", {name: column.astype("f4") for name, column in exact.items()})
    with pytest.raises(InputError, match=r"About [45]\d% .* but for rounding"):
        ingest(sky_config(tmp_path, folder, id=None), tmp_path / "store", Pool(1))


@pytest.mark.parametrize("name", ["a.fits", "a.parquet", "a.h5", "a.vot", "a.ecsv"])
def test_elements_of_vectors_and_structs(name, tmp_path):
    table = Table(sky_rows())
    e = np.stack([table["e1"], table["e2"]], axis=1)
    table["e"] = e
    options = {"a.vot": {"format": "votable"}, "a.h5": {"path": "data"}}
    table.write(tmp_path / name, **options.get(name, {}))
    config = sky_config(tmp_path, tmp_path / name, shape=SKY_SHAPE | {"e1": "e[0]", "e2": "E[1]"})
    np.testing.assert_array_equal(ingested(config)[0]["e"], e.astype("f4"))
    for wrong, message in (
        ("e", r"as in 'e\[0\]'"),
        ("e[2]", "counting from 0"),
        ("z[1]", "one value|no element"),
    ):
        config.catalog.shape.e1 = wrong
        with pytest.raises(InputError, match=message):
            ingested(config)


def test_a_struct_and_a_short_list(tmp_path):
    structs = [{"a": 0.1, "b": [0.0, 0.2]}] * 38 + [None, {"a": 0.1, "b": [0.0]}]
    path = write(tmp_path / "a.parquet", sky_rows(sh=structs))
    config = sky_config(tmp_path, path, shape=SKY_SHAPE | {"e1": "sh.a", "e2": "sh.b[1]"})
    np.testing.assert_allclose(ingested(config)[0]["e"], [[0.1, 0.2]] * 38 + [[0, 0]] * 2)


def test_netcdf_attributes_are_honoured(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.update(sky_rows(z=np.array([-1] + [500] * 39, "i2")))
        file["z"].attrs.update(scale_factor=1e-4, add_offset=0.1, _FillValue=-1)
    arrays, summary = ingested(sky_config(tmp_path, tmp_path / "a.nc"))
    assert summary["dropped"] == {"missing redshift": 1}
    np.testing.assert_allclose(arrays["coordinates"][:, 2], 0.15)


def test_formats_that_cannot_be_read_are_refused_by_name(tmp_path):
    fits.BinTableHDU(ROWS, fits.Header({"ZTABLE": True})).writeto(tmp_path / "a.fits.fz")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"df/axis0": [b"ra", b"dec"], "df/block0_values": np.ones((9, 2))})
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("ra", data=np.ones(9))
    metadata = json.loads((tmp_path / "a.zarr/ra/.zarray").read_text())
    (tmp_path / "a.zarr/ra/.zarray").write_text(
        json.dumps(metadata | {"filters": [{"id": "pickle"}]})
    )
    for name, message in {
        "a.fits.fz": "tile-compressed.*funpack",
        "a.h5": r"pandas' own HDF5.*read_hdf\(FILE, '/df'\)",
        "a.zarr": "'ra' is pickled",
    }.items():
        with pytest.raises(InputError, match=message):
            ingested(sky_config(tmp_path, tmp_path / name))


def test_a_format_that_is_read_whole_has_a_limit(tmp_path):
    ROWS.write(path := tmp_path / "a.tbl", format="ascii.ipac")
    with path.open("ab") as file:
        file.truncate(whole.MAX_WHOLE_BYTES + 1)
    with pytest.raises(InputError, match=r"'ipac' can only be read whole.*limit is 128 MiB"):
        ingested(sky_config(tmp_path, path))


def test_a_changed_zarr_chunk_is_read_again(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    for name, column in sky_rows().items():
        group.create_array(name, data=column)
    config = sky_config(tmp_path, tmp_path / "a.zarr")
    assert ingested(config)[1]["galaxies"] == 40
    group["z"][:5] = np.nan
    assert ingested(config)[1]["galaxies"] == 35


@pytest.mark.parametrize("expansion", [0.5, 1.0])
def test_a_snapshots_scale_factor_scales_nothing(expansion, tmp_path):
    rows = sky_rows(id=2**60 + np.arange(40))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(rows | {"z": np.full(40, 1500)})
        for name in rows:
            file[name].attrs["scale_factor"] = 1e-4 if name == "z" else expansion
    arrays, _ = ingested(sky_config(tmp_path, tmp_path / "a.h5"))
    np.testing.assert_array_equal(arrays["id"], rows["id"])
    np.testing.assert_array_equal(arrays["coordinates"][:, 0], rows["ra"])
    np.testing.assert_allclose(arrays["coordinates"][:, 2], 0.15)


def test_xarrays_fill_value_in_zarr_is_missing(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    for name, column in sky_rows(e1=np.array([-32768] + [1000] * 39, "i2")).items():
        array = group.create_array(name, data=column, fill_value=-32768 if name == "e1" else 0)
        array.attrs["_ARRAY_DIMENSIONS"] = ["galaxy"]
    group["e1"].attrs["scale_factor"] = 3e-5
    arrays, summary = ingested(sky_config(tmp_path, tmp_path / "a.zarr"))
    np.testing.assert_allclose(arrays["e"][:, 0], [0] + [0.03] * 39, rtol=1e-6)
    assert summary["missing_ids"] == 0


def test_a_transposed_array_is_refused_but_two_galaxies_may_have_long_vectors(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"] = np.full((3, 40), 0.1)
    position = {"ra": "v[0]", "dec": "v[1]", "redshift": "v[2]"}
    shape = SKY_SHAPE | {"e1": "v[3]", "e2": "v[4]"}
    with pytest.raises(InputError, match=r"'v' has 3 rows of 40 values.*transpose"):
        ingested(sky_config(tmp_path, tmp_path / "a.h5", id=None, position=position, shape=shape))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.update(sky_rows(2, v=np.full((2, 40), 0.1)))
    assert ingested(sky_config(tmp_path, tmp_path / "b.h5", shape=shape))[1]["galaxies"] == 2


def test_numbers_wider_than_a_rule_of_dashes_are_not_cut_short(tmp_path, monkeypatch):
    rows = sky_rows(dec=np.array([12.25] * 39 + [-12.25]))
    lines = ["id       ra   dec     z     e1     e2", "-- -------- ----- ----- ------ ------"]
    for i, ra, dec in zip(rows["id"], rows["ra"], rows["dec"]):
        lines.append(f"{i:2} {ra:8.4f}{dec:6.2f} 0.125  0.125  0.125".replace("-", " -"))
    (path := tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    arrays, _ = ingested(sky_config(tmp_path, path))
    np.testing.assert_array_equal(arrays["coordinates"][:, 1], rows["dec"])
    monkeypatch.setattr(whole, "START_BYTES", 400)  # the wide row now lies past the sample
    with pytest.raises(InputError, match="line 42 does not keep to the columns"):
        ingested(sky_config(tmp_path, path, id=None))


def test_a_second_latex_table_is_not_passed_over(tmp_path):
    ROWS.write(path := tmp_path / "a.tex")
    path.write_text(path.read_text() * 2)
    with pytest.raises(InputError, match="several LaTeX tables"):
        ingested(sky_config(tmp_path, path))


@pytest.mark.parametrize("mark", ["", "# "])
def test_some_column_names_may_be_numbers(mark, tmp_path):
    rows = sky_rows() | {"3.6": np.ones(40), "4.5": np.ones(40)}
    table = np.stack(list(rows.values()), axis=1)
    np.savetxt(path := tmp_path / "a.txt", table, "%.9g", header=" ".join(rows), comments=mark)
    assert ingested(sky_config(tmp_path, path))[1]["read"] == 40


def test_what_a_download_leaves_in_a_folder_is_skipped(folder, tmp_path):
    ROWS.write(folder / "a.fits")
    (folder / "query.sql").write_text("SELECT id, ra, dec, z, e1, e2\nFROM galaxies\n")
    (folder / "index.html?C=N;O=D").write_text("<!DOCTYPE HTML PUBLIC>\n<html></html>\n")
    (folder / "footprint.geojson").write_text(json.dumps([0.5] * 300_000))
    _, summary = ingested(sky_config(tmp_path, folder))
    assert summary["skipped_files"]["not tables of the catalog"]["files"] == 3
    with pytest.raises(InputError, match="it is a web page"):
        ingested(sky_config(tmp_path, folder / "index*"))


def test_latin_1_names_are_not_called_damage(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(sky_rows(id=np.array([f"Boötes {i}".encode("latin-1") for i in range(40)])))
    with pytest.raises(InputError, match="'id' is not UTF-8"):
        ingested(sky_config(tmp_path, tmp_path / "a.h5"))


def test_later_parts_without_names_are_not_skipped(folder, tmp_path):
    lines = write_csv(tmp_path / "whole.csv", ROWS).read_text().splitlines(keepends=True)
    (folder / "part.0000").write_text("".join(lines[:100]))
    (folder / "timings").write_text("1 2.5\n2 2.7\n")
    assert ingested(sky_config(tmp_path, folder))[1]["galaxies"] == 99
    (folder / "part.0001").write_text("".join(lines[100:]))
    message = r"part\.0001 has rows of 6 fields.*`cat`"
    with pytest.raises(InputError, match=message):
        ingested(sky_config(tmp_path, folder))
    with pytest.raises(InputError, match=message):
        propose_config([str(folder)])


def test_joined_files_whose_columns_differ_in_order_are_refused(tmp_path):
    with (path := tmp_path / "a.txt").open("w") as file:
        ROWS[:100].write(file, format="ascii.commented_header")
        ROWS[100:]["id", "ra", "dec", "z", "e2", "e1"].write(file, format="ascii.commented_header")
    with pytest.raises(InputError, match="again, in another order"):
        ingested(sky_config(tmp_path, path))


def test_an_array_of_records_may_list_its_units(tmp_path):
    rows = Table(dict(ROWS) | {name: np.radians(ROWS[name]) for name in ("ra", "dec")})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["galaxies"] = rows.as_array()
        file["galaxies"].attrs["units"] = ["", "rad", "rad", "", "", ""]
    arrays, _ = ingested(sky_config(tmp_path, tmp_path / "a.h5"))
    np.testing.assert_allclose(arrays["coordinates"][:, 0], ROWS["ra"])


def test_init_finds_the_columns_of_a_saved_sky_coord(tmp_path):
    rows = ROWS["z", "e1", "e2"]
    rows["coord"] = SkyCoord(ROWS["ra"], ROWS["dec"], unit="deg")
    rows.write(path := tmp_path / "a.ecsv")
    assert "ra: coord.ra\n    dec: coord.dec" in propose_config([str(path)])
