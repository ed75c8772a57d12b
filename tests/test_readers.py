"""A file as users really save it gives the store of a clean one."""

import bz2
import gzip
import lzma
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from astropy import units
from astropy.coordinates import Angle
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from support import SHARED, ingested, needs_shared, sky_config, sky_rows, write

from delta_hpc import InputError
from delta_hpc.ingest import readers
from delta_hpc.ingest.locate import find_files
from delta_hpc.ingest.readers import text
from delta_hpc.ingest.readers.common import Request

ROWS = sky_rows(
    id=39633345008634465 + np.arange(40), kind=np.array(["GALAXY", "QSO", "GALAXY", ""] * 10)
)
HEAD = b"id,ra,dec,z,e1,e2,note\n"
WHERE = ["kind == GALAXY"]


def lines(delimiter):
    blank = '""' if delimiter.isspace() else ""
    rows = zip(*(column.tolist() for column in ROWS.values()))
    return [delimiter.join(ROWS), *(delimiter.join(str(v) or blank for v in row) for row in rows)]


def as_fits(path, *before, padded=False):
    table = Table({name.upper(): values for name, values in ROWS.items()})
    if padded:
        table["KIND"] = [f"{kind:10}" for kind in table["KIND"]]
    fits.HDUList([fits.PrimaryHDU(), *before, fits.table_to_hdu(table)]).writeto(path)


def as_hdf5_group(path):
    with h5py.File(path, "w") as file:
        file["unrelated/ra"] = np.arange(3)
        for name, values in ROWS.items():
            file[f"catalog/{name}"] = (
                values.astype("S")
                if name == "kind"
                else values.astype(values.dtype.newbyteorder(">"))
            )


def as_text(content):
    return lambda path: path.write_bytes(content.encode())


def packed(compress):
    def save(path):
        as_fits(plain := path.with_name("plain"))
        path.write_bytes(compress(plain.read_bytes()))

    return save


def as_zip(path):
    as_fits(plain := path.with_name("plain"))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(plain, "a.fits")


def as_zarr(version):
    def save(path):
        group = zarr.create_group(path, zarr_format=version)
        for name, values in ROWS.items():
            data = values.astype("T") if name == "kind" else values
            group.create_array(name, data=data, chunks=(7,))

    return save


def as_astropy(name, **options):
    """Every digit is written, which some formats do only when asked."""
    table = Table(ROWS | {"kind": [kind or "STAR" for kind in ROWS["kind"]]})
    for column in "ra", "dec", "z", "e1", "e2":
        table[column].format = ".22f"
    return lambda path: table.write(path, format=name, **options)


def as_cds(path):
    """The rows alone, and their description in a ReadMe."""
    as_astropy("ascii.mrt")(path)
    header, _, rows = path.read_text().rpartition("-" * 80 + "\n")
    path.with_name("ReadMe").write_text(header.replace("table.dat", path.name) + "-" * 80)
    path.write_text(rows)


def with_header(header, delimiter):
    return as_text(header + "\n".join(lines(delimiter)[1:]))


def in_fortran(path):
    rows = Table(ROWS)
    rows["z"] = [f"{z:.17E}".replace("E", "D") for z in ROWS["z"]]
    rows.write(path, format="ascii.basic")


NAMES = " ".join(ROWS)
VIZIER = (
    "#\n#   VizieR Astronomical Server\n#Column\tra\t(F10.6)\n\n"
    + "\t".join(ROWS)
    + "\n \tdeg\tdeg\t \t \t \t \n"
    + "\t".join(["-----"] * len(ROWS))
    + "\n"
)
SEXTRACTOR = "".join(f"# {i:3} {name:9} What it is\n" for i, name in enumerate(ROWS, 1))

