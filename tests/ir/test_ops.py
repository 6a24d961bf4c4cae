"""The constructors: what they refuse, and what they fold."""

import numpy as np
import pytest

import devfw
from devfw.ir import Constant, Graph, dtypes, evaluate, ops

X = ops.placeholder((2, 3), dtypes.FLOAT32)
IMAGE = ops.placeholder((1, 4, 4, 3), dtypes.FLOAT32)
IDS = ops.placeholder((2,), dtypes.INT64)

REFUSED = {
    "sizes do not fit": lambda: ops.reshape(X, (4, -1)),
    "appear once": lambda: ops.permute(X, (0, 0)),
    "leaves the axis": lambda: ops.strided_slice(X, 1, 1, 2, 2),
    "do not match": lambda: X + ops.reshape(X, (3, 2)),
    "one type": lambda: X + ops.cast(X, dtypes.FLOAT64),
    "not defined": lambda: ops.pointwise("exp", IDS),
    "must be int32 or int64": lambda: ops.gather(X, X, 0),
    "operands do not fit": lambda: ops.matmul(X, X),
    "larger than the padded input": lambda: ops.pool(IMAGE, "max", (5, 5), (1, 1), [(0, 0)] * 2, (1, 1)),
    "out of range": lambda: ops.pool(IMAGE, "max", (2, 2), (0, 1), [(0, 0)] * 2, (1, 1)),
    "impossible shape": lambda: ops.expand(X, (2**50, 2, 3)),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_malformed_node_is_refused(problem):
    with pytest.raises(devfw.ProgramError, match=problem):
        REFUSED[problem]()


def test_views_that_undo_each_other_vanish():
    assert ops.permute(ops.permute(X, (1, 0)), (1, 0)) is X
    assert ops.reshape(ops.reshape(X, (6,)), (2, 3)) is X


def test_constants_fold_without_being_computed_and_keep_their_keys():
    def derive(scale):
        huge = ops.constant(np.broadcast_to(np.float32(1), (2**19, 2**19)), key="weight")
        return ops.permute(huge, (1, 0)) * scale

    assert isinstance(derive(2.0), Constant)
    assert derive(2.0).key == derive(2.0).key != derive(3.0).key


def test_arithmetic_on_a_storage_type_wraps_as_that_type_does():
    x = ops.placeholder((2,), dtypes.INT8)
    graph = Graph([x], [x * 2])
    assert [node.dtype for node in graph.nodes if node.op == "mul"] == [dtypes.INT32]
    assert evaluate(graph, [np.array([100, -3], np.int8)])[0].tolist() == [-56, -6]
