"""Our streaming readers give back what astropy does, for random tables that astropy wrote."""

import numpy as np
import pyarrow as pa
import pytest
from astropy import units
from astropy.io import fits
from astropy.table import MaskedColumn, Table

from delta_hpc.ingest import readers, values
from delta_hpc.ingest.readers import fits as fits_reader
from delta_hpc.ingest.readers import text
from delta_hpc.ingest.readers.common import Request

SEEDS = range(25)
TYPES = ["i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "?", "U"]
WORDS = ["NGC 1", "a,b", 'say "hi"', "two  spaces", "x;y|z", "it's", "007", '5"', "a # b"]
UNITS = [None, "deg", "rad", "kpc", "km / s"]


def random_values(rng, kind, shape):
    if kind == "U":
        return rng.choice(WORDS, shape)
    if kind == "?":
        return rng.random(shape) < 0.5
    if kind.startswith("f"):
        return (rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8)).astype(kind)
    return rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind, endpoint=True)


def random_table(rng, vectors=True, unmasked=()):
    rows, table = rng.integers(1, 30), Table()
    for number in range(rng.integers(2, 9)):
        kind = rng.choice(TYPES)
        shape = [(), (), (1,), (3,), (2, 3)][rng.integers(5)] if vectors else ()
        column = random_values(rng, kind, (rows, *shape))
        if rng.random() < 0.5 and kind not in unmasked:
            column = MaskedColumn(column, mask=rng.random(column.shape) < 0.3)
        table[f"c{number}"] = column
        table[f"c{number}"].unit = None if kind in "U?" else rng.choice(UNITS)
    return table


def elements(table):
    """Each element's name in a config, its column, and its values."""
    for column in table.itercols():
        for index in np.ndindex(column.shape[1:]):
            name = column.name + "".join(f"[{i}]" for i in index)
            yield name, column, np.ma.asarray(column.data)[:, *index]


def assert_reads_as(path, expected, has_units=True):
    request = Request(tuple(name for name, *_ in elements(expected)), batch_rows=11)
    pieces = readers.plan(path, request)
    blocks = [block for piece in pieces for block in readers.read(piece, request, None)]
    table = pa.concat_tables(block.table for block in blocks)
    for name, column, wanted in elements(expected):
        found = values.plain(table[name])
        if wanted.dtype.kind in "US":
            wanted = wanted.astype("U")
        elif values.is_text(found):
            found = values.text_as_numbers(name, found, exact=wanted.dtype.kind != "f")
        if wanted.dtype.kind == "f":
            found = values.numbers(name, found).astype(wanted.dtype)
            np.testing.assert_array_equal(found, wanted.filled(np.nan), name)
        else:
            assert found.to_pylist() == wanted.tolist(), name
        if has_units:
            assert units.Unit(blocks[0].units[name]) == (column.unit or "")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("fits", {}),
        ("fits", {"serialize_method": "data_mask"}),
        ("parquet", {}),
        ("hdf5", {"path": "a/b", "serialize_meta": True}),
    ],
    ids=["fits", "fits with mask columns", "parquet", "hdf5"],
)
def test_binary_tables(suffix, options, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(fits_reader, "_READ_BYTES", 300)
    # astropy's masked truth values do not come back from FITS, even to astropy.
    unmasked = ["?"] if (suffix, options) == ("fits", {}) else []
    table = random_table(np.random.default_rng(seed), unmasked=unmasked)
    table.write(path := tmp_path / f"a.{suffix}", **options)
    if suffix != "parquet":
        assert_reads_as(path, Table.read(path))
        return
    # astropy needs pandas to read Parquet. It saves each value as it is, and a matrix as a vector.
    for name in table.colnames:
        if table[name].ndim > 2:
            unit = table[name].unit
            table[name] = table[name].reshape(len(table), -1)
            table[name].unit = unit
    assert_reads_as(path, table)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["csv", "tab", "basic", "commented_header", "ecsv"])
def test_delimited_text(name, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "SPAN_BYTES", 200)
    table = random_table(np.random.default_rng(seed), vectors=False)
    table["row"] = np.arange(len(table))  # so that no line is blank
    table.write(path := tmp_path / "a.txt", format=f"ascii.{name}")
    # Types are given, or astropy would read large integers as text and 007 as 7.
    types = {
        c.name: {"b": bool, "U": str}.get(c.dtype.kind, c.dtype.type) for c in table.itercols()
    }
    options = {} if name == "ecsv" else {"converters": types, "fast_reader": False}
    expected = Table.read(path, format=f"ascii.{name}", guess=False, **options)
    assert_reads_as(path, expected, has_units=name == "ecsv")


@pytest.mark.parametrize("seed", SEEDS)
def test_scaled_fits_columns_among_bits_and_arrays_of_variable_length(seed, tmp_path):
    rng, rows, columns = np.random.default_rng(seed), 20, []
    for number, (form, kind) in enumerate([("B", "u1"), ("I", "i2"), ("3J", "i4"), ("E", "f4")]):
        stored = random_values(rng, kind, (rows, 3) if form == "3J" else rows)
        null = None if form == "E" else int(stored.flat[0])
        columns.append(fits.Column(f"c{number}", form, array=stored, null=null))
    bits = rng.random((rows, 11)) < 0.5
    ragged = [rng.random(rng.integers(1, 4)) for _ in range(rows)]
    columns += [fits.Column("bits", "11X", array=bits), fits.Column("ragged", "PD()", array=ragged)]
    columns = [columns[i] for i in rng.permutation(len(columns))]
    fits.BinTableHDU.from_columns(columns).writeto(path := tmp_path / "a.fits")
    for number, column in enumerate(columns, 1):
        if column.name.startswith("c"):
            fits.setval(path, f"TSCAL{number}", value=rng.choice([1, 1e-4, -2.5]), ext=1)
            fits.setval(path, f"TZERO{number}", value=rng.choice([0, -128, 0.25]), ext=1)
    data, expected = fits.getdata(path), Table({"bits": bits})
    for column in columns:
        if column.name.startswith("c"):
            physical = data[column.name].astype(float)
            expected[column.name] = MaskedColumn(physical, mask=column.array == column.null)
    expected["ragged[1]"] = [cell[1] if len(cell) > 1 else np.nan for cell in ragged]
    assert_reads_as(path, expected)


def test_an_ascii_table_in_fits(tmp_path):
    columns = [
        fits.Column("id", "I19", array=39633345008634465 + np.arange(5)),
        fits.Column("z", "D25.17", array=np.random.default_rng(0).random(5), unit="deg"),
        fits.Column("n", "I4", array=[1, 2, -7, 4, 5], null="-7"),
        fits.Column("name", "A8", array=list("abcde")),
    ]
    fits.TableHDU.from_columns(columns).writeto(path := tmp_path / "a.fits")
    fits.setval(path, "TSCAL2", value=0.5, ext=1)
    data = fits.getdata(path)
    expected = Table({name: np.array(data[name]) for name in ("id", "z")}, units={"z": "deg"})
    expected["name"] = list("abcde")
    expected["n"] = MaskedColumn([1, 2, -7, 4, 5], mask=[0, 0, 1, 0, 0])
    assert_reads_as(path, expected)
