"""The Triton kernels of the sums over pairs. `shell_table.py` and `pair_grid.py` define them."""

import numpy as np
import torch
import triton
import triton.language as tl

from delta_hpc.ops import cuda
from delta_hpc.ops.pair_grid import MU_STEPS, PI_STEPS, SAME_SIGHT, PairGrid
from delta_hpc.ops.shell_table import Shells

BLOCK = 128


@triton.jit
def _project(axis, valid, x, y, z):
    return (
        tl.load(axis, valid, 0.0) * x
        + tl.load(axis + 1, valid, 0.0) * y
        + tl.load(axis + 2, valid, 0.0) * z
    )


@triton.jit
def _targets(targets, axes, cells, spans, i, real, frames, COLUMNS: tl.constexpr):
    """Their places, and the addresses of their axes and of their first runs of tracers."""
    x0, y0 = tl.load(targets + 3 * i, real, 0.0), tl.load(targets + 3 * i + 1, real, 0.0)
    z0 = tl.load(targets + 3 * i + 2, real, 0.0)
    frame = axes + 9 * tl.minimum(i, frames - 1)
    return x0, y0, z0, frame, spans + tl.load(cells + i, real, 0) * (2 * COLUMNS)


@triton.jit
def _offsets(tracer, valid, x0, y0, z0, frame, real):
    """Of each lane's tracer from its target, on that one's axes, and the tracer's weight."""
    x = (tl.load(tracer, valid, 0.0) - x0).to(tl.float32)
    y = (tl.load(tracer + 1, valid, 0.0) - y0).to(tl.float32)
    z = (tl.load(tracer + 2, valid, 0.0) - z0).to(tl.float32)
    weight = tl.load(tracer + 3, valid, 0.0).to(tl.float32)
    dx, dy = _project(frame, real, x, y, z), _project(frame + 3, real, x, y, z)
    return dx, dy, _project(frame + 6, real, x, y, z), weight


