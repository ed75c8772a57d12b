"""Each fused operation on random inputs, for the tests of every back end."""

import torch

from delta_hpc.ops.plain import PlainOps

# Receiving rows, senders, k, width, edge inputs: odd k, rows that fill no block, an empty tile.
EDGE_CASES = [
    (70, 90, 5, 16, 3),
    (33, 33, 10, 16, 1),
    (9, 20, 3, 32, 3),
    (5, 9, 2, 64, 1),
    (0, 0, 4, 16, 3),
]
# Rows, the inputs' widths, outputs, and what else the layer has.
DENSE_CASES = [
    (70, (16,), 32, "bias"),
    (131, (16, 16, 7), 16, "relu"),
    (9, (32,), 32, "residual"),
    (66, (16, 1), 16, "nothing"),
    (20, (64,), 128, "bias"),
    (0, (16,), 16, "relu"),
    # Widths that fill no whole vector.
    (70, (16,), 1, "bias"),
    (67, (5, 24), 7, "relu"),
    (33, (24,), 24, "residual"),
    (9, (3,), 48, "nothing"),
]


def _compare(ops, device, call, *tensors):
    results = []
    for backend, to in (ops, {"device": device}), (PlainOps(), {"dtype": torch.float64}):
        leaves = [t.to(**to, copy=True).requires_grad_() for t in tensors]
        out = call(backend, lambda t, to=to: t.to(**to), *leaves)
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        results.append([t.double().cpu() for t in (out, *torch.autograd.grad(out, leaves, seed))])
    for found, expected in zip(*results, strict=True):
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * scale)


def check_edge_operation(ops, device, name, rows, senders, k, width, inputs):
    torch.manual_seed(0)
    table = torch.randint(-2, max(senders, 1), (senders, k)).clamp(min=-1).int()
    table[:1] = -1  # an isolated galaxy
    edge_inputs, spin2 = torch.randn(senders, k, inputs), torch.randn(rows, k, 2)

    def call(backend, to, ab, weight, *v):
        edges = backend.edges(table.to(ab.device), to(edge_inputs), senders)
        if name == "spin2_sum":
            return backend.spin2_sum(ab, edges, weight, *v, to(spin2))
        return backend.neighbour_sum(ab, edges, weight, rows)

    ab = torch.randn(1 if name == "shared_neighbour_sum" else senders, 2 * width)
    v = [torch.randn(width + 1, width)] * (name == "spin2_sum")
    _compare(ops, device, call, ab, torch.randn(inputs, width), *v)


def check_dense(ops, device, rows, widths, outputs, extra):
    torch.manual_seed(0)
    weight = torch.randn(sum(widths) + (extra != "nothing"), outputs)
    inputs = [torch.randn(rows + 3 * i, w) for i, w in enumerate(widths)]
    # The models have narrow inputs that need no gradient, and those take another path.
    narrow_last = len(widths) > 1 and widths[-1] < 16
    learnt, fixed = (inputs[:-1], inputs[-1:]) if narrow_last else (inputs, [])
    residual = [torch.randn(rows + 5, outputs)] * (extra == "residual")

    def call(backend, to, weight, *rest):
        inputs, skip = [*rest[: len(learnt)], *map(to, fixed)], rest[-1] if residual else None
        return backend.dense(inputs, weight, rows, relu=extra == "relu", residual=skip)

    _compare(ops, device, call, weight, *learnt, *residual)


EDGE_OPERATIONS = "neighbour_sum", "shared_neighbour_sum", "spin2_sum"
