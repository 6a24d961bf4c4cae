"""Turning the nodes of a functional torch.fx graph into calls."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from devfw.errors import Unsupported
from devfw.ir import dtypes
from devfw.lowering.aten.generator import KEYED, KEYS
from devfw.lowering.aten.indexing import without_masks
from devfw.lowering.deferred import WHILE
from devfw.lowering.pairs import NUMBER, ON_COMPLEX, PART_TYPES
from devfw.lowering.table import RANDOM, TABLE
from devfw.program import Argument, Block, WeightRef
from devfw.program.builder import Builder
from devfw.pytorch import private
from devfw.pytorch.functional import (
    bound_arguments,
    inlined_body,
    is_check,
    named_arguments,
    storage_of,
    table_name,
    tensors_of,
)
from devfw.pytorch.private import pytree
from devfw.pytorch.values import numpy_type

ROOT = "_devfw_root"  # The attribute under which the module being exported holds the user's.

_SYMPY_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Mul", "Mod", "Max", "Min", "Pow", "FloorDiv", "Abs")},
    "PythonMod": "mod",
    "CleanDiv": "floordiv",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "ToFloat": "float",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "RoundToInt": "round",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "Equality": "eq",
    "Unequality": "ne",
    "And": "and_",
    "Or": "or_",
    "Not": "not_",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
}
_LAYOUT_QUERIES = ("aten.sym_stride.", "aten.sym_storage_offset.", "aten.sym_is_contiguous.")
_STRIDED_VIEWS = ("aten.as_strided.default", "aten.as_strided_scatter.default")


def draws_random_numbers(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    named = named_arguments(node)
    active = named.get("train", named.get("training")) is not False
    return active and named.get("dropout_p", named.get("dropout", named.get("p") if "train" in named else 1)) != 0


def _mask_ranks(node: torch.fx.Node) -> list[int]:
    """For each index of an op that must count the true elements of a mask, how many axes it masks."""
    if not str(node.target).startswith(("aten.index.", "aten.index_put.")):
        return []
    indices = [None if index is None else index.meta["val"] for index in node.args[1]]
    if "index_put" in str(node.target) and sum(index is not None for index in indices) == 1:
        return []
    return [index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else 0 for index in indices]


def _is_false_bound(node: torch.fx.Node) -> bool:
    """Export bounds the length of `masked_select` by that of its input, although the mask may broadcast it."""
    chain = ("aten._assert_scalar.default", str(operator.le), "aten.sym_size.int")
    for target in chain:
        if str(node.target) != target or not node.all_input_nodes:
            return False
        node = node.all_input_nodes[0]
    return node.target is torch.ops.aten.masked_select.default


def _host_cause(node: torch.fx.Node) -> str | None:
    tensors = [tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part)]
    foreign = {numpy_type(x.dtype) for x in tensors} - dtypes.ALL
    if foreign or any(isinstance(x, complex) for x in pytree.tree_leaves(node.args)):
        return None if foreign <= PART_TYPES.keys() and table_name(node.target) in ON_COMPLEX else "type"
    if draws_random_numbers(node):
        return "random"
    return "data-dependent" if node.meta.get("unbacked_bindings") and str(node.target) not in TABLE else None


def _label(node: torch.fx.Node) -> str:
    """The path of the innermost module, and the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].removeprefix(ROOT).lstrip(".") if paths else ""
    return f"{path}: {node.name}" if path else str(node.name)


