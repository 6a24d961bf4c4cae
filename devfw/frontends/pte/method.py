"""Lifting one execution plan of a .pte into a Method."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte import kernels, names, scalars
from devfw.frontends.pte.builder import Builder, Weights
from devfw.frontends.pte.container import Container
from devfw.frontends.pte.frame import Frame
from devfw.frontends.pte.instructions import COPY, COPY_ROW, DELEGATE, JUMP, KERNEL, MOVE, Instruction, Loop, find_loops
from devfw.frontends.pte.memory import State
from devfw.frontends.pte.values import Indices, Tensor, Value, read_values
from devfw.frontends.pte.vulkan import VulkanGraph
from devfw.frontends.pte.xnnpack import XnnpackGraph
from devfw.ir import Node, dtypes
from devfw.lowering import pairs
from devfw.lowering.deferred import ITEM
from devfw.program import Argument, Block, Dim, Method, Ref, Spec, Tree, walk
from devfw.program.binary import Table, item
from devfw.program.limits import check_nesting

_SCALAR_TYPES = {bool: dtypes.BOOL, int: dtypes.INT64, float: dtypes.FLOAT64}

# Operators that are not out-variants, and that `_lift_kernel` knows by name.
_SIZE = "aten.sym_size.int"
_VIEW = "executorch_prim.et_view.default"
_ON_SIZES = {f"executorch_prim.{name}.Scalar": name for name in scalars.ON_SIZES}


class Delegate(Protocol):
    def missing(self) -> set[str]:
        """The operators of the graph that devfw lacks."""

    def lift(self, builder: Builder, frame: Frame, args: Sequence[int]) -> None:
        """Lift one call of the graph. `args` are the indices of its inputs and then of its outputs."""


_DELEGATES: dict[str, type[XnnpackGraph | VulkanGraph]] = {"XnnpackBackend": XnnpackGraph, "VulkanBackend": VulkanGraph}


class Plan:
    """One method as the file has it."""

    def __init__(self, table: Table, container: Container, graphs: dict[Hashable, Delegate]) -> None:
        """`graphs` keeps those read so far: equal layers, of any method, share one."""
        self.name = table.text(0)
        self.table, self.container = table, container
        self.operators = [f"{entry.text(0)}.{entry.text(1)}".removesuffix(".") for entry in table.tables(6)]
        self.delegates: list[Delegate] = []
        self.foreign_delegates: set[str] = set()
        for entry in table.tables(7):
            if graph := _DELEGATES.get(entry.text(0)):
                reference = entry.table(1)
                inline, index = reference.integer(0, "b") == 0, reference.integer(1, "I")
                if (key := (entry.text(0), inline, index)) not in graphs:
                    graphs[key] = graph(container.delegate(index, graph.MAGIC, inline=inline))
                self.delegates.append(graphs[key])
            else:
                self.foreign_delegates.add(entry.text(0))

    def missing(self) -> set[str]:
        """The operators that devfw lacks, as the file names them."""
        special = {_SIZE, ITEM, _VIEW, COPY_ROW, *_ON_SIZES, *kernels.CACHE_UPDATES, kernels.CACHED_ATTENTION}
        unknown = {name for name in self.operators if not kernels.is_known(names.functional(name))}
        portable = {name for name in unknown if names.functional(name) not in special}
        return portable.union(*(delegate.missing() for delegate in set(self.delegates)))

    def lift(self, weights: Weights, state: State) -> Method:
        return _Lifter(self, weights, state).method()


class _Lifter:
    def __init__(self, plan: Plan, weights: Weights, state: State) -> None:
        self._plan = plan
        self._builder = Builder(weights)
        self._frame = Frame(plan.name, read_values(plan.table), plan.container, state, self._builder)
        self._code = [Instruction.read(entry) for chain in plan.table.tables(5) for entry in chain.tables(2)]
        self._loops = find_loops(self._code, plan.operators)
        self._varies = False  # Whether any size can differ between calls.

    def method(self) -> Method:
        inputs, parameters = self._inputs()
        self._varies = any(spec.scalar or Dim in map(type, spec.shape) for spec in inputs)
        self._run(0, len(self._code), depth=0)
        self._builder.label = "the outputs"
        outputs, results, returns = self._outputs()
        updates = self._frame.memory.updates()
        return Method(
            name=self._plan.name,
            inputs=inputs,
            outputs=outputs,
            parameters=parameters,
            returns=returns,
            calls=tuple(self._builder.calls),
            results=results,
            updates=updates,
            devices=self._frame.memory.devices,
        )

    def _inputs(self) -> tuple[tuple[Spec, ...], Tree]:
        used = {index for instruction in self._code for index in instruction.args}
        used.update(instruction.first for instruction in self._code if instruction.kind in (MOVE, JUMP))
        used.update(index for value in self._frame.values if isinstance(value, Indices) for index in value.items)
        specs, children = [], {}
        for position, index in enumerate(self._plan.table.numbers(3, "i")):
            name, value = f"in{position}", self._frame.declared(index)
            children[name] = Tree("leaf")
            if isinstance(value, Tensor):
                specs.append(_tensor_spec(name, value))
                self._frame.memory.write(value, self._builder.input(pairs.placeholder(value.sizes, value.dtype)))
            elif isinstance(value, int | float) and index in used:
                specs.append(Spec(name, _SCALAR_TYPES[type(value)], (), scalar=True))
                self._frame.write(index, self._builder.input(value))
            else:  # The exporter has built this value into the instructions.
                children[name] = _constant(value)
        return tuple(specs), Tree("dict", tuple(children.values()), tuple(children))

    def _outputs(self) -> tuple[tuple[Spec, ...], tuple[Argument, ...], Tree]:
        specs, results, children = [], [], []
        for position, index in enumerate(self._plan.table.numbers(4, "i")):
            name, declared, result = f"out{position}", self._frame.declared(index), self._frame.read(index)
            example = self._builder.example(result)
            if isinstance(declared, Tensor):
                specs.append(_tensor_spec(name, declared))
            elif isinstance(example, Node | pairs.Complex):
                specs.append(Spec(name, example.dtype, ()))
            elif isinstance(result, Ref) and type(example) in _SCALAR_TYPES:
                specs.append(Spec(name, _SCALAR_TYPES[type(example)], (), scalar=True))
            else:
                children.append(_constant(result))
                continue
            results.append(result)
            children.append(Tree("leaf"))
        return tuple(specs), tuple(results), children[0] if len(children) == 1 else Tree("tuple", tuple(children))

    def _run(self, start: int, end: int, depth: int) -> None:
        position = start
        while position < end:
            instruction = self._code[position]
            self._builder.start(f"instruction {position}")
            if loop := self._loops.get(position):
                self._lift_loop(loop, end, depth + 1)
                position = loop.end
                continue
            if instruction.kind == JUMP:
                position = self._jump(position, end, depth)
                continue
            if instruction.kind == KERNEL:
                self._lift_kernel(item(self._plan.operators, instruction.first, "operator"), instruction.args)
            elif instruction.kind == DELEGATE:
                delegate = item(self._plan.delegates, instruction.first, "delegate")
                delegate.lift(self._builder, self._frame, instruction.args)
            elif instruction.kind == MOVE:
                self._frame.write(instruction.second, self._frame.read(instruction.first))
            position += 1

    def _jump(self, position: int, end: int, depth: int) -> int:
        """Lift the jump at `position`, and say where to go on."""
        condition, target = self._frame.read(self._code[position].first), self._code[position].second
        if not position < target <= end:
            raise ProgramError(f"the file is damaged: instruction {position} jumps out of its block")
        if isinstance(condition, bool):
            return position + 1 if condition else target
        # The true branch ends by jumping over the false one.
        last = self._code[target - 1]
        if target - 1 <= position or last.kind != JUMP or self._frame.read(last.first) is not False:
            raise ProgramError(f"the file is damaged: the jump at instruction {position} is not part of a conditional")
        if not target <= last.second <= end:
            raise ProgramError(f"the file is damaged: instruction {target - 1} jumps out of its block")
        self._lift_conditional(condition, [(position + 1, target - 1), (target, last.second)], depth + 1)
        return last.second

    def _lift_conditional(self, condition: Argument, branches: Sequence[tuple[int, int]], depth: int) -> None:
        check_nesting(depth, "conditionals")
        label, frame, before = self._builder.label, self._frame, self._frame.snapshot()
        bodies, ends = [], []
        for start, end in branches:
            frame.restore(before)
            with self._builder.block() as calls:
                self._run(start, end, depth)
            bodies.append(calls)
            ends.append(frame.snapshot())
        outcomes = frame.differences(*ends)
        blocks = []
        for calls, snapshot in zip(bodies, ends, strict=True):
            frame.restore(snapshot)
            with self._builder.block() as reads:
                results = tuple(frame.read(index) for index in outcomes)
            blocks.append(Block((*calls, *reads), results))
        frame.restore(before)
        self._builder.label = label
        pairs = zip(*(self._builder.example(block.results) for block in blocks), strict=True)
        larger = [max(pair, key=lambda example: getattr(example, "size", 0)) for pair in pairs]
        chosen = self._builder.call_like(larger, "higher_order.cond", condition, *blocks)
        for index, result in zip(outcomes, chosen, strict=True):
            frame.write(index, result)

    def _lift_loop(self, loop: Loop, end: int, depth: int) -> None:
        check_nesting(depth, "loops")
        builder, frame, label = self._builder, self._frame, self._builder.label
        if loop.end > end:
            raise ProgramError(f"the file is damaged: instruction {loop.end - 1} jumps out of its block")
        first, sequences = (tuple(frame.read(index) for index, _ in pairs) for pairs in (loop.carried, loop.rows))
        given = [index for index, _ in loop.carried] + [row for _, row in loop.rows]
        examples = [*map(builder.node, first), *(frame.largest(row) for _, row in loop.rows)]
        before = frame.snapshot()
        with builder.block() as calls:
            for index, value in zip(given, builder.call_like(examples, walk.PARAMETERS), strict=True):
                frame.write(index, value)
            self._run(loop.body.start, loop.body.stop, depth)
            results = tuple(frame.read(index) for _, index in (*loop.carried, *loop.stacks))
        frame.restore(before)
        builder.label = label
        outcomes = [index for index, _ in (*loop.carried, *loop.stacks)]
        step = Block(tuple(calls), results)
        last = builder.call_like([*map(frame.largest, outcomes)], "higher_order.scan", first, sequences, step)
        for index, result in zip(outcomes, last, strict=True):
            frame.write(index, result)
        frame.write(loop.counter, frame.read(loop.length))

    def _lift_kernel(self, name: str, args: Sequence[int]) -> None:
        builder, frame, op = self._builder, self._frame, names.functional(name)
        if len(args) < 2:
            raise ProgramError(f"the file is damaged: {name} has too few arguments")
        if op in _ON_SIZES:
            frame.write(args[-1], scalars.compute(builder, _ON_SIZES[op], frame.read_all(args[:-1])))
        elif op == _SIZE:
            size = builder.call(op, *frame.read_all(args[:-1]))
            varies = (self._varies or builder.has_sizes_from_data) and frame.tensor(args[0]).dynamic
            frame.write(args[-1], size if varies else builder.example(size))
        elif op == ITEM:
            frame.write(args[-1], scalars.item(builder, frame.read(args[0])))
        elif op == _VIEW:
            view = frame.tensor(args[-1])
            (result,) = self._call("aten.view.default", args[:-1], args[-1:])
            frame.memory.add_view(view, frame.fitted(view, result))
        elif op in kernels.CACHE_UPDATES:
            frame.write(args[1], kernels.updated_cache(builder, *frame.read_all(args[:-2])))
        elif op == kernels.CACHED_ATTENTION:
            result, *caches = kernels.cached_attention(builder, frame.read_all(args[:-2]))
            for index, value in zip((args[3], args[4], args[-1]), (*caches, result), strict=True):
                frame.write(index, value)
        elif op == COPY and names.in_place(name):
            self._overwrite(args[0], frame.read(args[1]))
        elif names.in_place(name):
            (result,) = self._call(op, args[:-1], args[:1])
            frame.write(args[0], result)
            if args[-1] != args[0]:
                frame.write(args[-1], result)
        else:
            self._lift_out_variant(op, args)

    def _lift_out_variant(self, op: str, args: Sequence[int]) -> None:
        """The arguments are the op's own, then where its results go, and then those once more."""
        frame = self._frame
        last = frame.declared(args[-1])
        outs = last.items if isinstance(last, Indices) else args[-1:]
        # An op that returns a list takes one list for its results, and others take a tensor for each.
        count = 1 if frame.declared(args[-2]) == last else len(outs)
        results = self._call(op, args[: -1 - count], outs)
        for out, result in zip(outs, results, strict=False):
            frame.write(out, result)

    def _call(self, op: str, args: Sequence[int], outs: Sequence[int]) -> Sequence[Argument]:
        largest = [self._frame.largest(out) for out in outs]
        return kernels.lift(self._builder, op, self._frame.read_all(args), [x.dtype for x in largest], largest)

    def _overwrite(self, index: int, source: Argument) -> None:
        """The destination is not read: a loop copies its first value to memory that anything may have used before."""
        tensor = self._frame.tensor(index)
        self._frame.memory.claim_if_shared(tensor)
        if not tensor.dynamic and self._builder.node(source).shape != tensor.sizes:
            source = self._builder.call("aten.expand.default", source, tensor.sizes, False)
        self._frame.write(index, source)


def _tensor_spec(name: str, tensor: Tensor) -> Spec:
    """The file does not say which axes of a dynamic tensor vary, so any may."""
    shape = tuple(
        Dim(f"{name}_{axis}", size, 0, size if tensor.bounded else None) if tensor.dynamic and size > 1 else size
        for axis, size in enumerate(tensor.sizes)
    )
    return Spec(name, tensor.dtype, shape, tensor.device)


def _constant(value: Value | Argument) -> Tree:
    if not isinstance(value, bool | int | float | str | None):
        raise Unsupported("devfw cannot run a method with a list among its inputs or outputs")
    return Tree("constant", value=value)
