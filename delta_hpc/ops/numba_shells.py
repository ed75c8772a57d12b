"""The Numba kernels of the sums over pairs, which `graph/wide.py` calls.

`shell_table.py` defines the sums in soft shells, and `pair_grid.py` those in sharp cells. Both
kernels collect the tracers near a cell of targets, and turn them onto each target's axes.
"""

import numpy as np

from delta_hpc.ops.pair_grid import MU_STEPS, PI_STEPS, SAME_SIGHT, PairGrid
from delta_hpc.ops.shell_table import FALL, INNER, OUTER, PEAK, RISE, SLOPE, Shells
from delta_hpc.ops.simd import (
    LANES,
    RECORD,
    Lanes,
    Pointer,
    add_if_at_least,
    add_record,
    any_both_below,
    inline,
    kernel,
    load,
    minimum,
    pointer,
    relu,
    smallest,
    splat,
    store,
    store_records,
    store_whole,
    total,
)

Array = np.ndarray
Vector = tuple[Lanes, Lanes, Lanes]

# Neighbouring tracers fall into the same cell, where each addition would wait for the last. So
# the lanes take turns among several copies of the sums.
COPIES = 4
# Pairs wait in blocks that fit the first cache, between finding their cells and being added.
BLOCK = 16 * LANES


@inline
def _centre_and_slack(targets: Array, axes: Array, reach: float) -> tuple[Array, float]:
    """Their middle, and by how much a length measured from there, on the first one's axes, can
    differ from that length measured from any of them on its own."""
    centre = np.empty(3)
    for axis in range(3):
        centre[axis] = (targets[:, axis].min() + targets[:, axis].max()) / 2
    radius = turn = 0.0
    for i in range(len(targets)):
        offset = tilt = 0.0
        for axis in range(3):
            offset += (targets[i, axis] - centre[axis]) ** 2
            tilt += (axes[min(i, len(axes) - 1), 2, axis] - axes[0, 2, axis]) ** 2
        radius, turn = max(radius, offset), max(turn, tilt)
    return centre, np.sqrt(radius) + reach * np.sqrt(turn) + 1e-3


@inline
def _collect(
    tracers: Array, spans: Array, centre: Array, up: Array, limits: Array, near: Array
) -> int:
    """Copy the tracers within `limits` of `centre`: across `up`, along it, and in all.

    The offsets are formed in float64, and are then small enough to cast.
    """
    across, along, whole = limits[0] ** 2, limits[1] ** 2, limits[2] ** 2
    n = 0
    for start, stop in spans:
        for j in range(start, stop):
            x, y = tracers[j, 0] - centre[0], tracers[j, 1] - centre[1]
            z = tracers[j, 2] - centre[2]
            near[0, n], near[1, n], near[2, n], near[3, n] = x, y, z, tracers[j, 3]
            square, depth = x * x + y * y + z * z, (up[0] * x + up[1] * y + up[2] * z) ** 2
            n += (square - depth <= across) & (depth <= along) & (square <= whole)  # no branch
    near[:, n : n + LANES] = 0
    return n


@inline
def _vector(x: float, y: float, z: float) -> Vector:
    return splat(x), splat(y), splat(z)


@inline
def _view(target: Array, centre: Array, a: Array) -> tuple[Vector, Vector, Vector, Vector]:
    """A target's offset from the centre, and its three axes `a`."""
    return (
        _vector(target[0] - centre[0], target[1] - centre[1], target[2] - centre[2]),
        _vector(a[0, 0], a[0, 1], a[0, 2]),
        _vector(a[1, 0], a[1, 1], a[1, 2]),
        _vector(a[2, 0], a[2, 1], a[2, 2]),
    )


@inline
def _offsets(nearby: Pointer, size: int, at: int, view: tuple[Vector, ...]) -> Vector:
    """Of a vector of collected tracers from a target, on its axes."""
    place, first, second, up = view
    x, y = load(nearby, at) - place[0], load(nearby, size + at) - place[1]
    z = load(nearby, 2 * size + at) - place[2]
    return (
        first[0] * x + first[1] * y + first[2] * z,
        second[0] * x + second[1] * y + second[2] * z,
        up[0] * x + up[1] * y + up[2] * z,
    )


