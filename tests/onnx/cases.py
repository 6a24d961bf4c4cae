"""What ONNX's node tests leave out: older opsets, ONNX Runtime's own operators, and nodes that work together."""

import ml_dtypes
import numpy as np

from tests.onnx.models import build, integers, normal

CASES = {}
f32, i32, i8, u8 = np.float32, np.int32, np.int8, np.uint8


def case(name, body, inputs, outputs="y", *, more=(), tolerance=2e-5, **rest):
    """`more` are further feeds, of other sizes or values."""
    body = body.replace("ms.", "com.microsoft.")
    CASES[name] = (lambda: build(body, inputs, outputs, **rest)), [inputs, *more], tolerance


def lengths(make, *counts):
    first, *more = map(make, counts or (3, 5, 8, 11))
    return {"inputs": first, "more": more}


x4, x3 = {"x": normal(2, 4, 6, 5)}, {"x": normal(2, 5, 8)}

# Older opsets.
case("softmax-11", "y = Softmax(x) z = LogSoftmax<axis=2>(x)", x4, "y z", opset=11)
case(
    "slice-7",
    "a = Slice<starts=[1], ends=[-1], axes=[2]>(x) y = Pad<pads=[0,0,1,2,0,0,2,1], value=2.0>(a)",
    x4,
    opset=7,
)
case("clip-7", "a = Clip<min=-0.5>(x) b = Unsqueeze<axes=[0,3]>(a) y = Squeeze<axes=[0]>(b)", x4, opset=7)
case("split-7", "y, a = Split<axis=1, split=[1,3]>(x) z, w = TopK<k=2>(a)", x4, "y z w", opset=7)
case("reduce-7", "a, b = Dropout<ratio=0.3>(x) y = ReduceSum<axes=[1,-1], keepdims=0>(a)", x4, opset=7)
case("upsample-7", 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)', x4, opset=7)
case("upsample-9", "y = Upsample(x, s)", x4, opset=9, s=f32([1, 1, 2, 2.5]))
case("resize-10", "y = Resize(x, s)", x4, opset=10, s=f32([1, 1, 0.6, 1.7]))
case("resize-11", 'y = Resize<mode="linear">(x, e, e, n)', x4, opset=11, e=f32([]), n=[2, 4, 9, 3])
case("group-norm", "y = GroupNormalization<num_groups=2>(x, s, b)", x4, opset=21, s=normal(4), b=normal(4))

# Shapes, and sizes that come from data.
case(
    "shape-arithmetic",
    """s = Shape(x) n = Gather(s, one) f = Cast<to=1>(n) h = Div(f, two) c = Ceil(h) i = Cast<to=7>(c)
    r = Range(zero, i, one) a = Gather<axis=1>(x, r) p = ReduceProd(s) m = Mod(p, seven) k = Add(m, one)
    t = Concat<axis=0>(k, minus, minus) e = Equal(t, minus) w = Where(e, one, t) y = Tile(a, w)""",
    **lengths(lambda n: {"x": normal(1, n, 2)}, 2, 3, 6, 7, 9, 1),
    zero=0,
    one=1,
    two=f32(2),
    seven=[7],
    minus=[-1],
)
case(
    "size-from-data",
    "n = ReduceMax(k) a = Slice(x, zero, n) s = Shape(a) b = ConstantOfShape(s) y = Add(a, b)",
    **lengths(lambda n: {"x": normal(n + 1, 2), "k": np.array([1, n])}),
    zero=[0],
)
case("slice-backwards", "y = Slice(x, a, b, c, d)", **lengths(lambda n: {"x": normal(n, 4)}, 1, 4, 7, 8),
     a=[-1, 9], b=[-(2**63), -9], c=[0, 1], d=[-2, -1])  # fmt: skip
