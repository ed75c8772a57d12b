"""The Numba kernel of the wide quadrupoles. `graph/wide.py` defines them and lays out the cells."""

import numpy as np

from delta_hpc.ops.simd import LANES, kernel, load, minimum, pointer, relu, splat, store, total

Array = np.ndarray


@kernel
def _shell_sums(
    targets: Array,
    axes: Array,
    target_starts: Array,
    sources: Array,
    spans: Array,
    knots: Array,
    out: Array,
    near: Array,
    pairs: Array,
) -> None:
    size = near.shape[1]
    nearby, paired = pointer(near), pointer(pairs)
    for cell in range(len(spans)):
        # Offsets from the cell's first galaxy are formed in float64, and are small enough to cast.
        origin, n = targets[target_starts[cell]], 0
        for start, stop in spans[cell]:
            for j in range(start, stop):
                for axis in range(3):
                    nearby[axis * size + n] = sources[j, axis] - origin[axis]
                nearby[3 * size + n] = sources[j, 3]
                n += 1
        for column in range(4):
            store(nearby, column * size + n, splat(0))
        for i in range(target_starts[cell], target_starts[cell + 1]):
            x0, y0 = splat(targets[i, 0] - origin[0]), splat(targets[i, 1] - origin[1])
            z0, a = splat(targets[i, 2] - origin[2]), axes[min(i, len(axes) - 1)]
            a00, a01, a02 = splat(a[0, 0]), splat(a[0, 1]), splat(a[0, 2])
            a10, a11, a12 = splat(a[1, 0]), splat(a[1, 1]), splat(a[1, 2])
            a20, a21, a22 = splat(a[2, 0]), splat(a[2, 1]), splat(a[2, 2])
            for at in range(0, n, LANES):
                x, y = load(nearby, at) - x0, load(nearby, size + at) - y0
                z = load(nearby, 2 * size + at) - z0
                dx, dy = a00 * x + a01 * y + a02 * z, a10 * x + a11 * y + a12 * z
                dz = a20 * x + a21 * y + a22 * z
                square = dx * dx + dy * dy + dz * dz
                scale = load(nearby, 3 * size + at) / (square + splat(1e-20))
                store(paired, at, square)
                store(paired, size + at, (dx * dx - dy * dy) * scale)
                store(paired, 2 * size + at, (dx + dx) * dy * scale)
            for s in range(len(knots) - 2):
                inner, outer = splat(knots[s]), splat(knots[s + 2])
                rise = splat(1 / (knots[s + 1] - knots[s]))
                fall = splat(1 / (knots[s + 2] - knots[s + 1]))
                count = q1 = q2 = splat(0)
                for at in range(0, n, LANES):
                    square = load(paired, at)
                    share = relu(minimum((square - inner) * rise, (outer - square) * fall))
                    count += share * load(nearby, 3 * size + at)
                    q1 += share * load(paired, size + at)
                    q2 += share * load(paired, 2 * size + at)
                out[i, 0, s], out[i, 1, s], out[i, 2, s] = total(count), total(q1), total(q2)


def _aligned(rows: int, size: int) -> Array:
    raw = np.empty(rows * size + LANES, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: rows * size].reshape(rows, size)


def shell_sums(
    targets: Array, axes: Array, target_starts: Array, sources: Array, spans: Array, knots: Array
) -> Array:
    size = (int(np.diff(spans).sum(axis=(1, 2)).max()) // LANES + 2) * LANES
    out = np.empty((len(targets), 3, len(knots) - 2), np.float32)
    scratch = _aligned(4, size), _aligned(3, size)
    _shell_sums(targets, axes, target_starts, sources, spans, knots, out, *scratch)
    return out
