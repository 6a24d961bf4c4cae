"""A backend as its author wrote it for interface 1 and op set 1, from the manual of 0.1.0. It never changes.

It is as trusting as such a plugin may be: it states no version, `supports` names only what it knows that it lacks, and
each kernel takes exactly its op's attributes. So an op, an attribute or a type from a later op set makes it fail.
"""

import math

import numpy as np
import pydantic

import devfw

LACKING = {"conv", "pool", "scatter", "scan", "argsort", "gather_elements", "pow", "atan2", "rem", "shl", "shr"}
TYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
UNFIT_TYPES = {"float16", "bfloat16", "uint8", "int8", "int16"}


def take(node, x, indices, *, axis):
    if ((indices < 0) | (indices >= x.shape[axis])).any():
        raise devfw.InputError(f"index out of range in {node.source}")
    return x.take(indices, axis)


def reduce(node, x, *, kind):
    function = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "argmax": np.argmax, "argmin": np.argmin}
    return function[kind](x, axis=-1, keepdims=True)


def softmax(node, x, *, log):
    x = x - x.max(-1, keepdims=True)
    logarithms = x - np.log(np.exp(x).sum(-1, keepdims=True))
    return logarithms if log else np.exp(logarithms)


def norm(node, x, *, eps, center):
    x = x.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) if center else x
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def attention(node, q, k, v, *rest, scale, softcap, extras):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    for name, extra in zip(extras, rest, strict=True):
        scores = {"mask": np.add, "limit": limited}[name](scores, extra)
    return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax(node, scores, log=False)) @ v


def limited(scores, limit):
    return np.where(np.arange(scores.shape[3]) >= limit[:, None, :, None], -np.inf, scores)


POINTWISE = {
    **{name: getattr(np, name) for name in ("abs", "floor", "round", "trunc", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "isnan", "add", "maximum", "minimum", "where")},
    "neg": np.negative,
    "not": np.invert,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
KERNELS = {
    **{op: lambda node, *operands: POINTWISE[node.op](*operands) for op in POINTWISE},
    "cast": lambda node, x: devfw.ir.dtypes.convert(x, node.dtype),
    "reshape": lambda node, x: x.reshape(node.shape),
    "permute": lambda node, x, *, axes: x.transpose(axes),
    "expand": lambda node, x: np.broadcast_to(x, node.shape),
    "slice": lambda node, x, *, axis, start, step: x.take(start + step * np.arange(node.shape[axis]), axis),
    "concat": lambda node, *parts, axis: np.concatenate(parts, axis),
    "pad": lambda node, x, *, widths, value: np.pad(x, widths, constant_values=np.array(value, x.dtype)),
    "matmul": lambda node, a, b: a @ b,
    "gather": take,
    "reduce": reduce,
    "softmax": softmax,
    "norm": norm,
    "attention": attention,
}


class Options(pydantic.BaseModel):
    attention: bool = True


class Weight:
    def __init__(self, node):
        self.array = node.value


@devfw.hookimpl
def is_available():
    return True


@devfw.hookimpl
def targets():
    return [devfw.Target("old:0", {"name": "An old backend", "device_type": "software"})]


@devfw.hookimpl
def options_model():
    return Options


@devfw.hookimpl
def supports(node, target, options):
    if node.op in LACKING or (node.op == "attention" and not options.attention):
        return f"{target.device} has no {node.op}"
    if node.op == "div" and node.dtype.kind == "i":
        return "it divides floats only"
    if any(part.dtype.name in UNFIT_TYPES for part in (node, *node.inputs)):
        return "it has no narrow types"
    return True


@devfw.hookimpl
def init(graph, target, options, store):
    for node in graph.nodes:
        assert node.dtype.name in TYPES and all(type(size) is int for size in node.shape)
    constants = [node for node in graph.nodes if node.op == "constant"]
    return graph, {node: store.get(node.key, lambda node=node: Weight(node)) for node in constants}


@devfw.hookimpl
def execute(handle, inputs):
    graph, weights = handle
    values = {node: weight.array for node, weight in weights.items()} | dict(zip(graph.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node.inputs:
                result = KERNELS[node.op](node, *(values[operand] for operand in node.inputs), **node.attrs)
                values[node] = np.asarray(result, node.dtype)
    return [np.array(values[node], order="C") for node in graph.outputs]


@devfw.hookimpl
def destroy(handle):
    pass