case(
    "resize-any",
    'y = Resize<mode="cubic">(x, , s)',
    **lengths(lambda n: {"x": normal(1, 1, n, 4)}),
    s=f32([1, 1, 1.4, 2]),
)
for _pad in ("SAME_UPPER", "SAME_LOWER"):
    case(
        f"windows-{_pad}",
        f"""a = Conv<auto_pad="{_pad}", strides=[2,3], group=2>(x, w)
        b = ConvTranspose<auto_pad="{_pad}", strides=[2,2]>(a, w)
        y = AveragePool<auto_pad="{_pad}", kernel_shape=[3,2], strides=[2,1]>(b)""",
        **lengths(lambda n: {"x": normal(1, 4, n, n + 1)}),
        w=normal(4, 2, 3, 4),
    )
case("pool-overhang", "y = AveragePool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)", x4)
case("einsum", 'y = Einsum<equation="...ij,kj,...lk->l...i">(x, w, v)', x4, w=normal(3, 5), v=normal(1, 4, 2, 3))
case(
    "boxes",
    "y = NonMaxSuppression(boxes, scores, most, overlap, least)",
    **lengths(lambda n: {"boxes": normal(2, n, 4), "scores": normal(2, 3, n)}, 40, 1, 300),
    most=[9],
    overlap=f32([0.2]),
    least=f32([0.1]),
)
case(
    "no-boxes",
    "y = NonMaxSuppression(b, s, n, t, t)",
    {"b": normal(1, 3, 4), "s": -abs(normal(1, 2, 3))},
    n=[2],
    t=f32([0.5]),
)
case(
    "regions",
    "y = RoiAlign<output_height=2, output_width=3>(x, r, i)",
    x4,
    r=f32([[0, 1, 4, 6], [-2, 0, 2, 1]]),
    i=[1, 0],
)
case("stft", "y = STFT(x, hop, w)", **lengths(lambda n: {"x": normal(2, 16 * n, 1)}), hop=5, w=normal(20))

# Control flow, functions and sequences.
_BRANCHES = "then_branch = a () => (float[?] p) { p = Neg(x) }, else_branch = b () => (float[?] q) { q = Tile(x, two) }"
_VECTORS = lengths(lambda n: {"x": normal(n)})
case("if-on-sizes", f"n = Size(x) c = Less(n, six) y = If<{_BRANCHES}>(c)", **_VECTORS, six=6, two=[2])
case("if-on-data", f"n = ReduceSum(x) c = Less(n, zero) y = If<{_BRANCHES}>(c)", **_VECTORS, zero=f32(0), two=[2])
_TURN = "body = turn (int64 i, bool c, float[?] v) => (bool d, float[?] w, float[?] row)"
case(
    "for-loop",
    f"y, z = Loop<{_TURN} {{ d = Identity(c) f = Cast<to=1>(i) w = Add(v, f) row = Mul(w, x) }}>(n, , x)",
    **lengths(lambda n: {"x": normal(3), "n": np.array(n)}, 2, 1, 45),
    outputs="y z",
)
case(
    "no-turns",
    f"y, z = Loop<{_TURN} {{ d = Identity(c) w = Neg(v) row = Neg(w) }}>(n, , x)",
    {"x": normal(3), "n": np.array(0)},
)
case(
    "while-loop",
    f"y, z = Loop<{_TURN} {{ w = Concat<axis=0>(v, x) s = Size(w) d = Less(s, most) row = Neg(x) }}>(five, go, x)",
    **_VECTORS,
    outputs="y z",
    most=30,
    five=5,
    go=True,
)
case(
    "scan",
    """y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
    body = turn (float[2] s, float[2] r) => (float[2] t, float[2] o) { t = Add(s, r) o = Mul(t, r) }>(first, x)""",
    **lengths(lambda n: {"x": normal(2, n)}),
    outputs="y z",
    first=normal(2),
)
case(
    "functions",
    "a = local.twice<slope=0.3>(x) y = local.twice(a)",
    x3,
    functions="""<domain: "local", opset_import: ["": 18, "local": 1]> twice <slope: float = 0.5> (p) => (q)
    { r = local.once<leak: float = @slope>(p) q = Add(r, r) }
    <domain: "local", opset_import: ["": 18]> once <leak> (p) => (q) { q = LeakyRelu<alpha: float = @leak>(p) }""",
)
case("out-of-order", "y = Add(a, b) b = Neg(a) a = Sin(x)", x3)
case(
    "sequences",
    """s = SplitToSequence<axis=2>(x, three) a = SequenceAt(s, last) n = SequenceLength(s) l = SequenceConstruct(x, a)
    m = SequenceInsert(l, a, zero) y = ConcatFromSequence<axis=-1>(m) u = SplitToSequence<axis=1, keepdims=0>(x)
    z = ConcatFromSequence<axis=-1, new_axis=1>(u)""",
    x3,
    outputs="y n z",
    three=3,
    last=-1,
    zero=0,
)
case(
    "sequence-in-loop",
    """e = SequenceEmpty() s = Loop<body = turn (int64 i, bool c, seq(float[?,?]) l) => (bool d, seq(float[?,?]) m)
    { d = Identity(c) g = Gather<axis=1>(x, i) m = SequenceInsert(l, g) }>(four, , e)
    y = ConcatFromSequence<axis=1>(s)""",
    x3,
    four=4,
)

