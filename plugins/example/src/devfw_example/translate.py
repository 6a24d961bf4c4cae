"""From a devfw graph to an ONNX model."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from devfw.ir import Constant, Graph, Node
from devfw.ir.dtypes import Array

_ONNX_OPSET, _ONNX_IR_VERSION = 18, 8


class Writer:
    """Collects ONNX nodes. Each method gives the name of the value that it made."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._serials = itertools.count()

    def name(self) -> str:
        return f"v{next(self._serials)}"

    def op(self, kind: str, *operands: str, **attributes: Any) -> str:
        name = self.name()
        self.nodes.append(helper.make_node(kind, operands, [name], **attributes))
        return name

    def constant(self, array: Array) -> str:
        name = self.name()
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))


def _same_as(kind: str) -> Callable[..., str]:
    return lambda writer, node, *operands: writer.op(kind, *operands)


def _slice(writer: Writer, node: Node, x: str) -> str:
    axis = node.attrs["axis"]
    positions = node.attrs["start"] + node.attrs["step"] * np.arange(node.shape[axis], dtype=np.int64)
    return writer.op("Gather", x, writer.constant(positions), axis=axis)


def _conv(writer: Writer, node: Node, x: str, weight: str) -> str:
    """devfw keeps channels last, and ONNX keeps them second."""
    last = node.ndim - 1
    before, after = zip(*node.attrs["padding"], strict=True)
    result = writer.op(
        "Conv",
        *(writer.op("Transpose", part, perm=[0, last, *range(1, last)]) for part in (x, weight)),
        strides=node.attrs["stride"],
        dilations=node.attrs["dilation"],
        pads=before + after,
        group=node.attrs["groups"],
    )
    return writer.op("Transpose", result, perm=[0, *range(2, last + 1), 1])


# An entry takes the writer, the node and the names of its operands.
TRANSLATIONS: dict[str, Callable[..., str]] = {
    **{op: _same_as(op.capitalize()) for op in ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "erf")},
    "maximum": _same_as("Max"),
    "minimum": _same_as("Min"),
    "matmul": _same_as("MatMul"),
    "reshape": lambda writer, node, x: writer.op("Reshape", x, writer.integers(*node.shape)),
    "expand": lambda writer, node, x: writer.op("Expand", x, writer.integers(*node.shape)),
    "permute": lambda writer, node, x: writer.op("Transpose", x, perm=node.attrs["axes"]),
    "concat": lambda writer, node, *parts: writer.op("Concat", *parts, axis=node.attrs["axis"]),
    "softmax": lambda writer, node, x: writer.op("LogSoftmax" if node.attrs["log"] else "Softmax", x, axis=-1),
    "slice": _slice,
    "conv": _conv,
}


def to_onnx(graph: Graph) -> onnx.ModelProto:
    writer = Writer()
    names = {node: writer.name() for node in graph.inputs}
    for node in graph.nodes:
        if isinstance(node, Constant):
            names[node] = writer.constant(node.value)
        elif node.op != "input":
            names[node] = TRANSLATIONS[node.op](writer, node, *(names[operand] for operand in node.inputs))

    def declared(name: str, node: Node) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), node.shape)

    inputs = [declared(names[node], node) for node in graph.inputs]
    # An output may be an input, a constant or another output, and each must come back as an array of its own.
    outputs = [declared(writer.op("Identity", names[node]), node) for node in graph.outputs]
    return helper.make_model(
        helper.make_graph(writer.nodes, "devfw", inputs, outputs, writer.constants),
        opset_imports=[helper.make_opsetid("", _ONNX_OPSET)],
        ir_version=_ONNX_IR_VERSION,
    )