FORMS = {
    "a.fits.xz": packed(lzma.compress),
    "a.fits.bz2": packed(bz2.compress),
    "a.zip": as_zip,
    "two.zarr": as_zarr(2),
    "three.zarr": as_zarr(3),
    **{
        f"a.{name}": as_astropy(f"ascii.{name}")
        for name in [
            "ipac",
            "mrt",
            "rdb",
            "rst",
            "latex",
            "aastex",
            "fixed_width",
            "fixed_width_two_line",
            "tab",
        ]
    },
    "a.vot": as_astropy("votable"),
    "binary.vot": as_astropy("votable", tabledata_format="binary2"),
    "table3.dat": as_cds,
    "vizier.tsv": with_header(VIZIER, "\t"),
    "sextractor.cat": as_text(SEXTRACTOR + "\n".join(lines(" ")[1:]).replace('""', "STAR")),
    "units below.txt": with_header(f"# {NAMES}\n# - deg deg - - - -\n", " "),
    "notes around.txt": with_header(f"# a b c d e f g\n# {NAMES}\n# t u v w x y z\n", " "),
    "savetxt.txt": with_header(f"# columns: {', '.join(ROWS)}\n", " "),
    "titled.csv": as_text("Galaxies 2024 1.0\nsep=,\n,,,\n" + "\n".join(lines(","))),
    "joined.csv": as_text("\n".join([*lines(",")[:9], lines(",")[0], *lines(",")[9:]])),
    "spaced quotes.csv": as_text("\n".join(lines(", ")).replace("GALAXY", '"GALAXY"')),
    "notes.csv": as_text(
        "\n".join(line + ',"two\nlines, really"' for line in lines(",")[1:]).join(
            [lines(",")[0] + ",note\n", ""]
        )
    ),
    "fortran.txt": in_fortran,
    "a.fits": as_fits,
    "padded [1].fits": lambda path: as_fits(path, padded=True),
    "later.fits": lambda path: as_fits(
        path, fits.ImageHDU(np.ones((2, 2))), fits.table_to_hdu(Table({"ra": [1.0]}))
    ),
    "a.fits.gz": as_fits,
    "group.h5": as_hdf5_group,
    "records.hdf5": lambda path: Table(ROWS).write(path, path="data"),
    "groups.parquet": lambda path: pq.write_table(
        pa.table(ROWS | {"kind": pa.array(ROWS["kind"]).dictionary_encode()}),
        path,
        row_group_size=7,
    ),
    "a.ecsv": lambda path: Table(ROWS).write(path),
    "commas.csv": as_text("\n".join(lines(","))),
    "spaced commas.csv": as_text("\n".join(lines(", "))),
    "semicolons.csv": as_text("\ufeff" + "\r\n".join(lines(";")) + "\r\n\r\n"),
    "tabs.tsv": as_text("# a survey, version 2\n\n" + "\n\n# more\n".join(lines("\t"))),
    "aligned.txt": as_text("\n".join(f"  {line} " for line in lines("   "))),
    "commented.dat": as_text("# made today\n# " + "\n".join(lines(" "))),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress("\n".join(lines(",")).encode())),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return ingested(sky_config(folder, write(folder / "clean.parquet", ROWS), where=WHERE))[0]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_store(name, clean, tmp_path):
    FORMS[name](tmp_path / name)
    arrays, summary = ingested(sky_config(tmp_path, tmp_path / name, where=WHERE))
    assert summary["read"] == 40 and arrays["id"].tolist() == ROWS["id"][::2].tolist()
    assert set(summary["dropped"]) <= {"cut kind == GALAXY", "no value for the cut kind == GALAXY"}
    for column, expected in clean.items():
        np.testing.assert_array_equal(arrays[column], expected)