# Recurrent layers.
for _kind, _gates, _style, _own in [
    ("RNN", 1, ', activations=["LeakyRelu", "Affine"], activation_alpha=[0.1, 0.4], activation_beta=[0.2]', ""),
    ("GRU", 3, ", clip=0.9", ""),
    ("GRU", 3, ", linear_before_reset=1", ""),
    ("LSTM", 4, ", input_forget=1", ", h"),
    ("LSTM", 4, "", ", h, p"),
]:
    _outputs = "y last" + " memory" * (_kind == "LSTM")
    case(
        f"{_kind}{_style[:9]}".replace(", ", "-"),
        f"""{_outputs.replace(" ", ", ")} =
        {_kind}<hidden_size=4, direction="bidirectional"{_style}>(x, w, r, b, n, h{_own})""",
        **lengths(lambda n: {"x": normal(n, 3, 5), "n": i32([n, 1, n - 1])}, 3, 2, 5),
        w=normal(2, 4 * _gates, 5),
        r=normal(2, 4 * _gates, 4) / 2,
        b=normal(2, 8 * _gates),
        h=normal(2, 3, 4),
        p=normal(2, 12),
        outputs=_outputs,
    )

# Optimised transformers.
_NORM = {"g": normal(8), "b": normal(8), "c": normal(8)}
_MASK = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
case("gelus", "p = ms.BiasGelu(x, b) q = ms.FastGelu(p, b) r = ms.Gelu(q) y = ms.QuickGelu(r)", x3, b=normal(8))
case("skip-norm", "y, , , z = ms.SkipLayerNormalization(x, x, g, b, c)", x3, "y z", **_NORM)
case(
    "skip-rms",
    "a, , , z = ms.SkipSimplifiedLayerNormalization(x, x, g) y = SimplifiedLayerNormalization(a, b)",
    x3,
    "y z",
    **_NORM,
)
case(
    "embed-norm",
    "y, n = ms.EmbedLayerNormalization(ids, kinds, w, p, s, g, b, mask)",
    {"ids": integers(i32, 0, 9, 2, 5), "kinds": _MASK, "mask": _MASK},
    **{"outputs": "y n", "w": normal(9, 8), "p": normal(7, 8), "s": normal(2, 8), **_NORM},
)
case("fused-matmul", "y = ms.FusedMatMul<alpha=0.5, transB=1, transBatchA=1, transBatchB=1>(x, x)", x3)
case("fused-conv", 'y = ms.FusedConv<activation="Clip", activation_params=[0.0, 2.0]>(x, w)', x4, w=normal(3, 4, 2, 2))
case(
    "fused-gemm",
    'y = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(x, w)',
    {"x": normal(2, 3)},
    w=normal(3, 4),
)
_QKV = {"w": normal(8, 24) / 3, "b": normal(24)}
for _name, _mask in {
    "lengths": i32([5, 2]),
    "spans": i32([5, 4, 0, 2]),
    "flags": _MASK,
    "pairs": np.tri(5, dtype=i32)[None].repeat(2, 0),
}.items():
    case(f"attention-{_name}", "y = ms.Attention<num_heads=2>(x, w, b, mask)", {**x3, "mask": _mask}, **_QKV)
