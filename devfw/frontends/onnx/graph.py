"""Turning nodes into calls. Ranks and sizes are left to the lowerings, so only types are followed here."""

from __future__ import annotations

import contextlib
import graphlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.onnx import schemas
from devfw.frontends.onnx.tensors import Tensors, dtype_of
from devfw.ir.dtypes import Array
from devfw.lowering.onnx.entry import MICROSOFT, OPERATORS
from devfw.program import Argument, Ref, WeightRef, walk
from devfw.program.builder import Builder
from devfw.program.limits import MAX_CALLS, check_nesting

DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)  # What a senseless file causes.
_SHARED_ELEMENTS = 4  # Exporters write a constant anew for each use. Those up to this size become one weight.
_OFF = (0, "", "NONE")

Value: TypeAlias = Any  # An argument of a call, or `Items`.


@dataclass(frozen=True)
class Items:
    """A sequence of tensors. It exists only here: `sequences.py` has the ops that make one and take it apart."""

    parts: tuple[Value, ...]


def text(name: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def function_key(domain: str, name: str, overload: str = "") -> str:
    return ".".join(filter(None, (_domain(domain), text(name), text(overload))))


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def every_node(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from every_node(graph.node)


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in _subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(value.name for value in (*graph.input, *graph.initializer))
        names = [*(name for inner in graph.node for name in _read_by(inner)), *(value.name for value in graph.output)]
        yield from (name for name in names if name not in own)


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The format demands an order in which values come before their uses, but optimisers break it."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    if len(makers) < sum(bool(name) for node in nodes for name in node.output):
        raise ProgramError("two nodes give values of one name")
    needs = {index: [makers[name] for name in _read_by(node) if name in makers] for index, node in enumerate(nodes)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ProgramError("its nodes depend on each other in a cycle") from None


@dataclass(frozen=True)
class Context:
    """What the nodes of one graph or function see. `attributes` are those of the call of that function."""

    opsets: Mapping[str, int]
    names: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


@dataclass
class Use:
    """One node, as a rule sees it. `inputs` has None for one that is left out, and types are ONNX's numbers."""

    translator: Translator
    context: Context
    name: str
    opset: int
    inputs: list[Value]
    attributes: dict[str, Any]
    outputs: int

    def input(self, position: int) -> Value:
        return self.inputs[position] if position < len(self.inputs) else None

    def call(self, op: str, *args: Value) -> Ref:
        return self.translator.builder.call(op, *map(self.translator.tensor, args))

    def entry(self, name: str, *inputs: Value, **attributes: Argument) -> Ref:
        """A call of another operator of the table."""
        return self.call(f"onnx.{name}", *inputs, tuple(attributes.items()))


Rule: TypeAlias = Callable[[Use], Sequence[Value]]


class Translator:
    """`missing` collects all that devfw lacks, so that one message can name it."""

    def __init__(
        self, tensors: Tensors, functions: Mapping[str, FunctionProto], rules: Mapping[str, Rule], inputs: int
    ) -> None:
        self.builder = Builder(inputs)
        self.weights: dict[str, Array] = {}
        self.types: dict[Value, int] = {}
        self.floats: dict[Value, Ref] = {}  # For some integers, a cheaper way to their float32 than a cast.
        self.missing: set[str] = set()
        self.has_open_length = False  # Whether the inputs leave a size open that is not their batch.
        self._tensors, self._functions, self._rules = tensors, functions, rules
        self._count = 0

    def constant(self, array: Array, name: str = "constant", code: int = 0) -> WeightRef:
        code = code or onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        if array.size <= _SHARED_ELEMENTS:
            name = f"{onnx.TensorProto.DataType.Name(code).lower()}{list(array.shape)} {array.tobytes().hex()}"
        else:
            name = name.replace(" ", "_")  # So that it is none of those.
            while name in self.weights:
                name += f"#{len(self.weights)}"
        self.weights[name], self.types[WeightRef(name)] = array, code
        return WeightRef(name)

    def share_types(self, values: Sequence[Value], sources: Sequence[Value]) -> None:
        self.types.update(
            {new: self.types[old] for new, old in zip(values, sources, strict=False) if old in self.types}
        )

    def known(self, value: Value) -> Any:
        """The number in a constant of one element, or else None."""
        array = self.weights[value.name] if isinstance(value, WeightRef) else None
        return array.item() if array is not None and array.size == 1 else None

    def tensor(self, value: Value) -> Argument:
        if isinstance(value, Items):
            self.missing.add("a sequence that leaves its graph, or goes to an op that does not take it apart")
            return self.builder.new_value()
        argument: Argument = value
        return argument

    def graph(
        self, graph: GraphProto, outer: Context, given: Sequence[Value], inputs: Sequence[ValueInfoProto] | None = None
    ) -> list[Value]:
        """Write the calls of a graph on the values `given` for its inputs, and give its outputs."""
        context = Context(outer.opsets, outer.names.new_child(), outer.attributes, outer.depth + 1)
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
            context.names[name] = self._weight(tensor, text(name))
        for declared, value in zip(graph.input if inputs is None else inputs, given, strict=True):
            context.names[declared.name] = value
            if code := declared.type.tensor_type.elem_type:
                self.types.setdefault(value, code)
        declared_types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
        return self._nodes(graph.node, context, [value.name for value in graph.output], declared_types)

    def _weight(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> Value:
        try:
            if isinstance(tensor, onnx.TensorProto):
                return self.constant(self._tensors.dense(tensor), name, tensor.data_type)
            return self.constant(self._tensors.sparse(tensor), name, tensor.values.data_type)
        except Unsupported as error:
            self.missing.add(str(error))
            return self.builder.new_value()

    def _nodes(
        self, nodes: Sequence[NodeProto], context: Context, outputs: Iterable[str], types: Mapping[str, int]
    ) -> list[Value]:
        check_nesting(context.depth, "graphs and functions")
        for node in _in_order(nodes):
            self._count += 1
            if self._count > MAX_CALLS:
                raise ProgramError(f"it is over the limit of {MAX_CALLS:,} calls")
            with self._at(node):
                values = self._node(node, context)
            for name, value in zip(node.output, values, strict=False):
                context.names[name] = value
                if code := types.get(name):
                    self.types.setdefault(value, code)
        return [_look_up(context, name) for name in outputs]

    @contextlib.contextmanager
    def _at(self, node: NodeProto) -> Iterator[None]:
        try:
            with self.builder.labelled(text(node.name) or self.builder.label):
                yield
        except DAMAGE as error:
            named = f" {text(node.name)!r}" if node.name else ""
            raise ProgramError(f"the {text(node.op_type)} node{named} is malformed: {error}") from error

    def _node(self, node: NodeProto, context: Context) -> Sequence[Value]:
        name, opset = function_key(node.domain, node.op_type), context.opsets.get(_domain(node.domain), 1)
        inputs = [_look_up(context, one) if one else None for one in node.input]
        outputs = max((count for count, one in enumerate(node.output, 1) if one), default=0)
        protos = {
            text(one.name): context.attributes[one.ref_attr_name] if one.ref_attr_name else one
            for one in node.attribute
            if not one.ref_attr_name or one.ref_attr_name in context.attributes
        }
        if function := self._functions.get(function_key(node.domain, node.op_type, node.overload)):
            defaults = {one.name: one for one in function.attribute_proto}
            return self._inlined(function, inputs, defaults | protos, context)
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            schema = schemas.checked(text(node.op_type), _domain(node.domain), opset, inputs, protos, len(node.output))
            if name in self._rules or name in OPERATORS:
                attributes = {key: self._attribute(one, node) for key, one in protos.items()}
                use = Use(self, context, name, opset, inputs, attributes, outputs)
                values = self._rules.get(name, entered)(use)
            else:
                types = [self.types.get(value, 0) if value is not None else None for value in inputs]
                body = schemas.body(schema, name, protos, types, node.output)
                values = self._inlined(body, inputs, schemas.defaults(schema) | protos, context)
        except Unsupported as error:
            self.missing.add(str(error))
            return [self.builder.new_value() for _ in node.output]
        if len(values) < outputs:
            raise ValueError(f"it has {outputs} outputs")
        codes = schemas.output_types(schema, name, protos, [self.types.get(value, 0) for value in inputs], outputs)
        for value, code in zip(values, codes, strict=False):
            if code:
                self.types.setdefault(value, code)
        return values

    def _inlined(
        self, function: FunctionProto, inputs: Sequence[Value], attributes: Mapping[str, AttributeProto], outer: Context
    ) -> list[Value]:
        names = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        context = Context(
            {**outer.opsets, **versions(function.opset_import)}, ChainMap(names), attributes, outer.depth + 1
        )
        made = {name for node in function.node for name in node.output} | names.keys()
        return self._nodes(function.node, context, [name for name in function.output if name in made], {})

    def _attribute(self, attribute: AttributeProto, node: NodeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._weight(value, text(node.output[0]))
        if isinstance(value, list):
            return tuple(text(item) if isinstance(item, bytes) else item for item in value)
        return text(value) if isinstance(value, bytes) else value


def _look_up(context: Context, name: str) -> Value:
    if name not in context.names:
        raise ProgramError(f"it uses the value {name!r}, which nothing defines")
    return context.names[name]


def entered(use: Use, **more: Argument) -> Sequence[Ref]:
    """The call of the table's entry for the node itself, with `more` attributes."""
    operator, translator = OPERATORS[use.name], use.translator
    attributes = {key: value for key, value in use.attributes.items() if key not in operator.ignores}
    if use.name.startswith(MICROSOFT):  # ONNX Runtime writes out the options that are off, and keeps adding more.
        attributes = {key: value for key, value in attributes.items() if key in operator.takes or value not in _OFF}
    if unknown := sorted(attributes.keys() - operator.takes):
        raise Unsupported(f"{use.name} with the attribute {', '.join(unknown)}")
    if not all(
        isinstance(leaf, int | float | str | WeightRef | Ref) for leaf in walk.leaves(tuple(attributes.values()))
    ):
        raise ValueError("an attribute is of the wrong type")
    attributes = {
        key: dtype_of(value) if key in schemas.TYPE_ATTRIBUTES else value
        for key, value in attributes.items()
        if value or key not in schemas.TYPE_ATTRIBUTES
    }
    given = {key: value for key, value in (("outputs", use.outputs), ("opset", use.opset)) if key in operator.takes}
    attributes = given | attributes | more
    if len(use.inputs) > operator.most_inputs:
        raise Unsupported(f"{use.name} with {len(use.inputs)} inputs")
    operator.signature.bind(*use.inputs, **attributes)
    inputs = map(translator.tensor, use.inputs)
    return translator.builder.call_for(use.outputs, f"onnx.{use.name}", *inputs, tuple(attributes.items()))
