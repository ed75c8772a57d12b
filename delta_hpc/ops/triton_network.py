"""Triton kernels of the fused operations. `plain.py` defines what they compute.

Every offset is formed in int64. Nothing uses atomics, so results repeat exactly: each program
writes its own partial sum of a weight's gradient, and senders gather theirs through the
transposed table. Products use three TF32 passes, which is as exact as float32.
"""

import triton
import triton.language as tl


@triton.jit
def _span(start, size: tl.constexpr):
    return start + tl.arange(0, size).to(tl.int64)


@triton.jit
def _block(axis: tl.constexpr):
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _relu(x):
    return tl.where(x < 0, 0.0, x)  # passes NaN on, as torch does


@triton.jit
def _rows(array, rows, valid, stride: tl.constexpr, C: tl.constexpr):
    return tl.load(array + rows[:, None] * stride + _span(0, C)[None, :], valid[:, None], 0.0)


@triton.jit
def _store_rows(array, rows, valid, stride: tl.constexpr, C: tl.constexpr, values):
    tl.store(array + rows[:, None] * stride + _span(0, C)[None, :], values, valid[:, None])


@triton.jit
def _add_product(y, x, weight, rows, valid, K: tl.constexpr, N: tl.constexpr):
    for first in range(0, K, 16):
        inner = _span(first, 16)
        left = tl.load(
            x + rows[:, None] * K + inner[None, :], valid[:, None] & (inner < K)[None, :], 0.0
        )
        y += _dot(left, _rows(weight, inner, inner < K, N, N))
    return y


