"""Published models beside ONNX Runtime, at several lengths."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import devfw
from tests.onnx.models import peer

pytestmark = [pytest.mark.slow, pytest.mark.against_reference]


def error(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def test_minilm_is_one_fused_stage(device):
    path, random = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.random.default_rng(0)
    model, theirs = devfw.load(path, device=device, strict=True), peer(path)
    for length in (9, 14, 23):
        mask = (np.arange(length) < [[length], [5]]).astype(np.int64)
        feed = {
            "input_ids": random.integers(1000, 30000, mask.shape),
            "attention_mask": mask,
            "token_type_ids": 0 * mask,
        }
        assert error(model(**feed), theirs.run(None, feed)[0]) < 1e-5
    assert model.explain().count(" runs ") == 1
    assert "6 attention" in model.explain() and "13 norm" in model.explain()


def test_piper_without_noise(device):
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model, theirs, random = devfw.load(path, device=device, strict=True), peer(path), np.random.default_rng(0)
    for length in (16, 7, 11):
        ids = random.integers(14, 130, (1, length))
        feed = {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 0.5, 0])}
        assert error(model(**feed), theirs.run(None, feed)[0]) < 1e-3


def test_kokoro_on_both_sides_of_its_phases(device):
    """The vocoder reads the angles of nearly empty bins, which rounding decides. ONNX Runtime's own waveform changes
    wholly with its level of optimisation. So the spectrum is compared, and then ONNX Runtime's goes on in its place."""
    graph = (model := onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))).graph
    spectrum = "/decoder/decoder/generator/Concat_3_output_0"
    graph.output.append(onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, None))
    theirs, random = peer(model.SerializeToString()), np.random.default_rng(0)
    graph.input.append(onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, [1, 22, None]))
    for node in graph.node:
        node.input[:] = ["given" if name == spectrum else name for name in node.input]
    ours = devfw.onnx.InferenceSession(model.SerializeToString(), device=device, strict=True)
    for length in (2, 4, 3):
        ids = np.pad(random.integers(43, 100, (1, length)), [(0, 0), (1, 1)])
        feed = {"input_ids": ids, "style": random.standard_normal((1, 256), np.float32) / 10, "speed": np.float32([8])}
        wanted, given = theirs.run(None, feed)
        got, own = ours.run(None, feed | {"given": given})
        assert error(got, wanted) < 1e-3
        assert error(own[:, :11], given[:, :11]) < 1e-2
        assert (np.abs(own - given)[:, 11] > 1).mean() < 0.02  # The first bin is strong, and has an angle of 0 or pi.
