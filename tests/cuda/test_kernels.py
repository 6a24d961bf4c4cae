"""The plugin's answers, and the kernels that it chooses."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import devfw
from devfw import testing
from devfw.ir import Graph, ops, opset
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64
from devfw.runtime.method import trace
from devfw.testing.cases.case import Case
from devfw.testing.subject import Subject, expect_outputs
from devfw_cuda.rewrites import rewrite
from tests.passes.test_long_chains import shuffled
from tests.pte.samples import assert_right, pte
from tests.pytorch import test_random_programs as random_programs


def test_conformance(cuda):
    assert [result for result in testing.run(cuda) if result.outcome != "passed"] == []


@pytest.mark.parametrize(
    "name", ["cnn_xnnpack", "encoder_vulkan", "kvcache_xnnpack", "dtypes_portable", "cond_portable", "groups_xnnpack"]
)
def test_a_pte_gives_the_right_answers(name, cuda):
    program = devfw.Program.read(pte(name))
    with devfw.compile(program, device=cuda, strict=True) as model:
        assert_right(name, model, program)


@pytest.mark.parametrize("seed", random_programs.SEEDS)
def test_a_random_program_agrees_with_its_meaning(seed, cuda):
    random_programs.test_agrees_with_its_meaning(seed, cuda)


@pytest.mark.parametrize("options", [{"fusion": False}, {"record": False}], ids=str)
@pytest.mark.parametrize("pattern", ["graph-*", "state-*", "errors-*"])
def test_an_option_changes_no_answer(pattern, options, cuda):
    assert {result.outcome for result in testing.run(cuda, pattern, options)} == {"passed"}


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_a_long_chain_of_views(dtype, cuda):
    x, y = ops.placeholder((3, 4), dtype), ops.placeholder((3, 4), FLOAT32)
    graph = Graph([x, y], [shuffled(ops.widen(x)) * y])
    inputs = [np.arange(12).reshape(3, 4).astype(node.dtype) for node in graph.inputs]
    subject = Subject(devfw.Target.from_device(cuda), {})
    with subject.opened(graph) as handle:
        expect_outputs(graph, inputs, subject.execute(handle, graph, inputs), exact=True)


def _masked(draw, dtype, hidden, keys=24):
    """Rows that are hidden in part, and one that is hidden whole."""
    q, k, v = (draw.input((2, 4, size, 32), dtype) for size in (16, keys, keys))
    is_seen = draw.random.random((2, 1, 16, keys)) < 0.6
    is_seen[1, 0, 3] = False
    return ops.attention(
        q, k, v, 0.2, mask=ops.where(draw.given(is_seen, np.dtype(bool)), ops.constant(0, FLOAT32), hidden)
    )


def _unaligned_heads(draw, dtype):
    q, k, v = (ops.narrow(draw.input((1, 2, 16, 40), dtype), 3, start, 32) for start in (1, 2, 3))
    return ops.attention(q, k, v, 0.2)


def _grouped_decoding(draw, dtype):
    q, k, v = (draw.input((2, heads, size, 64), dtype) for heads, size in ((6, 1), (2, 48), (2, 48)))
    return ops.attention(q, k, v, 0.1, limit=draw.given([[0], [31]], INT32))


def _beyond_halves(draw, bias):
    """A product, or a bias, too large for float16, with a result that is not."""
    product = ops.matmul(draw.given(np.full((8, 16), 300), FLOAT16), ops.constant(np.full((16, 8), 20), FLOAT16))
    return ops.cast((product + ops.constant(np.full(8, bias), FLOAT32)) / 64, FLOAT16)


def _wide_conv(draw):
    x = draw.given(300 * draw.values((1, 6, 6, 16)), FLOAT16)
    return ops.conv(x, ops.cast(ops.widen(draw.weight((8, 3, 3, 16), FLOAT16)) * 100, FLOAT16), *_SLIDING)


def _relu_of_nan(draw, dtype):
    values = draw.values((1, 6, 6, 16))
    values[0, 0, 0, 0] = math.nan
    y = ops.conv(draw.given(values, dtype), draw.weight((8, 3, 3, 16), dtype), *_SLIDING)
    return ops.cast(ops.maximum(y * draw.weight((8,)) + draw.weight((8,)), 0), dtype)


def _shared_product(draw):
    y = ops.matmul(draw.input((4, 8)), draw.weight((8, 4)))
    return [y, y * draw.weight((4,)), y + draw.weight((4, 1)), ops.norm(y, 1e-5, center=False) * draw.weight((4,)) + 1]


def _residuals(draw):
    """The residual is read again, so the product must not be added into it."""
    x, wide = draw.input((2, 5, 16), FLOAT16), draw.input((2, 5, 16))
    products = [ops.matmul(x, draw.weight((16, 16), FLOAT16)) + draw.weight((16,)) for _ in range(2)]
    return [products[0] + ops.widen(x), wide + products[1], wide * 2]


def _infinite_rms(draw):
    values = draw.values((3, 9))
    values[1, 2] = math.inf
    return ops.norm(ops.narrow(ops.reshape(draw.given(values), (-1,)), 0, 9, 8), 1e-5, center=False)


def _nearly_silu(draw):
    x, y = draw.input((9,)), draw.input((9,))
    return [x / (1 + ops.pointwise("exp", -y)), x / (2 + ops.pointwise("exp", -x)), ops.minimum(ops.maximum(x, 1), -1)]


def _signed_sort(draw, length):
    values = np.resize(np.array([0.0, -math.nan, -0.0, 1, math.nan, -math.inf], FLOAT32), (2, length))
    return ops.argsort(draw.given(values), -1)


_SLIDING = (1, 1), [(1, 1)] * 2, (1, 1)
_LOWEST = float(np.finfo(FLOAT32).min)
_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
_CASES = [
    *(
        Case(f"mask-{dtype}-{hidden:.0e}-{keys}", _masked, (dtype, hidden, keys))
        for dtype in _TYPES
        for hidden, keys in ((-math.inf, 24), (-math.inf, 21), (_LOWEST, 24))
    ),
    *(
        Case(f"{build.__name__}-{dtype}", build, (dtype,))
        for build in (_unaligned_heads, _grouped_decoding, _relu_of_nan)
        for dtype in _TYPES
    ),
    *(Case(f"beyond_halves-{bias}", _beyond_halves, (bias,)) for bias in (1, -90_000)),
    *(Case(f"signed_sort-{length}", _signed_sort, (length,)) for length in (12, 600, 6000)),
    *(Case(build.__name__, build) for build in (_wide_conv, _shared_product, _residuals, _infinite_rms, _nearly_silu)),
]


@pytest.mark.parametrize("case", _CASES, ids=lambda case: case.name)
def test_where_the_libraries_differ_from_the_ir(case, cuda):
    subject, (graph, inputs) = Subject(devfw.Target.from_device(cuda), {}), case.make()
    with subject.opened(graph) as handle:
        expect_outputs(graph, inputs, subject.execute(handle, graph, inputs))


def test_a_wrong_index_leaves_a_cache_as_it_was(cuda):
    row, position, cache = (ops.placeholder(*kind) for kind in (((1, 4), FLOAT32), ((1, 1), INT64), ((3, 4), FLOAT32)))
    filled = ops.scatter(cache, ops.expand(position, row.shape), row, 0, unique=True)
    graph = Graph([row, position, cache], [filled], {"cache": (2, 0)})
    subject, ones = Subject(devfw.Target.from_device(cuda), {}), np.ones((1, 4), FLOAT32)
    assert "overwrite" in {node.op for node in rewrite(graph, subject.site.target).nodes}
    with subject.opened(graph) as handle:
        (state,) = subject.execute(handle, graph, [ones, np.array([[2]]), np.zeros((3, 4), FLOAT32)])
        for on_device in (False, True):
            with pytest.raises(devfw.InputError, match="3 entries"):
                subject.execute(handle, graph, [ones * 5, np.array([[3]]), state], on_device)
    assert state.numpy()[:, 0].tolist() == [0, 0, 1]


def _convolutions():
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Hardswish()]
    module = nn.Sequential(*layers, nn.Conv2d(8, 4, 1, bias=False))
    module(torch.randn(4, 4, 6, 6) * 3 + 1)
    return module, torch.randn(2, 4, 6, 6), {"conv": 1, "clamp": 1, "matmul": 2, "hardswish": 1}


def _dense():
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    module = nn.Sequential(norm, nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.SiLU(), nn.Linear(8, 8))
    return module, torch.randn(2, 5, 8), {"norm": 1, "matmul": 3, "gelu": 1, "silu": 1}


@pytest.mark.parametrize("build", [_convolutions, _dense])
def test_a_layer_is_one_kernel(build, cuda):
    torch.manual_seed(0)
    module, x, expected = build()
    program = devfw.export(module.eval(), (x,))
    # In fp16, the input is cast, and a sum watches for an overflow.
    for precision, tolerance, more in (("fp32", 1e-5, {}), ("fp16", 1e-2, {"cast": 1, "reduce": 1})):
        with devfw.compile(program, device=cuda, precision=precision, strict=True) as model:
            torch.testing.assert_close(model(x), module(x).detach(), atol=tolerance, rtol=tolerance)
            (part,) = trace(model.method(), (x,))
        kernels = [node.op for node in rewrite(part.graph, part.target).nodes if node.inputs]
        assert Counter(op for op in kernels if op not in opset.VIEWS) == expected | more


def test_a_target_without_a_half_type_computes_in_float32(cuda):
    graph, _ = Case("conv", _relu_of_nan, (BFLOAT16,)).make()
    rewritten = rewrite(graph, devfw.Target.from_device(cuda).replace(supports_bfloat16=False))
    assert [node.inputs[0].dtype for node in rewritten.nodes if node.op == "conv"] == [FLOAT32]