@triton.jit
def _clip(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _field(table, s, used, field: tl.constexpr):
    """[1, SHELLS]: a column of the table, in the order of `shell_table.py`."""
    return tl.load(table + 6 * s + field, used, 0.0)[None, :]


@triton.jit(do_not_specialize=["n", "frames", "shells"])
def shell_kernel(
    targets, axes, cells, tracers, spans, table, out, n, frames, shells,
    COLUMNS: tl.constexpr, SHELLS: tl.constexpr, BLOCK: tl.constexpr, SPHERES: tl.constexpr,
):  # fmt: skip
    """One target a lane. Lanes of one cell read the same tracer at the same time."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
    s = tl.arange(0, SHELLS).to(tl.int64)
    real, used = i < n, s < shells
    inner, rise = _field(table, s, used, 0), _field(table, s, used, 1)
    outer, fall = _field(table, s, used, 2), _field(table, s, used, 3)
    peak, slope = _field(table, s, used, 4), _field(table, s, used, 5)
    x0, y0, z0, frame, first_span = _targets(targets, axes, cells, spans, i, real, frames, COLUMNS)
    count = tl.zeros((BLOCK, SHELLS), tl.float32)
    q1, q2 = count, count
    for column in range(0, 2 * COLUMNS, 2):
        j, stop = tl.load(first_span + column, real, 0), tl.load(first_span + column + 1, real, 0)
        longest = tl.max(stop - j, axis=0)
        while longest > 0:
            dx, dy, dz, weight = _offsets(tracers + 4 * j, j < stop, x0, y0, z0, frame, real)
            square = dx * dx + dy * dy
            if SPHERES:
                square += dz * dz
            tent = tl.minimum((square[:, None] - inner) * rise, (outer - square[:, None]) * fall)
            profile = _clip(peak - (dz * dz)[:, None] * slope)
            share = _clip(tent) * profile * profile * weight[:, None]
            scale = 1 / (square + 1e-20)
            count += share
            q1 += share * ((dx * dx - dy * dy) * scale)[:, None]
            q2 += share * (2 * dx * dy * scale)[:, None]
            j += 1
            longest -= 1
    at, inside = out + (3 * i * shells)[:, None] + s[None, :], real[:, None] & used[None, :]
    tl.store(at, count, inside)
    tl.store(at + shells, q1, inside)
    tl.store(at + shells + shells, q2, inside)


@triton.jit
def _add_to_cell(at, inside, cells, weight, q1, q2):
    """No two lanes share a target, so the additions need not be atomic."""
    tl.store(at, tl.load(at, inside, 0.0) + weight, inside)
    tl.store(at + cells, tl.load(at + cells, inside, 0.0) + q1, inside)
    tl.store(at + 2 * cells, tl.load(at + 2 * cells, inside, 0.0) + q2, inside)


@triton.jit(do_not_specialize=["n", "frames", "rings"])
def grid_kernel(
    targets, axes, cells, tracers, spans, curvatures, edges2, out, n, frames, rings, pi_max,
    COLUMNS: tl.constexpr, EDGES: tl.constexpr, BLOCK: tl.constexpr, SPHERES: tl.constexpr,
    PI_STEPS: tl.constexpr, MU_STEPS: tl.constexpr, SAME_SIGHT: tl.constexpr,
):  # fmt: skip
    """One target a lane, as in `shell_kernel`. `out` starts as zeros."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
    real, e = i < n, tl.arange(0, EDGES).to(tl.int64)
    edge = tl.load(edges2 + e, e <= rings, float("inf"))[None, :]
    curvature = tl.load(curvatures + i, real, 0.0)
    x0, y0, z0, frame, first_span = _targets(targets, axes, cells, spans, i, real, frames, COLUMNS)
    rings = tl.cast(rings, tl.int64)
    count = rings * PI_STEPS
    if SPHERES:
        count += rings * MU_STEPS
    own = out + 3 * i * count
    for column in range(0, 2 * COLUMNS, 2):
        j, stop = tl.load(first_span + column, real, 0), tl.load(first_span + column + 1, real, 0)
        longest = tl.max(stop - j, axis=0)
        while longest > 0:
            dx, dy, dz, weight = _offsets(tracers + 4 * j, j < stop, x0, y0, z0, frame, real)
            across, depth = dx * dx + dy * dy, 1 + curvature * dz
            scale = weight / (across + 1e-20)
            q1, q2 = (dx * dx - dy * dy) * scale, 2 * dx * dy * scale
            length2 = across * curvature * curvature + depth * depth
            r_p2, along = across / length2, across * curvature + dz * depth
            pi2 = along * along / length2
            counts = (j < stop) & (r_p2 > SAME_SIGHT * SAME_SIGHT)
            ring = tl.sum((r_p2[:, None] >= edge).to(tl.int64), axis=1) - 1
            step = tl.minimum(tl.sqrt(pi2) / pi_max * PI_STEPS, PI_STEPS).to(tl.int64)
            inside = counts & (ring >= 0) & (ring < rings) & (step < PI_STEPS)
            _add_to_cell(own + ring * PI_STEPS + step, inside, count, weight, q1, q2)
            if SPHERES:
                r2 = r_p2 + pi2
                ring = tl.sum((r2[:, None] >= edge).to(tl.int64), axis=1) - 1
                mu = tl.sqrt(pi2 / (r2 + 1e-20))
                step = tl.minimum(mu * MU_STEPS, MU_STEPS - 1).to(tl.int64)
                at = own + rings * PI_STEPS + ring * MU_STEPS + step
                _add_to_cell(at, counts & (ring >= 0) & (ring < rings), count, weight, q1, q2)
            j += 1
            longest -= 1


def _launch(kernel, device, pairs, tables, sums, *numbers, **constants) -> np.ndarray:
    """[targets, 3, sums], from either kernel."""
    targets, axes, target_starts, tracers, spans = pairs
    cells = np.arange(len(spans)).repeat(np.diff(target_starts))
    inputs = targets, axes, cells, tracers, spans, *tables
    arrays = [torch.from_numpy(array).to(device) for array in inputs]
    out = torch.zeros(len(targets), 3, sums, device=device)
    # Triton launches on the thread's current device, and each new thread starts on the first.
    with torch.cuda.device(out.device if out.is_cuda else -1):
        cuda.launch(
            kernel,
            (triton.cdiv(len(targets), BLOCK),),
            *arrays,
            out,
            len(targets),
            len(axes),
            *numbers,
            COLUMNS=spans.shape[1],
            BLOCK=BLOCK,
            num_warps=4,
            **constants,
        )
    return out.cpu().numpy()


def shell_sums(
    device: str,
    targets: np.ndarray,
    axes: np.ndarray,
    target_starts: np.ndarray,
    tracers: np.ndarray,
    spans: np.ndarray,
    shells: Shells,
) -> np.ndarray:
    count = len(shells.table)
    return _launch(
        shell_kernel,
        device,
        (targets, axes, target_starts, tracers, spans),
        [shells.table],
        count,
        count,
        SHELLS=triton.next_power_of_2(count),
        SPHERES=shells.spheres,
    )


def grid_sums(
    device: str,
    targets: np.ndarray,
    axes: np.ndarray,
    target_starts: np.ndarray,
    tracers: np.ndarray,
    spans: np.ndarray,
    grid: PairGrid,
) -> np.ndarray:
    return _launch(
        grid_kernel,
        device,
        (targets, axes, target_starts, tracers, spans),
        [grid.curvatures(targets), np.square(grid.edges).astype(np.float32)],
        grid.cells,
        grid.rings,
        float(grid.pi_max),
        EDGES=triton.next_power_of_2(len(grid.edges)),
        SPHERES=grid.spheres,
        PI_STEPS=PI_STEPS,
        MU_STEPS=MU_STEPS,
        SAME_SIGHT=SAME_SIGHT,
    )
