"""Working out, once for each combination of shapes, what a call of an op records and what it gives.

torch's meta kernel checks the arguments and gives the results' strides. A trial of the lowering then shows at once, and
not when the tape runs, whether devfw takes the call.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devfw.errors import Error, Unsupported
from devfw.ir import Node, dtypes, ops
from devfw.lowering import pairs
from devfw.lowering.aten.generator import KEY_WORDS, KEYED, KEYS
from devfw.lowering.deferred import Deferred
from devfw.lowering.scope import Scope
from devfw.lowering.table import RANDOM
from devfw.program import Argument, Block, Ref, walk
from devfw.program.builder import Builder
from devfw.pytorch import private
from devfw.pytorch.device import schemas, views
from devfw.pytorch.device.queue import Queue
from devfw.pytorch.device.storage import Layout
from devfw.pytorch.device.tape import Form
from devfw.pytorch.functional import bound_arguments
from devfw.pytorch.values import numpy_type, torch_type

_forms: weakref.WeakValueDictionary[Hashable, Form] = weakref.WeakValueDictionary()


class Fragment(NamedTuple):
    """`numbers` follow the call's own floats. `returns` is what the call gives, with `Ref(i)` for result `i`.

    It has no `layouts` if only running it can tell them.
    """

    queue: Queue
    form: Form
    numbers: tuple[Any, ...]
    layouts: Sequence[Layout] | None
    returns: Any


class Call(NamedTuple):
    """A call of `op`, whose work the entry `name` of the table does. If `floats_vary`, they are not in its key."""

    op: Any
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    floats_vary: bool


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    return None if isinstance(leaf, torch.Generator) else leaf


def _examples(call: Call) -> tuple[bool, Any]:
    """Whether torch can tell the results without data, and those results."""
    try:
        return True, private.call(call.op, *schemas.nested(_on_meta, (call.args, call.kwargs)))
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or torch.Tag.dynamic_output_shape in call.op.tags:
            return False, None
        raise


class _Writer:
    def __init__(self, call: Call) -> None:
        given = schemas.leaves((call.args, call.kwargs))
        self.tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
        self.floats = [leaf for leaf in given if type(leaf) is float and call.floats_vary]
        self.layouts: list[Layout] = [tensor.untyped_storage().value.layout for tensor in self.tensors]
        self._call, self._draws = call, call.name in RANDOM
        self.operands = len(self.tensors) + self._draws
        self.builder = Builder(self.operands)
        self._positions, self._float_positions = iter(range(len(self.tensors))), iter(range(len(self.floats)))
        self._position_of: dict[Argument, int] = {}
        self.named = bound_arguments(call.op, *schemas.nested(self._argument, (call.args, call.kwargs)))
        self.written = [self._position_of[ref] for ref in schemas.targets(call.op, self.named)]

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            at = next(self._positions)
            if self.layouts[at].numpy_type not in pairs.LOWERED_TYPES:
                raise Unsupported(f"devfw does not compute in {leaf.dtype}")
            ref = views.read(self.builder, Ref(at), self.layouts[at], leaf)
            self._position_of[ref] = at
            return ref
        if isinstance(leaf, complex):
            return self.builder.call(pairs.NUMBER, leaf.real, leaf.imag)
        return Ref(~next(self._float_positions)) if type(leaf) is float and self._call.floats_vary else leaf

    def results(self, count: int) -> tuple[Ref, ...]:
        """Write the op's own call. One that overwrites a tensor does not read it."""
        name, call = self._call.name, self.builder.call
        args = [_plain(argument) for argument in self.named.values()]
        if name in ("aten.copy.default", "aten.fill.Scalar", "aten.zero.default") and self.written:
            shape, dtype = tuple(self.tensors[0].shape), numpy_type(self.tensors[0].dtype)
            if name != "aten.copy.default":
                return (call("aten.full.default", shape, args[1] if args[1:] else 0, dtype),)
            source = call("aten._to_copy.default", args[1], dtype)
            return (source if self.tensors[1].shape == shape else call("aten.expand.default", source, shape),)
        if self._draws:
            name, args = KEYED + name, [call(KEYS, Ref(self.operands - 1)), *args]
        return self.builder.call_for(count, name, *args)

    def trial(self) -> list[Any] | None:
        """The results of the op's own call as nodes, or None if it needs a stage of its own."""
        values: dict[Any, Any] = {
            Ref(at): pairs.placeholder(x.shape, x.numpy_type) for at, x in enumerate(self.layouts)
        }
        values[Ref(len(self.layouts))] = ops.placeholder((KEY_WORDS,), dtypes.INT32)
        scope = Scope({}, values | {Ref(~at): number for at, number in enumerate(self.floats)})
        try:
            scope.lower(self.builder.calls)
        except Deferred:
            return None
        except Error as error:
            raise Unsupported(str(error)) from error
        return [scope.values[Ref(result)] for result in self.builder.calls[-1].results]

    def form(self, results: Sequence[Ref]) -> tuple[Form, tuple[Any, ...]]:
        numbers: list[Any] = []

        def hole(leaf: Argument) -> Argument:
            if type(leaf) not in (int, float):
                return leaf
            numbers.append(leaf)
            return Ref(~(len(self.floats) + len(numbers) - 1))

        calls = walk.without_dead_calls(self.builder.calls, tuple(results))
        calls = walk.substituted_block(Block(calls, ()), hole).calls
        # Optimizers work in place or on lists, and their floats follow the learning rate.
        data = len(self.floats) if self.written or "_foreach_" in self._call.name else 0
        fields = calls, self.operands, len(self.floats) + len(numbers), tuple(results), tuple(self.written), data
        # Whether a call needs a stage of its own is decided once for a method, and may depend on types and ranks.
        key = fields, tuple(map(type, numbers)), tuple((layout.dtype, len(layout.shape)) for layout in self.layouts)
        form = _forms.get(key)
        if form is None:
            form = _forms[key] = Form(*fields)
        return form, tuple(numbers)


