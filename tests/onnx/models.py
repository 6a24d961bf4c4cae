"""Small models from ONNX's text form, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from devfw.onnx import InferenceSession

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def integers(dtype, low, high, *shape):
    return RANDOM.integers(low, high, shape).astype(dtype)


def build(body, inputs, outputs="y", *, opset=18, functions="", **weights):
    """All sizes of the inputs are open, and the outputs declare nothing."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} main () => () {{ {body} }} {functions}")
    for name, x in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, [None] * x.ndim))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def peer(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options)


def assert_agrees(model, device, *feeds, tolerance=2e-5, own=None):
    """Gives devfw's session, which is of the file `own` if there is one. Integers may differ by `int(tolerance)`."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session, theirs = InferenceSession(own or source, device=device, strict=True), peer(source)
    for feed in feeds:
        for got, wanted in zip(session.run(None, feed), theirs.run(None, feed), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            scale = np.abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 1
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=0, atol=tolerance * scale)
    return session