case(
    "attention-past",
    "y, z = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)",
    {**x3, "past": normal(2, 2, 2, 3, 4)},
    **{"outputs": "y z", **_QKV},
)
case(
    "multi-head",
    "y, k, v = ms.MultiHeadAttention<num_heads=2, scale=0.3>(x, x, x, b, mask, bias, past, past)",
    {**x3, "mask": np.pad(_MASK, [(0, 0), (3, 0)], "edge"), "bias": normal(1, 2, 5, 8), "past": normal(2, 2, 3, 4)},
    **{"outputs": "y k v", **_QKV},
)
case("cross-heads", "y = ms.MultiHeadAttention<num_heads=2>(x, k, k, b)", {**x3, "k": normal(2, 2, 7, 4)}, **_QKV)
_ANGLES = {"cos": normal(20, 8), "sin": normal(20, 8)}
case("rotary", "y = ms.RotaryEmbedding(x, p, cos, sin)", {"x": normal(2, 3, 32), "p": np.array([4])}, **_ANGLES)
case(
    "rotary-part",
    "y = ms.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=16>(x, p, cos, sin)",
    {"x": normal(2, 2, 3, 24), "p": integers(int, 0, 20, 2, 3)},
    **_ANGLES,
)


def _step(batch, past, new):
    last, total = (
        i32([past + new - 1 - row for row in range(batch)] if new == 1 else [past + new - 1] * batch),
        past + new,
    )
    caches = {name: normal(batch, 2, past, 16) for name in ("pk", "pv")}
    return {
        "q": normal(batch, new, 64),
        "k": normal(batch, new, 32),
        **caches,
        "last": last,
        "total": np.array(total, i32),
    }


for _name, _style, _rest in [
    ("plain", ', qk_output=0, k_quant_type="NONE", causal=1', ""),
    ("both-ways", ", causal=0", ""),
    ("rotary", ", do_rotary=1, softcap=3.0, local_window_size=3", ", cos, sin"),
    ("sinks", "", ", , , , , sinks"),
]:
    case(
        f"grouped-{_name}",
        f"""v = Neg(k)
        y, a, b = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{_style}>(q, k, v, pk, pv, last, total{_rest})""",
        **lengths(lambda sizes: _step(*sizes), (2, 0, 5), (2, 5, 1), (2, 6, 1), (2, 7, 1), (1, 4, 3)),
        **{"outputs": "y a b", "sinks": normal(4), **_ANGLES},
    )

# Quantization. An integer may round the other way.
for _name, _bits, _zeros in [
    ("4", 4, None),
    ("4-zeros", 4, integers(u8, 0, 256, 6, 2)),
    ("8", 8, integers(u8, 0, 256, 6, 3)),
    ("4-float", 4, normal(6, 3)),
    ("2", 2, None),
]:
    case(
        f"n-bits-{_name}",
        f"y = ms.MatMulNBits<K=80, N=6, bits={_bits}, block_size=32>(x, w, s, {'' if _zeros is None else 'z'}, , b)",
        {"x": normal(2, 3, 80)},
        w=integers(u8, 0, 256, 6, 3, 4 * _bits),
        s=normal(6, 3),
        b=normal(6),
        z=0 if _zeros is None else _zeros,
    )
