"""The Numba kernel of the shell sums. `shell_table.py` defines them; `graph/wide.py` calls it."""

import numpy as np

from delta_hpc.ops.shell_table import FALL, INNER, OUTER, PEAK, RISE, SLOPE, Shells
from delta_hpc.ops.simd import (
    LANES,
    Pointer,
    inline,
    kernel,
    load,
    minimum,
    pointer,
    relu,
    smallest,
    splat,
    store,
    total,
)

Array = np.ndarray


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
            x0, y0 = splat(targets[i, 0] - centre[0]), splat(targets[i, 1] - centre[1])
            z0, a = splat(targets[i, 2] - centre[2]), axes[min(i, len(axes) - 1)]
            a00, a01, a02 = splat(a[0, 0]), splat(a[0, 1]), splat(a[0, 2])
            a10, a11, a12 = splat(a[1, 0]), splat(a[1, 1]), splat(a[1, 2])
            a20, a21, a22 = splat(a[2, 0]), splat(a[2, 1]), splat(a[2, 2])
            for at in range(0, n, LANES):
                x, y = load(nearby, at) - x0, load(nearby, size + at) - y0
                z = load(nearby, 2 * size + at) - z0
                dx, dy = a00 * x + a01 * y + a02 * z, a10 * x + a11 * y + a12 * z
                dz = a20 * x + a21 * y + a22 * z
                square = dx * dx + dy * dy + dz * dz * depth_counts
                scale = load(nearby, 3 * size + at) / (square + splat(1e-20))
                store(paired, at, square)
                store(paired, size + at, (dx * dx - dy * dy) * scale)
                store(paired, 2 * size + at, (dx + dx) * dy * scale)
                store(paired, 3 * size + at, dz * dz)
                too_deep = relu(dz * dz - deepest) * splat(1e6)
                starts[at // LANES], nearest[at // LANES] = at, smallest(square + too_deep)
            # Neighbouring tracers lie together, so inner shells can skip most vectors.
            count = -(-n // LANES)
            for s in range(len(table) - 1, -1, -1):
                count = _keep_nearer(starts, nearest, count, table[s, OUTER])
                _sum_shell(table[s], nearby, paired, starts[:count], size, out[i, :, s])


def _aligned(rows: int, size: int) -> Array:
    raw = np.empty(rows * size + LANES, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: rows * size].reshape(rows, size)


def shell_sums(
    targets: Array, axes: Array, target_starts: Array, tracers: Array, spans: Array, shells: Shells
) -> Array:
    size = (int(np.diff(spans).sum(axis=(1, 2)).max()) // LANES + 2) * LANES
    out = np.empty((len(targets), 3, len(shells.table)), np.float32)
    limits = np.array([shells.across, shells.along, shells.reach])
    scratch = _aligned(4, size), _aligned(4, size)
    _shell_sums(targets, axes, target_starts, tracers, spans, *shells, limits, out, *scratch)
    return out
