"""Each way in which a file quantizes a matrix reaches the backends as one product with a packed weight."""

import ml_dtypes
import numpy as np
import pytest

import devfw
from devfw.kit import quantized
from devfw.onnx import InferenceSession
from tests.onnx.models import assert_agrees, build, integers, normal

DEPTH, COLUMNS = 320, 12
LIMITS = {np.int8: (-63, 64), np.uint8: (0, 256), ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16)}
DYNAMIC = "q, t, u = DynamicQuantizeLinear(x) "


def weights(dtype, shape, groups):
    scales = np.abs(np.asarray(normal(*groups))) / 99
    return {"w": integers(dtype, *LIMITS[dtype], *shape), "s": scales, "z": integers(dtype, *LIMITS[dtype], *groups)}


def by_columns(dtype, *groups):
    return weights(dtype, (DEPTH, COLUMNS), groups)


def by_rows(dtype, *groups):
    return weights(dtype, (COLUMNS, DEPTH), groups)


def dequantized(attributes, product="MatMul(x, v)", zero=", z"):
    return f"v = DequantizeLinear<{attributes}>(w, s{zero}) y = {product}"


GEMM = "Gemm<transB=1>(x, v)"
FORMS = {
    "tensor": (dequantized("axis=1"), by_columns(np.uint8), 8),
    "tensor-rows": (dequantized("axis=1", GEMM), by_rows(np.int8), 8),
    "no-zero": (dequantized("axis=1", zero=""), by_columns(np.uint8, COLUMNS), 8),
    "columns": (dequantized("axis=-1"), by_columns(np.uint8, COLUMNS), 8),
    "rows": (dequantized("axis=0", GEMM), by_rows(np.int8, COLUMNS), 8),
    "blocks": (dequantized("axis=0, block_size=32"), by_columns(np.int8, 10, COLUMNS), 8),
    "blocks-int4": (dequantized("axis=0, block_size=64"), by_columns(ml_dtypes.int4, 5, COLUMNS), 4),
    "short-block-uint4": (dequantized("axis=1, block_size=128", GEMM), by_rows(ml_dtypes.uint4, COLUMNS, 3), 4),
    "dynamic": (DYNAMIC + "p = MatMulInteger(q, w, u, z) y = Cast<to=1>(p)", by_columns(np.uint8), 8),
    "dynamic-fused": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)", by_columns(np.uint8, COLUMNS), 8),
}


def model_of(name):
    body, constants, _ = FORMS[name]
    feeds = [{"x": normal(rows, DEPTH)} for rows in (1, 9)]
    return build(body, feeds[0], opset=21, **constants), feeds


@pytest.mark.parametrize("name", FORMS)
def test_the_weight_stays_packed(name, register):
    graphs = []

    class Watcher:
        is_available = devfw.hookimpl(lambda self: True)
        init = devfw.hookimpl(lambda self, graph: graphs.append(graph) or graph)
        execute = devfw.hookimpl(lambda self, handle, inputs: devfw.ir.evaluate(handle, inputs))
        destroy = devfw.hookimpl(lambda self, handle: None)

    register("watcher", Watcher)
    model, feeds = model_of(name)
    InferenceSession(model.SerializeToString(), device="watcher:0").run(None, feeds[1])
    assert [quantized(node.inputs[1]).bits for node in graphs[0].nodes if node.op == "matmul"] == [FORMS[name][2]]


@pytest.mark.parametrize("name", FORMS)
def test_the_product_is_right(name, device):
    model, feeds = model_of(name)
    assert_agrees(model, device, *feeds)