@pytest.mark.parametrize(
    "name",
    [
        "a.fits",
        "a.fits.gz",
        "a.fits.xz",
        "a.fits.bz2",
        "a.zip",
        "a.vot",
        "a.ipac",
        "a.mrt",
        "group.h5",
        "groups.parquet",
        "commas.csv",
        "a.csv.gz",
    ],
)
def test_a_truncated_file_is_named_and_leaves_no_store(name, tmp_path):
    FORMS[name](path := tmp_path / name)
    data = path.read_bytes()
    path.write_bytes(data[: 7000 if name == "a.fits" else len(data) * 2 // 3])
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        ingested(sky_config(tmp_path, path))
    assert not (tmp_path / "run/catalog").exists()


@pytest.mark.parametrize("span_bytes", [1, 50, 97, 1000])
def test_text_cut_at_any_byte_gives_each_line_once(span_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "SPAN_BYTES", span_bytes)
    (path := tmp_path / "a.csv").write_text("\n".join(lines(",")[:9]))
    found, request = [], Request(("id",))
    for piece in readers.plan(path, request):
        for block in readers.read(piece, request, tmp_path):
            found += map(int, block.table["id"].to_pylist())
    assert found == ROWS["id"][:8].tolist()


@pytest.mark.parametrize(("ra_style", "dec_style"), [(":", ":"), (" ", " "), ("hms", "dms")])
def test_sexagesimal_positions_match_astropy(ra_style, dec_style, tmp_path):
    rows = sky_rows()
    assert ((rows["dec"] < 0) & (rows["dec"] > -1)).any()  # -00:30:00 has its sign on a zero
    ra = Angle(rows["ra"], units.deg).to_string(
        units.hourangle, sep=ra_style, precision=6, pad=True
    )
    dec = Angle(rows["dec"], units.deg).to_string(sep=dec_style, precision=6, alwayssign=True)
    arrays, _ = ingested(
        sky_config(
            tmp_path, write(tmp_path / "a.parquet", rows | {"ra": list(ra), "dec": list(dec)})
        )
    )
    np.testing.assert_allclose(arrays["coordinates"][:, :2].T, [rows["ra"], rows["dec"]], atol=1e-8)


MASKS_APART = {"serialize_method": "data_mask"}


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *((suffix, {}) for suffix in ("fits", "csv", "ecsv", "parquet")),
        *((suffix, MASKS_APART) for suffix in ("fits", "ecsv")),
        *(("txt", {"format": name}) for name in ("votable", "ascii.ipac", "ascii.mrt")),
        ("hdf5", {"path": "data", "serialize_meta": True}),
    ],
)
def test_masked_values_are_missing(suffix, options, tmp_path):
    table, third = Table(sky_rows()), np.arange(40) == 3
    table["z"], table["flag"] = (
        MaskedColumn(table["z"], mask=third),
        MaskedColumn(np.zeros(40, int), mask=np.roll(third, 1)),
    )
    table.write(tmp_path / f"a.{suffix}", **options)
    _, summary = ingested(sky_config(tmp_path, tmp_path / f"a.{suffix}", where=["flag != 1"]))
    assert summary["dropped"] == {"no value for the cut flag != 1": 1, "missing redshift": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id;ra;dec;z;e1;e2\n1;10,5;1,5;0,1;0,2;0,1\n", "'10,5'.*decimal point"),
        (b"1,10.5,1.5,0.1,0.2,0.1\n", "no line of column names"),
        (b"id,Ra,RA,dec,z,e1,e2\n1,1,1,1,1,0,0\n", "could be any of"),
        (b"id,raj,dec,z,e1,e2\n1,1,1,1,0,0\n", "no column 'ra'.*'raj'"),
        ("id,ra,dec,z,e1,e2\n".encode("utf-16"), "UTF-8"),
        (b"id,ra,dec,z,e1,e2\n1,25:00:00,1,0.1,0.1,0.1\n", "not hours"),
        (",".join(f"c{i}" for i in range(10_001)).encode(), "limit is 10,000"),
        (HEAD + b'1,1,1,1,0,0,"faint\n2,2,2,2,0,0,ok\n', "line 2 .*opens a quote"),
        (HEAD + b'\n1,1,1,1,0,0,"a\n2,2,2,2,0,0,b"\n3,3,3,3,0,0,c', "line 3 .*opens a quote"),
        (HEAD + b"1,1,1,1,0,0,a\n# so\n2,2,2,2,0,0,b,c\n", "line 4 .*has 8 fields"),
        (HEAD + b"1,1,1,1,0,0,a\n2,2,2,2,0,0," + b"x" * 5_000_000, "line 3 is longer than 1 MiB"),
        (b"x" * 5_000_000, "line 1 is longer than 1 MiB"),
        (HEAD + b"3.963334500863447E+16,1,1,1,0,0,a\n", "lost digits"),
        (HEAD + b"\xe9,1,1,1,0,0,a\n", "not UTF-8"),
        (b"\x93NUMPY\x01", "a NumPy array"),
        (b"\x80\x04K\x01.", "a pickle"),
        (b'<?xml version="1.0"?><VOTABLE><STREAM href="rows.bin"/></VOTABLE>', "only links"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_text_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        ingested(sky_config(tmp_path, tmp_path / "a.csv"))


def test_tdat_and_daophot(tmp_path):
    table = Table(sky_rows())
    table.meta["table_name"] = "galaxies"
    table.write(tmp_path / "a.tdat", format="ascii.tdat")
    header = {"N": table.colnames, "U": ["##"] * 6, "F": ["%-12d", *["%-12.6f"] * 5]}
    (tmp_path / "a.dao").write_text(
        "#K IRAF = V2.10 version %-23s\n#\n"
        + "".join(f"#{key} {' '.join(fields)}\n" for key, fields in header.items())
        + "".join("".join(header["F"]) % tuple(row) + "\n" for row in table)
    )
    for name in "a.tdat", "a.dao":
        arrays, _ = ingested(sky_config(tmp_path, tmp_path / name))
        np.testing.assert_allclose(arrays["coordinates"][:, 0], table["ra"], atol=1e-6)


def test_two_tables_with_the_columns_need_a_choice(tmp_path):
    as_fits(tmp_path / "a.fits", fits.table_to_hdu(Table(sky_rows(5))))
    with pytest.raises(InputError, match="Name one with `table`"):
        ingested(sky_config(tmp_path, tmp_path / "a.fits"))
    assert ingested(sky_config(tmp_path, tmp_path / "a.fits", table=2))[1]["galaxies"] == 40


def test_empty_files_among_many_are_skipped_and_row_numbers_run_on(tmp_path):
    write(tmp_path / "1.parquet", sky_rows(5, z=np.array([0.1, -1, 0.1, 0.1, 0.1])))
    (tmp_path / "2.csv").touch()
    (tmp_path / "3.csv").write_text("ra,dec,z,e1,e2\n")
    Table(sky_rows(0)).write(tmp_path / "4.fits")
    Table(sky_rows(3, 1)).write(tmp_path / "5.fits")
    arrays, summary = ingested(
        sky_config(tmp_path, [tmp_path / "5.fits", tmp_path / "?.*"], id=None)
    )
    assert arrays["id"].tolist() == [0, 2, 3, 4, 5, 6, 7] and summary["empty_files"] == 3
    np.testing.assert_array_equal(arrays["coordinates"][-3:, 0], sky_rows(3, 1)["ra"])


@needs_shared
@pytest.mark.parametrize(
    "pattern", ["", "small_sky_o1_collection/small_sky_order1", "**/*.parquet"]
)
def test_a_hats_folder_gives_each_row_once(pattern):
    files = find_files([str(SHARED / "hats" / pattern)], "files").tables
    ids = [i for file in files for i in pq.ParquetFile(file).read(["id"])["id"].to_pylist()]
    assert len(ids) == len(set(ids)) == 131
