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
    ("fused", "plain"),
    [
        ("BiasAdd(x, b, x)", "p = Add(x, b) y = Add(p, x)"),
        ("BiasSplitGelu(x, b)", "p = Add(x, b) v, g = Split<axis=-1, num_outputs=2>(p) a = Gelu(g) y = Mul(v, a)"),
        (
            "GroupNorm<groups=2, activation=1>(x, b, b)",
            """p = Transpose<perm=[0,3,1,2]>(x) n = GroupNormalization<num_groups=2>(p, b, b) s = Sigmoid(n)
            m = Mul(n, s) y = Transpose<perm=[0,2,3,1]>(m)""",
        ),
    ],
)
def test_what_onnx_runtime_runs_only_on_gpus_agrees_with_its_plain_form(fused, plain):
    feed, bias = {"x": normal(2, 3, 5, 8)}, normal(8)
    own = build(f"y = com.microsoft.{fused}", feed, b=bias).SerializeToString()
    assert_agrees(build(plain, feed, opset=21, b=bias), "reference", feed, own=own)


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


@pytest.mark.against_reference
def test_a_norm_along_an_open_length_is_fused(device):
    body = """m = ReduceMean<axes=[2]>(x) d = Sub(x, m) p = Mul(d, d) v = ReduceMean<axes=[2]>(p) e = Add(v, eps)
    r = Sqrt(e) y = Div(d, r)"""
    feeds = [{"x": normal(1, 3, length)} for length in (9, 10, 49)]
    session = assert_agrees(build(body, feeds[0], opset=11, eps=np.float32(1e-5)), device, *feeds)
    assert "runs 1 op: 1 norm" in session.model.explain()


def test_the_angle_of_a_negative_first_bin_is_pi_as_in_torch():
    feed = {"x": -np.ones((1, 20, 1), np.float32)}
    model = build("s = STFT(x, hop, , n) y = Greater(s, zero)", feed, hop=5, n=20, zero=np.float32(0))
    (is_positive,) = InferenceSession(model.SerializeToString(), device="reference").run(None, feed)
    assert is_positive[0, 0, 0].tolist() == [False, True]


def test_attention_as_torch_exports_it_is_fused_and_a_blind_row_gives_zeros():
    body = """k = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, k) m = Where(shown, zero, lowest) s = Add(p, m)
    w = Softmax(s) blind = IsNaN(w) safe = Where(blind, zero, w) y = MatMul(safe, x)"""
    feed = {"x": normal(1, 2, 4, 8), "shown": np.tri(4, k=-1, dtype=bool)}
    model = build(body, feed, zero=np.float32([0]), lowest=np.float32([-np.inf]))
    assert "1 attention" in assert_agrees(model, "reference", feed).model.explain()
