"""From a batch of a survey's columns to rows in the package's own units and frame."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from delta_hpc.config import Catalog, Position, Shape, Shapes, SkyPosition
from delta_hpc.errors import InputError
from delta_hpc.geometry import frames
from delta_hpc.geometry.distances import MAX_REDSHIFT
from delta_hpc.geometry.space import wrap
from delta_hpc.ingest import values
from delta_hpc.ingest.cuts import Cut
from delta_hpc.ingest.tally import Tally

DROPPED, NO_SHAPE = "dropped: ", "no shape: "
MAX_GROUPS = 64
MAX_ELLIPTICITY = 2.0  # measured distortions can exceed 1
MAX_COORDINATE = 1e6
_MISSING_LABEL = "(missing)"
# A few wild values are failed measurements. More than this share is a wrong column or unit.
_WILD_SHARE = 0.2

Columns = dict[str, np.ndarray | pa.Array]


def needed_columns(source: Catalog | Shapes) -> tuple[str, ...]:
    names = [source.id, *source.properties, *(Cut.parse(cut).column for cut in source.where)]
    names += source.shape.columns if source.shape else []
    if isinstance(source, Catalog):
        names = [*source.position.columns, *names, source.groups]
        names += source.truth.columns if source.truth else []
        names += [source.duplicates.by] if source.duplicates else []
    elif source.position:
        names += [source.position.ra, source.position.dec]
    return tuple(dict.fromkeys(name for name in names if name))


class _Batch:
    """The rows that are still kept, with a count for each reason to drop one."""

    def __init__(self, table: pa.Table, first_serial: int, tally: Tally) -> None:
        self.from_text = table.schema.metadata is not None
        self.raw = {name: values.plain(table[name]) for name in table.column_names}
        self.out: Columns = {"serial": first_serial + np.arange(len(table))}
        self.tally = tally
        tally.count("read", len(table))

    def __len__(self) -> int:
        return len(self.out["serial"])

    def keep(self, *tests: tuple[str, np.ndarray]) -> None:
        kept = np.ones(len(self), bool)
        for reason, passed in tests:
            self.tally.count(DROPPED + reason, kept & ~passed)
            kept &= passed
        if not kept.all():
            mask = pa.array(kept)
            self.raw = {name: column.filter(mask) for name, column in self.raw.items()}
            self.out = {name: np.asarray(column)[kept] for name, column in self.out.items()}

    def measured(self, column: str | None) -> np.ndarray:
        return values.measured(str(column), self.raw[str(column)])


def _sky_position(batch: _Batch, position: Position | SkyPosition) -> None:
    ra_name, dec_name = str(position.ra), str(position.dec)
    ra = values.degrees(ra_name, batch.raw[ra_name], hours=True)
    dec = values.without_sentinels(values.degrees(dec_name, batch.raw[dec_name], hours=False))
    ra = np.where(ra == -99, ra, values.without_sentinels(ra))  # -99 is a valid RA
    for name, angle, limit in (ra_name, ra, 720), (dec_name, dec, 90):
        if (np.abs(angle) > limit).any():
            raise InputError(
                f"the column {name!r} runs from {np.nanmin(angle):g} to {np.nanmax(angle):g}, "
                f"beyond ±{limit} degrees. Are ra and dec swapped, or in another unit?"
            )
    batch.out |= {"c0": wrap(ra, 360), "c1": dec}
    batch.keep(("missing position", np.isfinite(ra) & np.isfinite(dec)))


def _position(batch: _Batch, position: Position) -> None:
    if position.sky:
        _sky_position(batch, position)
        redshift = batch.out["c2"] = batch.measured(position.redshift)
        batch.tally.observe("redshift", redshift)
        batch.keep(
            ("missing redshift", np.isfinite(redshift)),
            ("redshift of 0 or below", redshift > 0),
            (f"redshift above {MAX_REDSHIFT:g}", redshift <= MAX_REDSHIFT),
        )
        return
    xyz = [values.numbers(name, batch.raw[name]) for name in position.columns]
    known = np.all([np.abs(axis) < 1e19 for axis in xyz], axis=0)
    for i, (name, axis) in enumerate(zip(position.columns, xyz)):
        batch.tally.observe(f"coordinate {name}", axis[known])
        axis = np.where(known, axis, 0)
        batch.out[f"c{i}"] = wrap(axis, position.periodic) if position.periodic else axis
    batch.keep(("missing position", known))


def _shape(batch: _Batch, shape: Shape, role: str) -> tuple[np.ndarray, np.ndarray]:
    """Ellipticities in the internal frame and their weights; both 0 where there is no shape."""
    tally = batch.tally
    if shape.angle:
        angle = batch.measured(shape.angle)
        tally.observe(role, angle)
        tally.count(f"{role} fractions", np.abs(angle - np.rint(angle)) > 0)
        e = frames.from_angle(np.radians(angle) if shape.unit == "deg" else angle)
    else:
        e = np.stack([batch.measured(shape.e1), batch.measured(shape.e2)], axis=1)
        e[(e[:, 0] == e[:, 1]) & np.isin(np.abs(e[:, 0]), (1, 9, 10, 99))] = np.nan  # placeholders
    size = np.sqrt(e[:, 0] ** 2 + e[:, 1] ** 2)
    if not shape.angle:
        tally.observe(role, size)
        tally.count(f"{role} too large", size > MAX_ELLIPTICITY)
    weight = np.ones(len(batch))
    if shape.weight:
        weight = values.numbers(shape.weight, batch.raw[shape.weight])
    usable = np.ones(len(batch), bool)
    for reason, passed in (
        ("missing or a sentinel", size <= MAX_ELLIPTICITY),
        ("e1 = e2 = 0", size > 1e-15),
        ("weight missing, 0 or below", (weight > 1e-30) & (weight < 1e19)),
    ):
        if role == "shape":
            tally.count(NO_SHAPE + reason, usable & ~passed)
        usable &= passed
    e = np.where(usable[:, None], frames.convert(e, shape.frame), 0) + 0.0  # no -0
    return e.astype(np.float32), np.where(usable, weight, 0).astype(np.float32)


def _extras(batch: _Batch, source: Catalog) -> None:
    if source.truth:
        truth, _ = _shape(batch, source.truth, "truth")
        batch.out |= {"truth1": truth[:, 0], "truth2": truth[:, 1]}
    if source.duplicates and source.duplicates.by:
        batch.out["preference"] = batch.measured(source.duplicates.by)
    if source.groups:
        labels = values.labels(source.groups, batch.raw[source.groups]).fill_null(_MISSING_LABEL)
        batch.tally.note("groups", pc.unique(labels)[: MAX_GROUPS + 1].to_pylist())
        _check_groups(source, batch.tally)
        batch.out["group"] = labels


def clean(table: pa.Table, source: Catalog | Shapes, first_serial: int, tally: Tally) -> pa.Table:
    """The kept rows. `serial` numbers them as read, and c0, c1, c2 are their coordinates."""
    batch = _Batch(table, first_serial, tally)
    for cut in map(Cut.parse, source.where):
        batch.keep((f"cut {cut.text}", cut.passes(batch.raw[cut.column])))
    if isinstance(source, Catalog):
        _position(batch, source.position)
    elif source.position:
        _sky_position(batch, source.position)
    if source.shape:
        e, weight = _shape(batch, source.shape, "shape")
        batch.out |= {"e1": e[:, 0], "e2": e[:, 1], "weight": weight}
    for name in source.properties:
        batch.out[f"property {name}"] = batch.measured(name).astype(np.float32)
    if source.id:
        ids = values.identifiers(source.id, batch.raw[source.id], from_text=batch.from_text)
        if ids.null_count < len(ids):
            tally.note("id types", [str(ids.type)])
        batch.out["id"] = ids
    if isinstance(source, Catalog):
        _extras(batch, source)
    return pa.table(batch.out)


def _check_groups(source: Catalog, tally: Tally) -> None:
    if len(tally.labels.get("groups", [])) > MAX_GROUPS:
        raise InputError(
            f"catalog.groups: the column {source.groups!r} has over {MAX_GROUPS} values. "
            "Name a column of classes, or bin this one."
        )


def _check_shape(shape: Shape | None, role: str, tally: Tally) -> None:
    if shape is None or role not in tally.ranges:
        return
    low, high = tally.ranges[role]
    extent, count = max(-low, high), tally.counts[role]
    if not shape.angle:
        if tally.counts[f"{role} too large"] > _WILD_SHARE * count:
            raise InputError(
                f"The columns {shape.e1!r} and {shape.e2!r} give |e| from {low:g} to {high:g}, "
                "which is too large for an ellipticity. Check the columns, or cut failed "
                "measurements with `where`."
            )
        return
    found = f"The column {shape.angle!r} runs from {low:g} to {high:g}"
    if shape.unit == "rad" and extent > 2 * np.pi + 1e-3:
        raise InputError(f"{found}, too far for radians. It is likely in degrees: set unit: deg.")
    if extent > 360.001:
        raise InputError(f"{found}, beyond ±360 degrees. Check the column, or cut those rows.")
    if shape.unit == "deg" and 1 < extent < 6.3 and tally.counts[f"{role} fractions"] >= 20:
        raise InputError(
            f"{found}, too little for degrees. It is likely in radians: set unit: rad."
        )


def check_units(source: Catalog | Shapes, tally: Tally) -> None:
    """Refuse a column whose values, over all files, point to another unit."""
    _check_shape(source.shape, "shape", tally)
    if not isinstance(source, Catalog):
        return
    _check_shape(source.truth, "truth", tally)
    _check_groups(source, tally)
    position = source.position
    too_far = tally.counts[f"{DROPPED}redshift above {MAX_REDSHIFT:g}"]
    if too_far > _WILD_SHARE * tally.counts["redshift"]:
        low, high = tally.ranges["redshift"]
        raise InputError(
            f"The column {position.redshift!r} runs from {low:g} to {high:g}, too far for "
            "redshifts. It is likely a velocity in km/s: name the redshift, or divide by c."
        )
    for name in position.columns:
        low, high = tally.ranges.get(f"coordinate {name}", (0, 0))
        found = f"The column {name!r} runs from {low:g} to {high:g}"
        if position.periodic and high - low > 1.25 * position.periodic:
            raise InputError(
                f"{found}, but position.periodic is {position.periodic:g}. "
                "Give both in Mpc/h, and cut rows that hold placeholders."
            )
        if max(-low, high) > MAX_COORDINATE or high - low > MAX_COORDINATE / 20:
            raise InputError(f"{found}, too far for Mpc/h. It is likely in kpc/h: divide by 1000.")