@inline
def _quadrupole(dx: Lanes, dy: Lanes, weight: Lanes, square: Lanes) -> tuple[Lanes, Lanes]:
    scale = weight / (square + splat(1e-20))
    return (dx * dx - dy * dy) * scale, (dx + dx) * dy * scale


@inline
def _keep_nearer(starts: Array, nearest: Array, count: int, square: float) -> int:
    """Of `count` vectors of tracers, keep those whose nearest is within a squared radius."""
    kept = 0
    for v in range(count):
        starts[kept], nearest[kept] = starts[v], nearest[v]
        kept += nearest[v] < square  # no branch
    return kept


@inline
def _sum_shell(
    shell: Array, nearby: Pointer, paired: Pointer, starts: Array, size: int, out: Array
) -> None:
    inner, rise = splat(shell[INNER]), splat(shell[RISE])
    outer, fall = splat(shell[OUTER]), splat(shell[FALL])
    peak, slope, one = splat(shell[PEAK]), splat(shell[SLOPE]), splat(1)
    count = q1 = q2 = splat(0)
    for at in starts:
        square = load(paired, at)
        share = relu(minimum(minimum((square - inner) * rise, (outer - square) * fall), one))
        if shell[SLOPE]:
            profile = relu(minimum(peak - load(paired, 3 * size + at) * slope, one))
            share = share * profile * profile
        count += share * load(nearby, 3 * size + at)
        q1 += share * load(paired, size + at)
        q2 += share * load(paired, 2 * size + at)
    out[0], out[1], out[2] = total(count), total(q1), total(q2)


