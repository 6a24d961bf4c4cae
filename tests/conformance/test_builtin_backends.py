"""The built-in backends pass the suite that plugin authors run."""

import pytest

from devfw import testing
from devfw.ir import dtypes, opset
from devfw.testing.cases import CASES


def must_run(device, name):
    """A GPU may decline float64. Nothing else may be declined."""
    if not device.startswith("vulkan"):
        return True
    graph, _ = CASES[name].make()
    return all(node.dtype != dtypes.FLOAT64 for node in graph.nodes)


@pytest.mark.parametrize("name", [name for name in testing.names() if name not in CASES])
def test_the_contract(device, name):
    result = testing.check(device, name)
    assert (result.outcome, result.detail) == ("passed", "")


@pytest.mark.against_reference
@pytest.mark.parametrize("name", CASES)
def test_conformance(device, name):
    result = testing.check(device, name)
    assert result.outcome != "failed", result.detail
    if must_run(device, name):
        assert (result.outcome, result.detail) == ("passed", "")


def test_the_cases_cover_every_op_and_type():
    nodes = [node for case in CASES.values() for node in case.make()[0].nodes]
    assert {node.op for node in nodes} == set(opset.SINCE) - {"size"}  # That is in "sizes-follow_the_inputs".
    operand_types = {(node.op, node.inputs[0].dtype) for node in nodes if node.inputs}
    for op, types in (opset.UNARY | opset.BINARY).items():
        assert {(op, dtype) for dtype in types} <= operand_types
    for op in (*opset.VIEWS, *opset.MOVES, "cast"):
        assert {(op, dtype) for dtype in dtypes.ALL} <= operand_types