def _plain(argument: Any) -> Argument:
    if isinstance(argument, list | tuple):
        return tuple(map(_plain, argument))
    if isinstance(argument, torch.dtype):
        return numpy_type(argument)
    is_of_torch = isinstance(argument, (torch.device, torch.layout, torch.memory_format, torch.Generator))
    return None if is_of_torch else argument


def fragment_of(call: Call, queue: Queue) -> Fragment:
    """Raises what torch would for wrong arguments, and `Unsupported` for a call that must run on the host."""
    is_known, examples = _examples(call)
    writer, count = _Writer(call), schemas.fresh_count(call.op)
    if not is_known or schemas.is_mutable(call.op):
        own = list(examples[:count]) if is_known and count > 1 else [examples] * count
        examples = own[0] if count == 1 else tuple(own)
    fresh = schemas.leaves(examples)
    if writer.named.get("dtype", 0) is None and "device" in writer.named and is_known:
        writer.named["dtype"] = fresh[0].dtype
    refs = writer.results(len(fresh) + len(writer.written))
    nodes = writer.trial()
    results, layouts, positions = list[Ref](), list[Layout](), list[Any]()
    wanted = [*fresh, *(writer.tensors[at] for at in writer.written)]
    for ref, node, example in zip(refs, nodes or [None] * len(refs), wanted, strict=True):
        if (is_known and not isinstance(example, torch.Tensor)) or (
            nodes and not isinstance(node, Node | pairs.Complex)
        ):
            positions.append(None if isinstance(example, torch.Tensor) else example if is_known else node)
            continue
        if nodes and example is not None and node.dtype != numpy_type(example.dtype):
            if numpy_type(example.dtype) not in pairs.LOWERED_TYPES:
                raise Unsupported(f"devfw does not compute in {example.dtype}")
            ref = writer.builder.call("aten._to_copy.default", ref, numpy_type(example.dtype))
        positions.append(Ref(len(results)))
        results.append(ref)
        if example is not None and (not nodes or node.shape == example.shape):
            layouts.append(Layout.like(queue, example))
        elif nodes:
            layouts.append(Layout.of(queue, node.shape, torch_type(node.dtype) if example is None else example.dtype))
    for position, at in enumerate(writer.written, len(results) - len(writer.written)):
        layout, tensor = writer.layouts[at], writer.tensors[at]
        if layouts[position].shape != tensor.shape:
            raise RuntimeError(f"output with shape {list(tensor.shape)} doesn't match {list(layouts[position].shape)}")
        results[position] = views.written(writer.builder, Ref(at), layout, tensor, results[position])
        layouts[position] = layout
    places = iter(positions)
    returns = schemas.nested(lambda _: next(places), examples)
    return Fragment(queue, *writer.form(results), layouts if len(layouts) == len(results) else None, returns)
