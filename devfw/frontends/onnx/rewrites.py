"""Operators that are ATen calls, or that need something which only the file shows."""

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from devfw.errors import Unsupported
from devfw.frontends.onnx.graph import Rule, Use, Value, entered
from devfw.frontends.onnx.tensors import WIDENED, dtype_of, type_name
from devfw.ir.dtypes import FLOAT32, FLOATS, INT64
from devfw.lowering.onnx.entry import MICROSOFT
from devfw.program import WeightRef

_SAME_NAMES = "Abs Neg Floor Ceil Round Sign Sqrt Reciprocal Exp Expm1 Log Log1p Erf Relu Sigmoid Mish HardSwish IsNaN"
_CIRCULAR = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
_ATEN = {
    **{name: f"{name.lower()}.default" for name in f"{_SAME_NAMES} {_CIRCULAR} MatMul".split()},
    **{name: f"{name.lower()}.Tensor" for name in ("Add", "Sub", "Mul")},
    **{name: f"logical_{name.lower()}.default" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}.Tensor" for name in ("And", "Or", "Xor")},
    "BitwiseNot": "bitwise_not.default",
    "Equal": "eq.Tensor",
    "Less": "lt.Tensor",
    "LessOrEqual": "le.Tensor",
    "Greater": "gt.Tensor",
    "GreaterOrEqual": "ge.Tensor",
    "PRelu": "_prelu_kernel.default",
    "Where": "where.self",
}


def _aten(op: str, use: Use) -> Sequence[Value]:
    if use.attributes:
        raise Unsupported(f"{use.name} with the attribute {', '.join(use.attributes)}")
    return [use.call(f"aten.{op}", *use.inputs)]


def _constant(use: Use) -> Sequence[Value]:
    ((kind, value),) = use.attributes.items()
    if kind.startswith("value_string"):
        raise Unsupported("the type string")
    if kind in ("value", "sparse_value"):
        return [value]
    return [use.translator.constant(np.array(value, INT64 if kind.startswith("value_int") else FLOAT32))]


def _constant_of_shape(use: Use) -> Sequence[Value]:
    (result,), types = entered(use), use.translator.types
    types[result] = types.get(use.attributes.get("value"), TensorProto.FLOAT)
    return [result]


def _cast(use: Use) -> Sequence[Value]:
    if dtype_of(use.attributes["to"]) == FLOAT32 and use.inputs[0] in use.translator.floats:
        return [use.translator.floats[use.inputs[0]]]
    return use.inputs if use.translator.types.get(use.inputs[0]) == use.attributes["to"] else entered(use)


def _gather(use: Use) -> Sequence[Value]:
    """A table of embeddings is named as one, so that `weights=` packs it."""
    x, indices = use.inputs
    table = use.translator.weights[x.name] if isinstance(x, WeightRef) else None
    if table is None or table.ndim != 2 or table.dtype not in FLOATS or any(use.attributes.values()):
        return entered(use)
    return [use.call("aten.embedding.default", x, use.call("devfw.wrapped", indices, len(table)))]


def _gemm(use: Use) -> Sequence[Value]:
    a, b = use.inputs[:2]
    a = use.call("devfw.matrices_transposed", a) if use.attributes.get("transA") else a
    b = use.call("aten.t.default", b) if use.attributes.get("transB") else b
    beta = 0 if use.input(2) is None else use.attributes.get("beta", 1)
    result = use.call("aten.addmm.default", use.input(2), a, b, beta, use.attributes.get("alpha", 1))
    if (activation := use.attributes.get("activation")) is None:
        return [result]
    parameters = tuple(use.attributes[key] for key in ("activation_alpha", "activation_beta") if key in use.attributes)
    return [use.call("devfw.activated", result, activation, parameters)]


def _resize(use: Use) -> Sequence[Value]:
    use.name = "Resize" if use.opset > 10 else "Upsample"
    return entered(use)


