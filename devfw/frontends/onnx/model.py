"""From the bytes of a file to a Program of one method."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.onnx import control, rewrites, sequences
from devfw.frontends.onnx.graph import DAMAGE, Context, Translator, every_node, function_key, text, versions
from devfw.frontends.onnx.tensors import Tensors, dtype_of, type_name
from devfw.ir.dtypes import FLOAT32
from devfw.program import Dim, Method, Program, Ref, Spec, Tree, WeightRef, walk
from devfw.program.limits import MAX_CALLS, check_nesting, tensor_bytes
from devfw.program.loose import ANY_SHAPE, UNNAMED, loose

_RULES = {**rewrites.RULES, **control.RULES, **sequences.RULES}
_DAMAGED = "it is damaged, cut short (truncated) or no ONNX model"
# What an open size is likely to be, by its name. It gives `strict` a shape to try, and the commands random inputs.
_GUESSES = {r"batch|^n$|^b$": 1, r"channel": 3, r"height|width|^h$|^w$": 224, r"past(?!.*\+)": 0, r"sample": 16000}


def parsed(content: memoryview) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError as error:
        raise ProgramError(f"{_DAMAGED}. Copy or download it again") from error
    if not model.opset_import or not model.graph.output:
        raise ProgramError(f"{_DAMAGED}: it has no {'opset' if model.graph.output else 'graph with outputs'}")
    return model


def read(path: Path | None, content: memoryview) -> Program:
    try:
        return _program(parsed(content), Tensors(path, len(content)))
    except DAMAGE as error:
        raise ProgramError(f"{_DAMAGED}: {error}") from error


def _program(model: onnx.ModelProto, tensors: Tensors) -> Program:
    graph, opsets = model.graph, versions(model.opset_import)
    if opsets.get("", 0) > (known := onnx.defs.onnx_opset_version()):
        raise Unsupported(f"it is of opset {opsets['']}, and the package onnx here knows up to {known}. Upgrade that")
    functions = {function_key(one.domain, one.name, one.overload): one for one in model.functions}
    _check_size(graph, functions)
    stored = {tensor.name for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}
    given = [value for value in graph.input if value.name not in stored]
    if len({text(value.name) for value in given}) < len(given):
        raise ProgramError("two of its inputs have one name")
    translator = Translator(tensors, functions, _RULES, len(given))
    inputs = tuple(_spec(translator, value, 0) for value in given)
    translator.has_open_length = any(isinstance(x, Dim) and x.example != 1 for spec in inputs for x in spec.shape)
    values = translator.graph(graph, Context(opsets), [Ref(position) for position in range(len(given))], given)
    results = tuple(map(translator.tensor, values))
    outputs = tuple(
        _spec(translator, value, translator.types.get(result, onnx.TensorProto.FLOAT))
        for value, result in zip(graph.output, results, strict=True)
    )
    if translator.missing:
        raise Unsupported(f"it needs what devfw lacks: {'; '.join(sorted(translator.missing))}")
    leaves = (Tree("leaf"),) * len(outputs)
    parameters = Tree("dict", (Tree("leaf"),) * len(inputs), tuple(spec.name for spec in inputs))
    calls = walk.without_dead_calls(translator.builder.calls, results)
    returns = leaves[0] if len(leaves) == 1 else Tree("tuple", leaves)
    method = Method("forward", inputs, outputs, parameters, returns, calls, results)
    used = {leaf.name for leaf in walk.leaves(walk.body(method)) if isinstance(leaf, WeightRef)}
    return Program({"forward": method}, {name: array for name, array in translator.weights.items() if name in used})


def _check_size(graph: onnx.GraphProto, functions: dict[str, onnx.FunctionProto]) -> None:
    """A few functions that each call the next many times would stand for billions of nodes."""

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth, "functions")
        keys = (function_key(node.domain, node.op_type, node.overload) for node in every_node(nodes))
        return sum(1 + size_of_function(key, depth + 1) if key in functions else 1 for key in keys)

    @functools.cache
    def size_of_function(key: str, depth: int) -> int:
        return size(functions[key].node, depth)

    if size(graph.node, 0) > MAX_CALLS:
        raise ProgramError(f"it is over the limit of {MAX_CALLS:,} calls")


def _spec(translator: Translator, value: onnx.ValueInfoProto, found_type: int) -> Spec:
    name, declared = text(value.name), value.type.tensor_type
    code, kind = declared.elem_type or found_type, value.type.WhichOneof("value") or "tensor_type"
    dtype = FLOAT32
    if kind != "tensor_type":
        translator.missing.add(f"a {kind.removesuffix('_type')} as an input or an output ({name})")
    else:
        try:
            dtype = dtype_of(code)
        except Unsupported:
            translator.missing.add(f"the type {type_name(code).lower()} in an input or an output")
    sizes = declared.shape.dim
    shape = tuple(_size(size, axis, len(sizes)) for axis, size in enumerate(sizes))
    tensor_bytes([size.example if isinstance(size, Dim) else size for size in shape], dtype)
    return Spec(name, dtype, shape if declared.HasField("shape") else ANY_SHAPE)


def _size(size: onnx.TensorShapeProto.Dimension, axis: int, rank: int) -> int | Dim:
    if size.HasField("dim_value") and size.dim_value >= 0:
        return int(size.dim_value)
    name = text(size.dim_param)
    by_place = 1 if axis == 0 or rank > 5 else 64 if rank == 4 else 16
    guess = next((guess for pattern, guess in _GUESSES.items() if re.search(pattern, name.lower())), by_place)
    return loose(name or UNNAMED, min(guess, 64) if rank > 2 and guess > 224 else guess)