_IDS = {"i": np.array([[3, -1, 0]])}
case(
    "rows-of-bytes",
    "y = ms.GatherBlockQuantized<block_size=16>(w, i, s)",
    _IDS,
    w=integers(u8, 0, 256, 5, 16),
    s=normal(5, 2),
)
case(
    "rows-of-int4",
    "y = ms.GatherBlockQuantized<block_size=16>(w, i, s, z)",
    _IDS,
    w=integers(ml_dtypes.int4, -8, 8, 5, 32),
    s=normal(5, 2),
    z=integers(ml_dtypes.int4, -8, 8, 5, 2),
)
case(
    "qdq-narrow",
    """a = QuantizeLinear(x, s, wide) b = DequantizeLinear(a, s, wide) c = QuantizeLinear(b, t, narrow)
    d = DequantizeLinear(c, t, narrow) v = DequantizeLinear<axis=0, block_size=4>(w, blocks) y = MatMul(d, v)""",
    x3,
    s=f32(2**-14),
    wide=np.uint16(20000),
    t=f32(0.1),
    narrow=np.array(1, ml_dtypes.int4),
    opset=21,
    w=integers(ml_dtypes.uint4, 0, 16, 8, 3),
    blocks=normal(2, 3),
)
case("quantize-nan", "y = QuantizeLinear(x, s, z)", {"x": f32([-np.inf, 0] * 20)}, s=f32(np.inf), z=i8(0))
_COLUMNS = {"w": integers(i8, -63, 64, 8, 24), "s": abs(normal(24)) / 99, "z": np.zeros(24, i8), "b": normal(24)}
case("qdq-columns", "v = DequantizeLinear(w, s, z) y = MatMul(x, v)", x3, **_COLUMNS)
case("dynamic-matmul", "y = ms.DynamicQuantizeMatMul(x, w, s, z, b)", x3, **_COLUMNS)
_DYNAMIC = "q, t, u = DynamicQuantizeLinear(x) "
case("integer-to-float", _DYNAMIC + "y = ms.MatMulIntegerToFloat(q, w, t, s, u, z, b)", x3, **_COLUMNS)
case("quantized-attention", _DYNAMIC + "y = ms.QAttention<num_heads=2>(q, w, b, t, s, , u, z)", x3, **_COLUMNS)
case("long-integer-sum", "y = MatMulInteger(x, x)", {"x": integers(u8, 200, 256, 700, 700)}, tolerance=0)
_BRIGHT = integers(u8, 200, 256, 2, 90, 3, 3)
case("long-integer-conv", "y = ConvInteger(x, w)", {"x": _BRIGHT}, w=_BRIGHT, tolerance=0)
case(
    "quantized-lstm",
    "y = ms.DynamicQuantizeLSTM<hidden_size=6>(x, w, r, , , , , , s, z, s, z)",
    x3,
    w=integers(i8, -63, 64, 1, 8, 24),
    r=integers(i8, -63, 64, 1, 6, 24),
    s=f32([0.005]),
    z=i8([0]),
    tolerance=0.01,
)
_STEPS = {
    "inputs": {"x": integers(u8, 0, 256, 2, 4, 6, 5)},
    "s": f32(0.03),
    "z": u8(120),
    "t": f32(0.05),
    "u": u8(99),
    "tolerance": 1,
}
for _op, _inputs in {
    "Add": "x, s, z, x, t, u, t, u",
    "Mul": "x, s, z, x, t, u, t, u",
    "Concat<axis=1>": "t, u, x, s, z, x, t, u",
    **dict.fromkeys(("Sigmoid", "LeakyRelu<alpha=0.2>", "Softmax<opset=13, axis=1>"), "x, s, z, t, u"),
    **dict.fromkeys(("GlobalAveragePool<channels_last=1>", "AveragePool<kernel_shape=[2,3]>"), "x, s, z, t, u"),
}.items():
    case(f"QLinear{_op.partition('<')[0]}", f"y = ms.QLinear{_op}({_inputs})", **_STEPS)
case(
    "QGemm",
    "m = Flatten<axis=3>(x) y = ms.QGemm<transB=1>(m, s, z, m, s, z, b, t, u)",
    **_STEPS,
    b=integers(i32, -999, 999, 48),
)
case("QLinearWhere", "c = Less(x, z) y = ms.QLinearWhere(c, x, s, z, x, t, u, t, u)", **_STEPS)