def _quantize(use: Use) -> Sequence[Value]:
    """A narrow or unsigned result is held in a wider type, and only clipped to its own range."""
    code = use.attributes.get("output_dtype") or use.translator.types.get(use.input(2)) or TensorProto.UINT8
    if type_name(code) not in WIDENED:
        dtype_of(code)
        return entered(use)
    dtype, *limits = WIDENED[type_name(code)]
    use.attributes.pop("output_dtype", None)
    return entered(use, output_dtype=dtype, limits=tuple(limits))


def _dequantize(use: Use) -> Sequence[Value]:
    is_narrow = use.translator.types.get(use.inputs[0]) in (TensorProto.INT4, TensorProto.UINT4)
    return entered(use, bits=4) if is_narrow else entered(use)


def _integer_product(use: Use) -> Sequence[Value]:
    """Exact sums take several products on a GPU. Most files only cast them to floats, which takes one."""
    (result,) = entered(use)
    (use.translator.floats[result],) = entered(use, as_float=True)
    return [result]


def _gather_quantized(use: Use) -> Sequence[Value]:
    return entered(use, is_packed=use.translator.types.get(use.inputs[0]) == TensorProto.UINT8)


def _recurrent(use: Use) -> Sequence[Value]:
    return entered(use, length_varies=use.translator.has_open_length)


def _dropout(use: Use) -> Sequence[Value]:
    x, training = use.inputs[0], use.input(2)
    use.attributes.pop("ratio", None)
    if training is not None and use.translator.known(training) is not False:
        use.inputs.append(use.call("aten.uniform.default", use.call("aten.to.dtype", x, FLOAT32), 0.0, 1.0))
    return entered(use)


def _like(use: Use) -> Value:
    """A tensor with the shape and the type of a random op's result."""
    code = use.attributes.get("dtype")
    if not use.inputs:
        return use.call("aten.zeros.default", use.attributes["shape"], dtype_of(code or TensorProto.FLOAT))
    return use.call("aten.to.dtype", use.inputs[0], dtype_of(code)) if code else use.inputs[0]


def _normal(use: Use) -> Sequence[Value]:
    spread = use.attributes.get("mean", 0.0), use.attributes.get("scale", 1.0)
    return [use.call("aten.normal_functional.default", _like(use), *spread)]


def _uniform(use: Use) -> Sequence[Value]:
    return [
        use.call("aten.uniform.default", _like(use), use.attributes.get("low", 0.0), use.attributes.get("high", 1.0))
    ]


def _bernoulli(use: Use) -> Sequence[Value]:
    drawn, code = use.call("aten.bernoulli.default", use.inputs[0]), use.attributes.get("dtype")
    return [use.call("aten.to.dtype", drawn, dtype_of(code)) if code else drawn]


def _multinomial(use: Use) -> Sequence[Value]:
    chances = use.call("aten.softmax.int", use.inputs[0], -1)
    drawn = use.call("aten.multinomial.default", chances, use.attributes.get("sample_size", 1), True)
    return [use.call("aten.to.dtype", drawn, dtype_of(use.attributes.get("dtype", TensorProto.INT32)))]


RULES: dict[str, Rule] = {
    **{name: functools.partial(_aten, op) for name, op in _ATEN.items()},
    **dict.fromkeys(("Identity", "OptionalGetElement"), lambda use: use.inputs[:1]),
    "Optional": lambda use: [use.input(0)],
    "OptionalHasElement": lambda use: [use.translator.constant(np.array(use.input(0) is not None))],
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Cast": _cast,
    "Range": lambda use: entered(use, like=use.inputs[2]),
    "Gather": _gather,
    **dict.fromkeys(("Gemm", MICROSOFT + "FusedGemm"), _gemm),
    "Resize": _resize,
    **dict.fromkeys(("QuantizeLinear", MICROSOFT + "QuantizeLinear"), _quantize),
    "DequantizeLinear": _dequantize,
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), _integer_product),
    MICROSOFT + "GatherBlockQuantized": _gather_quantized,
    **dict.fromkeys(("RNN", "GRU", "LSTM", MICROSOFT + "DynamicQuantizeLSTM"), _recurrent),
    "Dropout": _dropout,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
