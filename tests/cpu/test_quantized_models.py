"""Quantized models from each source run on integers, at any size, and give what the float path gives."""

import numpy as np
import pytest

import devfw
from devfw_cpu import plan
from tests.pte.samples import assert_right, pte


@pytest.fixture
def graphs(monkeypatch):
    """What the backend schedules, once it has looked for integers."""
    found, use_integers = [], plan.use_integers
    monkeypatch.setattr(plan, "use_integers", lambda *args: found.append(use_integers(*args)) or found[-1])
    return found


def kinds(graphs):
    products = [node for graph in graphs for node in graph.nodes if node.op in ("conv", "matmul")]
    return {"integer" if "integer" in node.attrs else "float" for node in products}


def assert_as_in_float(source, inputs, graphs):
    """One step in one layer moves a few results of the next, so this allows a little more than a lone layer would."""
    with (
        devfw.compile(source, device="cpu", strict=True) as model,
        devfw.compile(source, device="cpu", strict=True, options={"integers": False}) as in_float,
    ):
        for x in inputs:
            found, expected = np.asarray(model(x)), np.asarray(in_float(x))
            assert found.shape == expected.shape and len(np.unique(expected)) > 20
            assert np.linalg.norm(found - expected) <= 3e-3 * np.linalg.norm(expected)
        assert model._session.plans_made == in_float._session.plans_made < len(inputs)
    assert kinds(graphs) == {"integer"}


@pytest.mark.parametrize(
    "name",
    [
        "pertensor_xnnpack",
        "mobile_int8",
        "static_xnnpack",
        "static_vulkan",
        "static_portable",
        "dynamic8_portable",
        "dynamic8_xnnpack",
    ],
)
def test_pte_files(name, graphs):
    program = devfw.Program.read(pte(name))
    with devfw.compile(program, device="cpu", strict=True) as model:
        assert_right(name, model, program)
    assert kinds(graphs) == {"integer"}


IMAGES = """
    a = Conv<pads=[1, 1, 1, 1]>(x, first, bias) b = Relu(a) c = Conv<pads=[1, 1, 1, 1], group=16>(b, depthwise)
    d = Conv(c, pointwise) e = Add(d, b) y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(e, last)
"""
IMAGE_WEIGHTS = {
    "first": (16, 3, 3, 3),
    "bias": (16,),
    "depthwise": (16, 1, 3, 3),
    "pointwise": (16, 16, 1, 1),
    "last": (20, 16, 3, 3),
}
IMAGE_SHAPES = [(2, 3, 19, 21), (3, 3, 26, 17), (2, 3, 41, 50), (4, 3, 25, 18), (3, 3, 30, 33)]
ROWS = "a = MatMul(x, first) b = Relu(a) y = MatMul(b, last)"
ROW_WEIGHTS = {"first": (300, 40), "last": (40, 24)}
ROW_SHAPES = [(2, 9, 300), (3, 70, 300), (2, 2, 300), (4, 33, 300), (5, 12, 300)]


@pytest.mark.parametrize(
    ("body", "form", "activations", "weights", "per_channel"),
    [
        pytest.param(IMAGES, "QDQ", "QInt8", "QInt8", True, id="qdq"),
        pytest.param(IMAGES, "QOperator", "QUInt8", "QUInt8", False, id="operators", marks=pytest.mark.slow),
        pytest.param(IMAGES, "dynamic", None, "QUInt8", False, id="dynamic-images", marks=pytest.mark.slow),
        pytest.param(ROWS, "QDQ", "QUInt8", "QUInt8", True, id="qdq-rows", marks=pytest.mark.slow),
        pytest.param(ROWS, "QOperator", "QUInt8", "QInt8", True, id="operators-rows"),
        pytest.param(ROWS, "dynamic", None, "QInt8", False, id="dynamic-rows"),
    ],
)
def test_onnx_files(body, form, activations, weights, per_channel, graphs, tmp_path):
    onnx, tools = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime.quantization")
    from tests.onnx.models import build

    random, path = np.random.default_rng(0), tmp_path / "model.onnx"
    sizes, shapes = (IMAGE_WEIGHTS, IMAGE_SHAPES) if body is IMAGES else (ROW_WEIGHTS, ROW_SHAPES)
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]
    values = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in sizes.items()}
    model = build(body, {"x": inputs[0]}, **values)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None] * inputs[0].ndim))
    settings = {"weight_type": tools.QuantType[weights], "per_channel": per_channel}
    if form == "dynamic":
        tools.quantize_dynamic(model, path, **settings)
    else:
        feeds = iter([{"x": x} for x in inputs])
        reader = type("Reader", (tools.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
        tools.quantize_static(
            model, path, reader, tools.QuantFormat[form], activation_type=tools.QuantType[activations], **settings
        )
    assert_as_in_float(devfw.Program.read(path), inputs, graphs)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_pt2e_modules(is_dynamic, graphs):
    torch, tools = pytest.importorskip("torch"), pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    nn = torch.nn
    torch.manual_seed(0)
    if is_dynamic:
        layers, shapes = [nn.Linear(300, 40), nn.GELU(), nn.Linear(40, 24)], ROW_SHAPES
    else:
        layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 20, 3)]
        shapes = IMAGE_SHAPES
    inputs = [torch.randn(shape) for shape in shapes]
    free = [dict.fromkeys(range(inputs[0].ndim), torch.export.Dim.AUTO)]
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    exported = torch.export.export(nn.Sequential(*layers).eval(), (inputs[0],), dynamic_shapes=free)
    observed = tools.prepare_pt2e(exported.module(), xnnpack.XNNPACKQuantizer().set_global(config))
    observed(inputs[0])
    program = devfw.export(tools.convert_pt2e(observed), (inputs[0],), dynamic_shapes=free)
    assert_as_in_float(program, inputs, graphs)


@pytest.mark.slow
def test_torchaos_int8_products(graphs):
    torch, tools = pytest.importorskip("torch"), pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    module, inputs = torch.nn.Linear(300, 40).eval(), [torch.randn(shape) for shape in ROW_SHAPES]
    tools.quantize_(module, tools.Int8DynamicActivationInt8WeightConfig())
    assert_as_in_float(devfw.export(module, (inputs[0],), dynamic_shapes="auto"), inputs, graphs)