@kernel
def _shell_sums(
    targets: Array,
    axes: Array,
    target_starts: Array,
    tracers: Array,
    spans: Array,
    table: Array,
    spheres: bool,
    limits: Array,
    out: Array,
    near: Array,
    pairs: Array,
) -> None:
    size = near.shape[1]
    nearby, paired = pointer(near), pointer(pairs)
    depth_counts = splat(1 if spheres else 0)
    deepest = splat(limits[1] ** 2)
    starts, nearest = np.empty(size // LANES, np.int64), np.empty(size // LANES, np.float32)
    for cell in range(len(spans)):
        first, last = target_starts[cell], target_starts[cell + 1]
        own_axes = axes[first:last] if len(axes) > 1 else axes
        centre, slack = _centre_and_slack(targets[first:last], own_axes, limits[2])
        n = _collect(tracers, spans[cell], centre, own_axes[0, 2], limits + slack, near)
        for i in range(first, last):
            view = _view(targets[i], centre, axes[min(i, len(axes) - 1)])
            for at in range(0, n, LANES):
                dx, dy, dz = _offsets(nearby, size, at, view)
                square = dx * dx + dy * dy + dz * dz * depth_counts
                q1, q2 = _quadrupole(dx, dy, load(nearby, 3 * size + at), square)
                store(paired, at, square)
                store(paired, size + at, q1)
                store(paired, 2 * size + at, q2)
                store(paired, 3 * size + at, dz * dz)
                too_deep = relu(dz * dz - deepest) * splat(1e6)
                starts[at // LANES], nearest[at // LANES] = at, smallest(square + too_deep)
            # Neighbouring tracers lie together, so inner shells can skip most vectors.
            count = -(-n // LANES)
            for s in range(len(table) - 1, -1, -1):
                count = _keep_nearer(starts, nearest, count, table[s, OUTER])
                _sum_shell(table[s], nearby, paired, starts[:count], size, out[i, :, s])


@inline
def _on_own_axes(limits: Array, curvature: float) -> Array:
    """The `limits` of r_p, |Pi| and r, as those of offsets on a target's axes.

    The line to a pair's midpoint leans from the target's own by an angle whose sine is r_p times
    `curvature`, which is 1 over twice the target's distance.
    """
    r_p, pi, r = limits
    lean = min(curvature * r_p, 1.0)
    return np.array([min(r_p + lean * pi, r), min(pi + lean * r_p, r), r]) + 1e-3


@inline
def _keep_inside(
    nearby: Pointer, size: int, n: int, view: tuple[Vector, ...], limits: Array, paired: Pointer
) -> int:
    """Store dx, dy, dz and the weight of the vectors that have a tracer within the limits."""
    across, along = splat(limits[0] ** 2), splat(limits[1] ** 2)
    kept = 0
    for at in range(0, n, LANES):
        dx, dy, dz = _offsets(nearby, size, at, view)
        store(paired, 4 * kept, dx)
        store(paired, 4 * kept + LANES, dy)
        store(paired, 4 * kept + 2 * LANES, dz)
        store(paired, 4 * kept + 3 * LANES, load(nearby, 3 * size + at))
        kept += LANES * any_both_below(dx * dx + dy * dy, across, dz * dz, along)  # no branch
    return kept


@inline
def _separation(across: Lanes, dz: Lanes, curvature: Lanes) -> tuple[Lanes, Lanes]:
    """r_p² and Pi², from dx² + dy² and dz. No digits cancel in this form."""
    depth = splat(1) + curvature * dz
    scale = splat(1) / (across * curvature * curvature + depth * depth)
    along = across * curvature + dz * depth
    return across * scale, along * along * scale


# A target's sums are records in slots. Each grid has a row of slots for the pairs inside its first
# edge and one for those beyond its last, and each row has a last slot for pairs that are too deep
# or on one line of sight. So every pair has a slot, and nothing branches.
_CYLINDER_ROW, _SPHERE_ROW = PI_STEPS + 1, MU_STEPS + 1


@inline
def _cylinder_slot(r_p2: Lanes, pi2: Lanes, slot: Lanes, edges2: Array, pi_edges2: Array) -> Lanes:
    row = splat(0)
    for edge in range(len(edges2)):
        row = add_if_at_least(row, splat(RECORD * _CYLINDER_ROW), r_p2, splat(edges2[edge]))
    for step in range(PI_STEPS):
        slot = add_if_at_least(slot, splat(RECORD), pi2, splat(pi_edges2[step + 1]))
    return slot + row


@inline
def _sphere_slot(r_p2: Lanes, pi2: Lanes, slot: Lanes, edges2: Array) -> Lanes:
    r2, row = r_p2 + pi2, splat(0)
    for edge in range(len(edges2)):
        row = add_if_at_least(row, splat(RECORD * _SPHERE_ROW), r2, splat(edges2[edge]))
    for step in range(1, MU_STEPS):
        slot = add_if_at_least(slot, splat(RECORD), pi2, r2 * splat((step / MU_STEPS) ** 2))
    return add_if_at_least(slot, splat(RECORD), splat(SAME_SIGHT**2), r_p2) + row


@kernel
def _grid_sums(
    targets: Array,
    axes: Array,
    target_starts: Array,
    tracers: Array,
    spans: Array,
    curvatures: Array,
    edges2: Array,
    pi_edges2: Array,
    spheres: bool,
    limits: Array,
    slot_of_cell: Array,
    out: Array,
    near: Array,
    pairs: Array,
    sums: Array,
    waiting: Array,
    slots: Array,
) -> None:
    size = near.shape[1]
    nearby, paired, summed = pointer(near), pointer(pairs), pointer(sums)
    records, slot_at = pointer(waiting), pointer(slots)
    for lane in range(LANES):
        records[lane] = lane % COPIES * sums.shape[1]
    first_cylinder = load(records, 0)
    first_sphere = first_cylinder + splat(RECORD * _CYLINDER_ROW * (len(edges2) + 1))
    for cell in range(len(spans)):
        first, last = target_starts[cell], target_starts[cell + 1]
        own_axes = axes[first:last] if len(axes) > 1 else axes
        own_limits = _on_own_axes(limits, curvatures[first:last].max())
        centre, slack = _centre_and_slack(targets[first:last], own_axes, limits[2])
        n = _collect(tracers, spans[cell], centre, own_axes[0, 2], own_limits + slack, near)
        for i in range(first, last):
            view = _view(targets[i], centre, axes[min(i, len(axes) - 1)])
            kept = _keep_inside(nearby, size, n, view, own_limits, paired)
            curvature = splat(curvatures[i])
            for start in range(0, kept, BLOCK):
                count = min(BLOCK, kept - start)
                for at in range(0, count, LANES):
                    pair = 4 * (start + at)
                    dx, dy = load(paired, pair), load(paired, pair + LANES)
                    dz, weight = load(paired, pair + 2 * LANES), load(paired, pair + 3 * LANES)
                    across = dx * dx + dy * dy
                    q1, q2 = _quadrupole(dx, dy, weight, across)
                    store_records(records, RECORD * at, weight, q1, q2)
                    r_p2, pi2 = _separation(across, dz, curvature)
                    slot = _cylinder_slot(r_p2, pi2, first_cylinder, edges2, pi_edges2)
                    store_whole(slot_at, at, slot)
                    if spheres:
                        slot = _sphere_slot(r_p2, pi2, first_sphere, edges2)
                        store_whole(slot_at, BLOCK + at, slot)
                for at in range(0, count, LANES):
                    for j in range(at, at + LANES):
                        add_record(summed, slot_at[j], records, RECORD * j)
                        if spheres:
                            add_record(summed, slot_at[BLOCK + j], records, RECORD * j)
            _move_sums(sums, slot_of_cell, out[i])


@inline
def _move_sums(sums: Array, slot_of_cell: Array, out: Array) -> None:
    """Add up the copies into `out` [3, cells], and clear them."""
    summed, length = pointer(sums), sums.shape[1]
    for at in range(0, length, LANES):
        together = load(summed, at)
        for copy in range(1, COPIES):
            together += load(summed, copy * length + at)
            store(summed, copy * length + at, splat(0))
        store(summed, at, together)
    for term in range(3):
        for cell in range(len(slot_of_cell)):
            out[term, cell] = summed[RECORD * slot_of_cell[cell] + term]
    sums[0] = 0


def _aligned(rows: int, size: int) -> Array:
    raw = np.empty(rows * size + LANES, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: rows * size].reshape(rows, size)


def _pair_scratch(spans: Array) -> tuple[Array, Array]:
    """Room for four numbers of every tracer near any one cell, twice."""
    size = (int(np.diff(spans).sum(axis=(1, 2)).max()) // LANES + 2) * LANES
    return _aligned(4, size), _aligned(4, size)


def shell_sums(
    targets: Array, axes: Array, target_starts: Array, tracers: Array, spans: Array, shells: Shells
) -> Array:
    out = np.empty((len(targets), 3, len(shells.table)), np.float32)
    limits = np.array([shells.across, shells.along, shells.reach])
    scratch = _pair_scratch(spans)
    _shell_sums(targets, axes, target_starts, tracers, spans, *shells, limits, out, *scratch)
    return out


def grid_sums(
    targets: Array, axes: Array, target_starts: Array, tracers: Array, spans: Array, grid: PairGrid
) -> Array:
    rows = grid.rings + 2
    slots = np.arange(rows * (_CYLINDER_ROW + _SPHERE_ROW))
    of_grids = (part.reshape(rows, -1) for part in np.split(slots, [rows * _CYLINDER_ROW]))
    slot_of_cell = np.concatenate([part[1:-1, :-1].ravel() for part in of_grids])[: grid.cells]
    sums = _aligned(COPIES, -(-RECORD * len(slots) // LANES) * LANES)
    sums[:] = 0
    out = np.empty((len(targets), 3, grid.cells), np.float32)
    _grid_sums(
        targets,
        axes,
        target_starts,
        tracers,
        spans,
        grid.curvatures(targets),
        np.square(grid.edges).astype(np.float32),
        np.square(grid.pi_edges).astype(np.float32),
        grid.spheres,
        np.array([grid.edges[-1], grid.along, grid.reach]),
        slot_of_cell,
        out,
        *_pair_scratch(spans),
        sums,
        _aligned(RECORD, BLOCK),
        np.empty(2 * BLOCK, np.int32),
    )
    return out
