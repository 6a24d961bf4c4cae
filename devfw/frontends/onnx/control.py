"""If, Loop and Scan, as the table's conditionals and loops."""

from collections.abc import Sequence

import numpy as np
import onnx

from devfw.errors import Unsupported
from devfw.frontends.onnx import sequences
from devfw.frontends.onnx.graph import Items, Rule, Use, Value
from devfw.frontends.onnx.tensors import dtype_of
from devfw.ir.dtypes import FLOAT32, INT64
from devfw.lowering.deferred import WHILE
from devfw.program import Argument, Block, Call, Ref, walk

_SCAN, _COND = "higher_order.scan", "higher_order.cond"


def _outputs(use: Use, graph: onnx.GraphProto, given: Sequence[Value] = ()) -> list[Argument]:
    return list(map(use.translator.tensor, use.translator.graph(graph, use.context, given)))


def _if(use: Use) -> Sequence[Value]:
    translator, graphs = use.translator, [use.attributes[key] for key in ("then_branch", "else_branch")]
    if (known := translator.known(use.inputs[0])) is not None:
        return translator.graph(graphs[not known], use.context, ())
    blocks = [translator.builder.body(0, lambda _, graph=graph: _outputs(use, graph)) for graph in graphs]  # type: ignore[misc]
    if any(len(block.results) < use.outputs for block in blocks):
        raise ValueError("a branch has too few outputs")
    results = translator.builder.call_for(use.outputs, _COND, use.call("devfw.condition", use.inputs[0]), *blocks)
    translator.share_types(results, blocks[0].results)
    return results


def _block(parameters: Sequence[Ref], calls: Sequence[Call], results: Sequence[Argument]) -> Block:
    opening = Call(walk.PARAMETERS, (), tuple(ref.id for ref in parameters))
    return Block(walk.without_dead_calls([opening, *calls], tuple(results)), tuple(results))


class _Loop:
    """A loop's body, written once for whichever kind of loop it turns out to be.

    A sequence that each turn appends one tensor to is not carried: the tensors are further rows to stack.
    """

    def __init__(self, use: Use) -> None:
        self.use, self.builder = use, use.translator.builder
        translator, body = use.translator, use.attributes["body"]
        self.true = translator.constant(np.array(True))
        self.index = self.builder.new_value()
        given = [
            Items((sequences.EARLIER,)) if isinstance(x, Items) else self.builder.new_value() for x in use.inputs[2:]
        ]
        translator.share_types(given, use.inputs[2:])
        with self.builder.block() as self.calls:
            self.goes_on, *results = translator.graph(body, use.context, [self.index, self.true, *given])
        tensors = [at for at, value in enumerate(given) if isinstance(value, Ref)]
        self.first = [use.inputs[2 + at] for at in tensors]
        self.parameters = [value for value in given if isinstance(value, Ref)]
        self.next = [translator.tensor(results[at]) for at in tensors]
        appended = [sequences.appended(results[at]) for at, value in enumerate(given) if isinstance(value, Items)]
        self.rows = list(map(translator.tensor, [*appended, *results[len(given) :]]))
        declared = [onnx.TypeProto()] * len(appended) + [value.type for value in body.output[1 + len(given) :]]
        self.no_rows = list(map(self._empty, self.rows, declared))

    def _empty(self, row: Argument, declared: onnx.TypeProto) -> Argument:
        """What a loop of no turns gives."""
        code = self.use.translator.types.get(row)
        shape = [max(size.dim_value, 0) for size in declared.tensor_type.shape.dim]
        return self.use.call("aten.zeros.default", (0, *shape), dtype_of(code) if code else FLOAT32)

    def counted(self, count: Argument) -> Sequence[Ref]:
        """A scan over the numbers of the turns, which is unrolled as far as that pays."""
        use, total = self.use, len(self.first) + len(self.rows)
        zero, one = (use.translator.constant(np.array(number, INT64)) for number in (0, 1))
        block = _block([*self.parameters, self.index], self.calls, [*self.next, *self.rows])

        def turns(_: object) -> Sequence[Ref]:
            numbers = use.entry("Range", zero, count, one, like=one)
            return self.builder.call_for(total, _SCAN, tuple(self.first), (numbers,), block)

        if (use.translator.known(count) or 0) > 0:
            return turns(())
        has_turns = use.call("devfw.condition", use.call("aten.gt.Tensor", count, zero))
        return self.builder.call_for(
            total, _COND, has_turns, self.builder.body(0, turns), Block((), (*self.first, *self.no_rows))
        )

    def conditional(self, count: Argument, starts: Argument) -> Sequence[Ref]:
        use = self.use

        def allowed(condition: Argument, index: Argument) -> Argument:
            if count is None:
                return condition
            return use.call("aten.logical_and.default", condition, use.call("aten.lt.Tensor", index, count))

        stacks = [self.builder.new_value() for _ in self.rows]
        with self.builder.block() as ending:
            following = use.call("aten.add.Scalar", self.index, 1)
            grown = [use.call("devfw.appended", *pair) for pair in zip(stacks, self.rows, strict=True)]
            results = [allowed(self.goes_on, following), following, *self.next, *grown]
        block = _block([self.index, *self.parameters, *stacks], [*self.calls, *ending], results)
        zero = use.translator.constant(np.array(0, INT64))
        carried = (zero, *self.first, *self.no_rows)
        return self.builder.call_for(len(carried), WHILE, allowed(starts, zero), carried, block)[1:]