@triton.jit(do_not_specialize=["n"])
def dense_forward(
    x1, x2, x3, weight, residual, out, n,
    K1: tl.constexpr, K2: tl.constexpr, K3: tl.constexpr, N: tl.constexpr,
    BIAS: tl.constexpr, RELU: tl.constexpr, RESIDUAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows = _span(_block(0) * BLOCK, BLOCK)
    valid = rows < n
    y = _add_product(tl.zeros((BLOCK, N), tl.float32), x1, weight, rows, valid, K1, N)
    if K2:
        y = _add_product(y, x2, weight + K1 * N, rows, valid, K2, N)
    if K3:
        y = _add_product(y, x3, weight + (K1 + K2) * N, rows, valid, K3, N)
    if BIAS:
        y += tl.load(weight + _span((K1 + K2 + K3) * N, N))[None, :]
    if RELU:
        y = _relu(y)
    if RESIDUAL:
        y += _rows(residual, rows, valid, N, N)
    _store_rows(out, rows, valid, N, N, y)


@triton.jit(do_not_specialize=["n"])
def dense_backward(
    x, weight, rectified, d_out, d_x, partial, n,
    K: tl.constexpr, N: tl.constexpr, RELU: tl.constexpr, NEEDS_X: tl.constexpr,
    BLOCK: tl.constexpr, TURNS: tl.constexpr,
):  # fmt: skip
    """For one input, and 16 of its columns a program. `partial` is [programs, K + 1, N]."""
    inner = _span(_block(1) * 16, 16)
    d_w, d_bias = tl.zeros((16, N), tl.float32), tl.zeros((N,), tl.float32)
    for turn in tl.range(TURNS, disable_licm=N > 32):
        rows = _span((_block(0) * TURNS + turn) * BLOCK, BLOCK)
        valid = rows < n
        g = _rows(d_out, rows, valid, N, N)
        if RELU:
            g = tl.where(_rows(rectified, rows, valid, N, N) > 0, g, 0.0)
        at, inside = rows[:, None] * K + inner[None, :], valid[:, None] & (inner < K)[None, :]
        d_w += _dot(tl.trans(tl.load(x + at, inside, 0.0)), g)
        d_bias += tl.sum(g, axis=0)
        if NEEDS_X:
            tl.store(d_x + at, _dot(g, tl.trans(_rows(weight, inner, inner < K, N, N))), inside)
    mine = partial + _block(0) * ((K + 1) * N)
    _store_rows(mine, inner, inner < K, N, N, d_w)
    if tl.program_id(1) == 0:
        tl.store(mine + _span(K * N, N), d_bias)


# The edge kernels serve both sums: SPIN2 adds the second layer and the directions.


@triton.jit
def _message(a, b, inputs, weight, edge, valid, C: tl.constexpr, F: tl.constexpr):
    """a_i + b_j + E_ij W, and 0 where there is no edge."""
    message = a + b
    for f in tl.static_range(F):
        value = tl.load(inputs + edge * F + f, valid, 0.0)
        message += value[:, None] * tl.load(weight + _span(f * C, C))[None, :]
    return tl.where(valid[:, None], message, 0.0)


@triton.jit
def _matrix(v, C: tl.constexpr):
    return tl.load(v + _span(0, C)[:, None] * C + _span(0, C)[None, :])


@triton.jit
def _second_layer(message, v, C: tl.constexpr):
    return _dot(_relu(message), _matrix(v, C)) + tl.load(v + _span(C * C, C))[None, :]


@triton.jit
def _direction(spin2, edge, valid):
    return tl.load(spin2 + 2 * edge, valid, 0.0)[:, None], tl.load(
        spin2 + 2 * edge + 1, valid, 0.0
    )[:, None]


@triton.jit
def _second_gradient(message, v, spin2, d_out, i, n, edge, valid, C: tl.constexpr):
    """Of the second layer, before its ReLU."""
    u1, u2 = _direction(spin2, edge, valid)
    d = _rows(d_out, i, valid, C, C) * u1 + _rows(d_out, i + n, valid, C, C) * u2
    return tl.where(_second_layer(message, v, C) > 0, d, 0.0)


@triton.jit
def _message_gradient(
    message, v, spin2, d_out, i, n, edge, valid, C: tl.constexpr, SPIN2: tl.constexpr
):
    if SPIN2:
        d = _second_gradient(message, v, spin2, d_out, i, n, edge, valid, C)
        d = _dot(d, tl.trans(_matrix(v, C)))
    else:
        d = _rows(d_out, i, valid, C, C)
    return tl.where(message > 0, d, 0.0)


@triton.jit
def _incoming(
    a, ab, table, inputs, weight, i, n, slot, K: tl.constexpr, C: tl.constexpr, F: tl.constexpr
):
    edge = i * K + slot
    j = tl.load(table + edge, i < n, -1).to(tl.int64)
    b = _rows(ab + C, j, j >= 0, 2 * C, C)
    return edge, j >= 0, _message(a, b, inputs, weight, edge, j >= 0, C, F)


@triton.jit(do_not_specialize=["n"])
def edges_forward(
    ab, table, inputs, weight, v, spin2, out, n,
    K: tl.constexpr, C: tl.constexpr, F: tl.constexpr, SPIN2: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    i = _span(_block(0) * BLOCK, BLOCK)
    a = _rows(ab, i, i < n, 2 * C, C)
    first, second = tl.zeros((BLOCK, C), tl.float32), tl.zeros((BLOCK, C), tl.float32)
    for slot in range(K):
        edge, valid, message = _incoming(a, ab, table, inputs, weight, i, n, slot, K, C, F)
        if SPIN2:
            strength = _relu(_second_layer(message, v, C))
            u1, u2 = _direction(spin2, edge, valid)
            first += strength * u1
            second += strength * u2
        else:
            first += _relu(message)
    _store_rows(out, i, i < n, C, C, first)
    if SPIN2:
        _store_rows(out, i + n, i < n, C, C, second)


@triton.jit(do_not_specialize=["n"])
def receivers_backward(
    ab, table, inputs, weight, v, spin2, d_out, d_ab, partial, n,
    K: tl.constexpr, C: tl.constexpr, F: tl.constexpr, SPIN2: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradient of a, and in `partial` [programs, F, C] that of W."""
    i = _span(_block(0) * BLOCK, BLOCK)
    a = _rows(ab, i, i < n, 2 * C, C)
    d_a = tl.zeros((BLOCK, C), tl.float32)
    # Summed over rows only at the end: inside the loop that would cost a barrier for each edge.
    d_w1, d_w2, d_w3 = d_a, d_a, d_a
    for slot in tl.range(K, disable_licm=C > 16):
        edge, valid, message = _incoming(a, ab, table, inputs, weight, i, n, slot, K, C, F)
        d = _message_gradient(message, v, spin2, d_out, i, n, edge, valid, C, SPIN2)
        d_a += d
        d_w1 += d * tl.load(inputs + edge * F, valid, 0.0)[:, None]
        if F == 3:
            d_w2 += d * tl.load(inputs + edge * F + 1, valid, 0.0)[:, None]
            d_w3 += d * tl.load(inputs + edge * F + 2, valid, 0.0)[:, None]
    _store_rows(d_ab, i, i < n, 2 * C, C, d_a)
    mine = partial + _block(0) * (F * C)
    tl.store(mine + _span(0, C), tl.sum(d_w1, axis=0))
    if F == 3:
        tl.store(mine + _span(C, C), tl.sum(d_w2, axis=0))
        tl.store(mine + _span(2 * C, C), tl.sum(d_w3, axis=0))


@triton.jit(do_not_specialize=["n"])
def second_layer_backward(
    ab, table, inputs, weight, v, spin2, d_out, partial, n,
    K: tl.constexpr, C: tl.constexpr, F: tl.constexpr, SPIN2: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradient of V, in `partial` [programs, C + 1, C]. Joined to the above, it would spill."""
    i = _span(_block(0) * BLOCK, BLOCK)
    a = _rows(ab, i, i < n, 2 * C, C)
    d_v, d_bias = tl.zeros((C, C), tl.float32), tl.zeros((BLOCK, C), tl.float32)
    for slot in tl.range(K, disable_licm=C > 16):
        edge, valid, message = _incoming(a, ab, table, inputs, weight, i, n, slot, K, C, F)
        d = _second_gradient(message, v, spin2, d_out, i, n, edge, valid, C)
        d_v += _dot(tl.trans(_relu(message)), d)
        d_bias += d
    mine = partial + _block(0) * ((C + 1) * C)
    _store_rows(mine, _span(0, C), _span(0, C) < C, C, C, d_v)
    tl.store(mine + _span(C * C, C), tl.sum(d_bias, axis=0))


@triton.jit(do_not_specialize=["n", "senders"])
def senders_backward(
    ab, starts, outgoing, inputs, weight, v, spin2, d_out, d_ab, n, senders,
    K: tl.constexpr, C: tl.constexpr, F: tl.constexpr, SPIN2: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradients of b. A sender's edges are in order, so those into the first n rows lead."""
    j = _span(_block(0) * BLOCK, BLOCK)
    b = _rows(ab + C, j, j < senders, 2 * C, C)
    at = tl.load(starts + j, j < senders, 0).to(tl.int64)
    stop = tl.load(starts + j + 1, j < senders, 0).to(tl.int64)
    edge = tl.load(outgoing + at, at < stop, 0).to(tl.int64)
    valid = (at < stop) & (edge // K < n)
    d_b = tl.zeros((BLOCK, C), tl.float32)
    while tl.max(valid.to(tl.int32), axis=0) > 0:
        i = edge // K
        message = _message(_rows(ab, i, valid, 2 * C, C), b, inputs, weight, edge, valid, C, F)
        d_b += _message_gradient(message, v, spin2, d_out, i, n, edge, valid, C, SPIN2)
        at += 1
        edge = tl.load(outgoing + at, at < stop, 0).to(tl.int64)
        valid = (at < stop) & (edge // K < n)
    _store_rows(d_ab + C, j, j < senders, 2 * C, C, d_b)
