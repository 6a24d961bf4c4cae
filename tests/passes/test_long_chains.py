"""No step of the compiler recurses over a model's ops, of which there may be more than Python has stack."""

import numpy as np
import pytest
import torch

import devfw
from devfw.fusion import quantized, unwidened
from devfw.ir import Graph, evaluate, ops
from devfw.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from devfw.passes import optimize
from devfw.program import Ref, WeightRef
from tests.runtime.helpers import WEIGHT, program

LINKS = 1200
RANDOM = np.random.default_rng(0)


def shuffled(x):
    """Views that do not merge."""
    *batch, rows, columns = x.shape
    for _ in range(LINKS // 2):
        if isinstance(x, devfw.ir.Node):
            x = ops.move_axis(ops.reshape(x, (*batch, columns, rows)), -1, -2)
        else:
            x = x.reshape(*batch, columns, rows).swapaxes(-1, -2)
    return x


def assert_optimized_alike(inputs, output):
    graph = Graph(inputs, [output])
    values = [(RANDOM.standard_normal(x.shape) + 2).astype(x.dtype) for x in inputs]
    better = optimize(graph, "native")
    np.testing.assert_allclose(evaluate(better, values)[0], evaluate(graph, values)[0], rtol=1e-5, atol=1e-6)
    return better


@pytest.mark.parametrize("of_weight", [False, True], ids=["input", "weight"])
def test_views_before_a_product(device, of_weight):
    calls, last = [], WeightRef("w") if of_weight else Ref(0)
    for link in range(0, LINKS, 2):
        calls += [("reshape.default", last, (4, 3)), ("permute.default", Ref(link + 1), (1, 0))]
        last = Ref(link + 2)
    shape, operands = ((2, 3), (Ref(0), last)) if of_weight else ((3, 4), (WeightRef("w"), last))
    calls.append(("mm.default" if of_weight else "mul.Tensor", *operands))
    x = RANDOM.standard_normal(shape, np.float32)
    with devfw.compile(program(calls, [Ref(LINKS + 1)], inputs={"x": shape}), device=device, strict=True) as model:
        np.testing.assert_allclose(model(x), x @ shuffled(WEIGHT) if of_weight else WEIGHT * shuffled(x), atol=1e-5)


def test_a_weight_far_from_its_stored_form_is_left_as_it_is():
    widened = ops.cast(ops.constant(np.ones((3, 4)), FLOAT16), FLOAT32)
    assert unwidened(widened).dtype == FLOAT16
    assert unwidened(far := shuffled(widened)) is far
    for _ in range(LINKS):
        widened = ops.cast(ops.permute(widened, (1, 0)), FLOAT32 if widened.dtype == FLOAT16 else FLOAT16)
    assert quantized(widened) is None


def test_views_before_attention():
    q, k, v = (ops.placeholder((1, 2, 3, 4), FLOAT32) for _ in range(3))
    assert_optimized_alike([q, k, v], ops.attention(q, shuffled(k), shuffled(v), 0.5))


def test_a_mask_of_many_conditions():
    q, bound, other = (
        ops.placeholder((1, 1, 3, 4), FLOAT32),
        ops.placeholder((3, 1), INT64),
        ops.placeholder((3,), BOOL),
    )
    shown = ops.constant(np.arange(3), INT64) <= bound
    for _ in range(LINKS):
        shown = shown & (other | ~other)
    mask = ops.where(shown, ops.constant(0, FLOAT32), -np.inf)
    better = assert_optimized_alike([q, bound, other], ops.attention(q, q, q, 0.5, mask=mask))
    assert ["limit" in node.attrs["extras"] for node in better.nodes if node.op == "attention"] == [True]


@pytest.mark.slow
def test_torch_compile_returns_a_view_of_views():
    def narrowed(x):
        for _ in range(LINKS // 2):
            x = x[1:].t()
        return x, x + 1

    x = torch.randn(LINKS // 2, LINKS // 2)
    with torch.no_grad():
        got = torch.compile(narrowed, backend="devfw", options={"device": "cpu"})(x)
    torch.testing.assert_close(got, narrowed(x))
    assert got[0].data_ptr() == narrowed(x)[0].data_ptr()