class CallWriter(Builder):
    """Writes the calls of one method, numbered after its `inputs`.

    `symbols` gives the value of each symbolic size. `constants` collects the tensors that a graph holds itself.
    """

    def __init__(self, inputs: int, constants: dict[str, torch.Tensor]) -> None:
        super().__init__(inputs)
        self.symbols: dict[sympy.Symbol, Argument] = {}
        self._constants = constants
        self._draws: dict[Argument, Iterator[int]] = defaultdict(itertools.count)  # From each generator.
        self._values: dict[torch.fx.Node, Any] = {}

    def require(self, condition: Argument, message: str) -> None:
        self.call_for(0, "aten._assert_scalar.default", condition, message)

    def size(self, value: Any) -> Argument:
        """A number, or the calls that work out a symbolic one from the sizes of the inputs."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = value.node.expr
        if not isinstance(value, sympy.Basic):
            return value  # type: ignore[no-any-return]
        if value in self.symbols:
            return self.symbols[value]
        if value.is_Number or value in (sympy.true, sympy.false):
            return int(value) if value.is_Integer else float(value) if value.is_Number else bool(value)
        if type(value).__name__ not in _SYMPY_OPERATORS:
            raise Unsupported(f"devfw cannot work out the size {value} from the sizes of the inputs")
        apply = functools.partial(self.call, f"operator.{_SYMPY_OPERATORS[type(value).__name__]}")
        operands = [self.size(operand) for operand in value.args]
        return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)

    def write(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Argument]:
        """Write a graph, given the value of each placeholder, and return its flat results."""
        self._values.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function" and not is_check(node.target) and not _is_false_bound(node):
                self._values[node] = self._node(node)
        return [self._argument(result) for result in pytree.tree_leaves(module.graph.output_node().args)]

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        name = f"constant {len(self._constants)}"
        self._constants[name] = value
        return WeightRef(name)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.fx.Node):
            return self._values.get(value)
        if isinstance(value, list | tuple):
            return tuple(map(self._argument, value))
        if isinstance(value, torch.dtype):
            return numpy_type(value)
        if isinstance(value, torch.device | torch.layout | torch.memory_format | torch.Generator):
            return None
        if isinstance(value, complex):
            return self.call(NUMBER, value.real, value.imag)
        return self.size(value)

    def _node(self, node: torch.fx.Node) -> Any:
        name = getattr(node.target, "__name__", "")
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if isinstance(node.target, private.OpOverload):
            return self._op(node)
        if isinstance(node.target, private.HigherOrderOperator):
            if block := inlined_body(node):
                return self.write(block[0], self._argument(block[1]))
            if name == "cond":
                return self._cond(node)
            if name == "while_loop":
                return self._while_loop(node)
            if name == "scan":
                return self._scan(node, *self._argument(node.args))
            if name == "map_impl":
                body, rows, captured = self._argument(node.args)
                return self._scan(node, body, (), rows, captured)
            if name == "with_effects":
                return self._op_with_effects(node)
            if name == "auto_functionalized":
                return self._changing_custom_op(node)
        elif (op := f"operator.{name.removeprefix('_').removeprefix('sym_')}") in TABLE:
            return self.call(op, *self._argument(node.args))
        elif f"{op}_" in TABLE:
            return self.call(f"{op}_", *self._argument(node.args))
        elif name == "sym_sum":
            terms = self._argument(pytree.tree_leaves(node.args))
            return functools.reduce(functools.partial(self.call, "operator.add"), terms)
        raise Unsupported(f"devfw cannot run {name or node.target} ({_label(node)}): write that part with plain ops")

    def _call_like(self, op: str, args: Sequence[Argument], node: torch.fx.Node) -> Any:
        """A call whose results nest as the node's do."""
        leaves, structure = pytree.tree_flatten(node.meta.get("val"))
        if op == "aten._assert_scalar.default":
            return self.call_for(0, op, *args, label=_label(node))
        return pytree.tree_unflatten(self.call_for(len(leaves), op, *args, label=_label(node)), structure)

    def _op(self, node: torch.fx.Node) -> Any:
        op, named = table_name(node.target), named_arguments(node)
        if op.startswith(_LAYOUT_QUERIES):
            # Export asserts bounds on an offset that depends on data. Here, no tensor has an offset.
            only_bounded = all(user.target in (operator.ge, operator.le) for user in node.users)
            return 0 if only_bounded and free_unbacked_symbols(node.meta["val"]) else self.size(node.meta["val"])
        outputs = tensors_of(node)
        if "pin_memory" in named and "dtype" in named and len(outputs) == 1:
            named["dtype"] = outputs[0].dtype  # A factory's default is torch's default type at the time of export.
        args: list[Any] = [None if name == "generator" else self._argument(value) for name, value in named.items()]
        if cause := _host_cause(node):
            op = f"{cause}:{op}"
            if op in RANDOM and (key := self._argument(named.get("generator"))):
                op, args = KEYED + op, [self.call(KEYS, key, next(self._draws[key])), *args]
        elif any(ranks := _mask_ranks(node)):  # Known beforehand, the counts of many masks are read in one go.
            with self.labelled(_label(node)):
                return without_masks(ranks, self, op, *args)[0]
        elif op in _STRIDED_VIEWS:
            return self._strided(op, args, node)
        result = self._call_like(op, args, node)
        if private.schema(node.target).is_mutable:
            return self.call("aten.to.dtype", result, numpy_type(outputs[0].dtype), False, False, None)
        return result

    def _strided(self, op: str, args: list[Argument], node: torch.fx.Node) -> Argument:
        """Strides count in the storage under a tensor, so these ops get the tensor that fills it, in memory order."""
        given = base = node.args[0]
        storage = storage_of(given.meta["val"])
        while base.all_input_nodes and storage in map(storage_of, tensors_of(base.all_input_nodes[0])):
            base = base.all_input_nodes[0]
        tensor = base.meta["val"]
        if not private.is_dense(tensor):
            raise Unsupported(f"{op} ({_label(node)}) reads memory between the elements of its input")
        order = [int(axis) for axis in tensor.dim_order()]
        stored = self.call("aten.permute.default", self._values[base], tuple(order))
        offset = self.size(given.meta["val"].storage_offset()) if args[-1] is None else args[-1]
        offset = self.call("operator.sub", offset, self.size(tensor.storage_offset()))
        result = self.call(op, stored, *args[1:-1], offset, label=_label(node))
        if "scatter" not in op:
            return result
        if base is given:
            return self.call("aten.permute.default", result, tuple(map(order.index, range(tensor.ndim))))
        view = given.meta["val"]
        layout = self._argument((tuple(view.shape), view.stride(), view.storage_offset() - tensor.storage_offset()))
        return self.call("aten.as_strided.default", result, *layout)

    def _block(self, graph: torch.fx.GraphModule, parameters: int, captured: Sequence[Any]) -> Block:
        return self.body(parameters, lambda given: self.write(graph, (*given, *captured)))

    def _cond(self, node: torch.fx.Node) -> Any:
        predicate, *branches, operands = self._argument(node.args)
        blocks = [self._block(branch, 0, operands) for branch in branches]
        return self._call_like("higher_order.cond", (predicate, *blocks), node)

    def _while_loop(self, node: torch.fx.Node) -> Any:
        """A turn ends by testing the condition for the next, so that the two share a graph."""
        test, body, first, captured = self._argument(node.args)

        def turn(given: Sequence[Argument]) -> list[Argument]:
            carried = self.write(body, (*given, *captured))
            return [*self.write(test, (*carried, *captured)), *carried]

        (condition,) = self.write(test, (*first, *captured))
        return self._call_like(WHILE, (condition, first, self.body(len(first), turn)), node)

    def _scan(self, node: torch.fx.Node, body: Any, first: Any, sequences: Any, captured: Any) -> Any:
        block = self._block(body, len(first) + len(sequences), captured)
        return self._call_like("higher_order.scan", (first, sequences, block), node)

    def _op_with_effects(self, node: torch.fx.Node) -> Any:
        """An op such as the check after a matrix inversion. Calls in torch keep their order, so no token is needed."""
        _token, op, *args = node.args
        given = self._argument(list(bound_arguments(op, args, node.kwargs).values()))
        return None, *(self.call_for(len(private.schema(op).returns), str(op), *given, label=_label(node)) or [None])

    def _changing_custom_op(self, node: torch.fx.Node) -> Any:
        (op,) = node.args
        args = list(bound_arguments(op, (), node.kwargs).values())
        return self._call_like(str(op), self._argument(args), node)
