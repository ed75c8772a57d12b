"""The Triton kernel of the shell sums. `shell_table.py` defines them."""

import numpy as np
import torch
import triton
import triton.language as tl

from delta_hpc.ops import cuda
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
    x0, y0 = tl.load(targets + 3 * i, real, 0.0), tl.load(targets + 3 * i + 1, real, 0.0)
    z0 = tl.load(targets + 3 * i + 2, real, 0.0)
    frame = axes + 9 * tl.minimum(i, frames - 1)
    first_span = spans + tl.load(cells + i, real, 0) * (2 * COLUMNS)
    count = tl.zeros((BLOCK, SHELLS), tl.float32)
    q1, q2 = count, count
    for column in range(0, 2 * COLUMNS, 2):
        j, stop = tl.load(first_span + column, real, 0), tl.load(first_span + column + 1, real, 0)
        longest = tl.max(stop - j, axis=0)
        while longest > 0:
            valid, tracer = j < stop, tracers + 4 * j
            x = (tl.load(tracer, valid, 0.0) - x0).to(tl.float32)
            y = (tl.load(tracer + 1, valid, 0.0) - y0).to(tl.float32)
            z = (tl.load(tracer + 2, valid, 0.0) - z0).to(tl.float32)
            weight = tl.load(tracer + 3, valid, 0.0).to(tl.float32)
            dx, dy = _project(frame, real, x, y, z), _project(frame + 3, real, x, y, z)
            dz = _project(frame + 6, real, x, y, z)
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


def shell_sums(
    device: str,
    targets: np.ndarray,
    axes: np.ndarray,
    target_starts: np.ndarray,
    tracers: np.ndarray,
    spans: np.ndarray,
    shells: Shells,
) -> np.ndarray:
    cells = np.arange(len(spans)).repeat(np.diff(target_starts))
    count = len(shells.table)
    inputs = targets, axes, cells, tracers, spans, shells.table
    arrays = [torch.from_numpy(array).to(device) for array in inputs]
    out = torch.empty(len(targets), 3, count, device=device)
    # Triton launches on the thread's current device, and each new thread starts on the first.
    with torch.cuda.device(out.device if out.is_cuda else -1):
        cuda.launch(
            shell_kernel,
            (triton.cdiv(len(targets), BLOCK),),
            *arrays,
            out,
            len(targets),
            len(axes),
            count,
            COLUMNS=spans.shape[1],
            SHELLS=triton.next_power_of_2(count),
            SPHERES=shells.spheres,
            BLOCK=BLOCK,
            num_warps=4,
        )
    return out.cpu().numpy()
