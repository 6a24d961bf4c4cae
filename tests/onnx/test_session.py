"""`devfw.onnx` beside the package that it stands in for."""

import numpy as np
import onnx
import onnxruntime
import pytest

import devfw.onnx

MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 18], producer_name: "test", metadata_props: ["rate": "8000"]>
main (float[batch, 2] x, int64[?] ids) => (double[batch, 2] wide, int64[?] less)
{ wide = Cast<to=11>(x) less = Neg(ids) }
""").SerializeToString()


def use(runtime, source):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(source, sess_options=options, providers=["CPUExecutionProvider"])
    feed = {"ids": [3, 4, 5], "x": np.float32([[1, 2]])}
    runs = [session.run(names, feed) for names in (None, [], ["less"], ["less", "wide"])]
    return (
        [(one.name, one.type, one.shape) for one in (*session.get_inputs(), *session.get_outputs())],
        [[(y.dtype, y.tolist()) for y in outputs] for outputs in runs],
        (session.get_modelmeta().custom_metadata_map, session.get_modelmeta().producer_name),
    )


def test_code_for_onnx_runtime_needs_only_another_import(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVFW_DEVICE", "reference")
    (tmp_path / "model.onnx").write_bytes(MODEL)
    for source in (MODEL, tmp_path / "model.onnx"):
        assert use(devfw.onnx, source) == use(onnxruntime, source)


def test_wrong_names_are_explained():
    session = devfw.onnx.InferenceSession(MODEL, device="reference")
    feed = {"ids": [1], "x": [[1, 2]]}
    with pytest.raises(devfw.InputError, match="Did you mean 'less'"):
        session.run(["les"], feed)
    with pytest.raises(devfw.InputError, match="'x' is missing"):
        session.run(None, {"ids": [1]})
    with pytest.raises(devfw.InputError, match="no input 'id'"):
        session.run(None, feed | {"id": [1]})
