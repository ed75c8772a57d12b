import pytest
from operations import DENSE_CASES, EDGE_CASES, EDGE_OPERATIONS, check_dense, check_edge_operation

from delta_hpc import DeltaError
from delta_hpc.engine.backend import check_kernels, choose_ops
from delta_hpc.graph.neighbourhood import DEFAULTS
from delta_hpc.model.spec import Architecture
from delta_hpc.ops import cpu


@pytest.mark.parametrize("case", EDGE_CASES, ids=str)
@pytest.mark.parametrize("name", EDGE_OPERATIONS)
def test_edge_kernels_match_the_plain_operations(name, case):
    check_edge_operation(choose_ops("cpu"), "cpu", name, *case)


@pytest.mark.parametrize("case", DENSE_CASES, ids=str)
def test_the_dense_kernel_matches_the_plain_operation(case):
    check_dense(choose_ops("cpu"), "cpu", *case)


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("properties", [0, 3, 16])
def test_whole_networks_match_in_output_and_every_gradient(kind, width, properties):
    architecture = Architecture(kind, width, [0] * properties, [1] * properties)
    fused, plain = (
        check_kernels(choose_ops("cpu", k), "cpu", architecture, DEFAULTS[kind])
        for k in ("fused", "plain")
    )
    # Both are against float64. The paper's atan2 can magnify any float32 rounding.
    assert fused < (2e-4 if kind == "equivariant" else max(2e-4, 3 * plain))


def test_the_self_check_stops_a_kernel_with_a_wrong_gradient(monkeypatch):
    right = cpu.spin2_sum_backward
    monkeypatch.setattr(cpu, "spin2_sum_backward", lambda *a: (*right(*a)[:2], 1.01 * right(*a)[2]))
    with pytest.raises(DeltaError, match="differ from the plain operations"):
        check_kernels(
            choose_ops("cpu"),
            "cpu",
            Architecture("equivariant", 16, [], []),
            DEFAULTS["equivariant"],
        )
