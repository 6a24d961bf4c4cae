"""Operators against ONNX's own tests, and against ONNX Runtime."""

import numpy as np
import pytest

import devfw
from devfw.onnx import InferenceSession
from scripts import onnx_nodes
from tests.onnx.cases import CASES
from tests.onnx.models import assert_agrees, build, normal


@pytest.mark.parametrize("name", CASES)
def test_a_case_agrees_with_onnx_runtime(name):
    make, feeds, tolerance = CASES[name]
    assert_agrees(make(), "reference", *feeds, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.against_reference
@pytest.mark.parametrize("name", CASES)
def test_a_case_agrees_on_each_device_from_a_dfw_file(name, device, tmp_path):
    make, feeds, tolerance = CASES[name]
    (tmp_path / "model.onnx").write_bytes(make().SerializeToString())
    devfw.Program.read(tmp_path / "model.onnx").save(tmp_path / "model.dfw")
    assert_agrees(tmp_path / "model.onnx", device, *feeds, tolerance=tolerance, own=tmp_path / "model.dfw")


@pytest.mark.slow
def test_no_node_test_is_wrong_or_crashes(device):
    """All of them run on the reference, and a seeded slice elsewhere."""
    names = list(onnx_nodes.cases()) if device.startswith("reference") else onnx_nodes.seeded_slice(100, 0)
    outcomes = {name: onnx_nodes.judge(name, device) for name in names}
    assert not {name: reason for name, (kind, reason) in outcomes.items() if kind in ("wrong", "crashed")}
    assert sum(kind == "passed" for kind, _ in outcomes.values()) > 0.9 * len(names)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0, seed=1.0>(x)", 2, 3),
        ("RandomNormal<shape=[1, 4000]>()", 0, 1),
        ("RandomUniformLike<low=1.0, high=4.0, dtype=11>(x)", 2.5, 0.75**0.5),
        ("RandomUniform<shape=[1, 4000]>()", 0.5, 12**-0.5),
        ("Bernoulli<dtype=6>(x)", 0.25, 0.1875**0.5),
        ("Multinomial<sample_size=4000>(logits)", 0.75, 0.1875**0.5),
        ("Dropout(x, half, on)", 0.25, 0.25),
    ],
)
def test_random_ops_draw_afresh_from_their_distribution(node, mean, deviation):
    feed = {"x": np.full((1, 4000), 0.25, np.float32)}
    model = build(f"y = {node}", feed, logits=np.log(np.float32([[1, 3]])), half=np.float32(0.5), on=True)
    session = InferenceSession(model.SerializeToString(), device="reference", strict=True)
    np.random.seed(0)
    (first,), (second,) = session.run(None, feed), session.run(None, feed)
    assert first.shape == (1, 4000) and not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)


_BLOCK = """
m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps) r = Sqrt(e)
n = Div(d, r) s = Shape(n) lead = Slice(s, zero, second) split = Concat<axis=0>(lead, heads) h = Reshape(n, split)
q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h) t = Shape(q) depth = Gather(t, last)
f = Cast<to=1>(depth) root = Sqrt(f) products = MatMul(q, k) scores = Div(products, root) w = Softmax<axis=3>(scores)
a = MatMul(w, q) b = Transpose<perm=[0,2,1,3]>(a) y = Reshape(b, s)
"""


@pytest.mark.against_reference
def test_a_spelled_out_block_is_one_fused_stage_for_any_length(device):
    feeds = [{"x": normal(2, length, 16)} for length in range(9, 16)]
    numbers = {"two": np.float32(2), "eps": np.float32(1e-5), "zero": [0], "second": [2], "heads": [2, -1], "last": -1}
    explained = assert_agrees(build(_BLOCK, feeds[0], opset=11, **numbers), device, *feeds).model.explain()
    assert explained.count(" runs ") == 1 and "1 attention" in explained and "1 norm" in explained
    assert "size" not in explained.partition(" runs ")[2].splitlines()[0]
    assert "cuda" in device or "3 plans made" in explained


def test_a_shape_stays_on_the_host_across_stages():
    feed = {"x": normal(3, 4)}
    body = "s = Shape(x) a = Reshape(x, s) i = NonZero(a) f = Cast<to=1>(i) t = ReduceSum(f) y = Expand(t, s)"
    assert assert_agrees(build(body, feed), "reference", feed).model.explain().count("read back") == 1