def _loop(use: Use) -> Sequence[Value]:
    loop, translator = _Loop(use), use.translator
    count, starts = translator.tensor(use.input(0)), translator.tensor(use.input(1)) or loop.true
    is_counted = count is not None and translator.known(starts) and translator.known(loop.goes_on)
    results = loop.counted(count) if is_counted else loop.conditional(count, starts)
    translator.share_types(results, loop.next + loop.rows)
    carried, stacks = iter(results[: len(loop.first)]), iter(results[len(loop.first) :])
    last = [sequences.extended(x, next(stacks)) if isinstance(x, Items) else next(carried) for x in use.inputs[2:]]
    return [*last, *stacks]


def _scanned(use: Use, inputs: Sequence[Value]) -> Sequence[Value]:
    builder, body = use.translator.builder, use.attributes["body"]
    carried = len(inputs) - use.attributes["num_scan_inputs"]
    if not 0 <= carried < len(inputs):
        raise ValueError("it scans no inputs, or more than it has")

    def setting(name: str, index: int) -> Argument:
        values: Sequence[int] = use.attributes.get(name, ())
        return values[index] if values else 0

    def flipped(x: Value, *names: str, index: int) -> Value:
        return use.call("aten.flip.default", x, (0,)) if any(setting(name, index) for name in names) else x

    rows = tuple(
        flipped(
            use.call("devfw.move_axis", x, setting("scan_input_axes", at), 0),
            "scan_input_directions",
            "directions",
            index=at,
        )
        for at, x in enumerate(inputs[carried:])
    )

    def turn(given: Sequence[Ref]) -> Sequence[Argument]:
        use.translator.share_types(given, inputs)
        return _outputs(use, body, given)

    first = tuple(map(use.translator.tensor, inputs[:carried]))
    results = builder.call_for(len(body.output), _SCAN, first, rows, builder.body(len(inputs), turn))
    stacks = [
        use.call("devfw.move_axis", flipped(x, "scan_output_directions", index=at), 0, setting("scan_output_axes", at))
        for at, x in enumerate(results[carried:])
    ]
    return [*results[:carried], *stacks]


def _scan(use: Use) -> Sequence[Value]:
    """In opset 8 all tensors have a batch axis before the others."""
    if use.opset > 8:
        return _scanned(use, use.inputs)
    if use.inputs[0] is not None:
        raise Unsupported("Scan of opset 8 with sequence_lens")
    builder, batches = use.translator.builder, tuple(map(use.translator.tensor, use.inputs[1:]))
    block = builder.body(len(batches), lambda given: _scanned(use, given))
    return builder.call_for(len(block.results), _SCAN, (), batches, block)


RULES: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan}
