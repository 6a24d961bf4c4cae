"""From a graph to first kernels: views become layouts, and each tree of pointwise ops becomes one expression."""

from __future__ import annotations

from collections.abc import Hashable

from devfw.fusion import layout as layouts
from devfw.fusion.kernel import Buffer, Expr, Kernel, Place, Policy, Write, load, reindex, walk
from devfw.fusion.layout import Layout
from devfw.ir import Constant, Graph, Node, dtypes, ops, opset
from devfw.sizes import always, now, optional, unguarded

_GATHERS = ("gather", "gather_elements")
_STORED = object()  # Stands for a user that needs the value in memory.


def _is_free(node: Node) -> bool:
    """Views and widening casts cost nothing, since every load does both."""
    return node.op in opset.VIEWS or (node.op == "cast" and dtypes.widened(node.inputs[0].dtype) == node.dtype)


def _stored_nodes(graph: Graph, policy: Policy) -> set[Node]:
    """The pointwise nodes and gathers that get a kernel: inlining one would compute its elements more than once."""
    homes: dict[Node, set[Hashable]] = {node: set() for node in graph.nodes}
    for position, node in enumerate(graph.outputs):
        homes[node].add(position)
    stored = set()
    for node in reversed(graph.nodes):
        home = homes[node]
        computes = node.op in opset.POINTWISE or node.op in _GATHERS
        if computes and not _is_free(node) and (len(home) > 1 or _STORED in home or policy.stores(node)):
            stored.add(node)
            home = {node}
        for position, operand in enumerate(node.inputs):
            if node.op in ("concat", "pad"):
                homes[operand].add((node, position))
            elif node.op in _GATHERS and position == 0:
                homes[operand].add(_STORED)
            elif node.op in _GATHERS or node.op in opset.VIEWS or computes:
                # Reading an index again is cheap beside the row that it selects.
                spread = now(operand.size) < now(node.size) and node.op not in _GATHERS
                homes[operand] |= {_STORED} if spread or len(home) > 1 else home
            else:
                homes[operand].add(_STORED)
    return stored


@unguarded
def _precedence(value: Expr, size: int) -> Layout:
    """Dims whose strides rank them as they lie in the largest tensor that `value` is made from.

    Storing results in that order keeps a network channels-last from one convolution to the next, whatever stands
    between them. A gathered dim ranks by the stride of its index, and a broadcast one just after the dim before it.
    """
    loads = [(expr.place, expr.value) for expr in walk([value]) if expr.place]
    if not loads:
        return Layout.contiguous(size)
    place, gathered = max(loads, key=lambda pair: (min(pair[0].buffer.size, size), pair[0].buffer.role == "temporary"))
    dims: list[layouts.Dim] = []
    for count, stride in place.layout.dims:
        step = stride or (gathered[1] if gathered else 0)
        dims.append((count, 2 * abs(step) if step else dims[-1][1] - 1 if dims else 4 * place.buffer.size))
    return Layout(0, tuple(dims))


class Builder:
    """Makes `kernels`, in an order in which they can run."""

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self._graph, self._policy = graph, policy
        self._values: dict[Node, Expr] = {}
        self._copies: dict[Hashable, Expr] = {}
        self._constants: dict[str, Buffer] = {}
        self.kernels: list[Kernel] = []
        self.inputs = [Buffer("input", node.dtype, node.size) for node in graph.inputs]
        self.outputs = [Buffer("output", node.dtype, node.size) for node in graph.outputs]
        self.state = {name: self.inputs[before] for name, (before, _) in graph.state.items()}
        for name, (_, after) in graph.state.items():
            self.state[name].role = "state"
            self.outputs[after] = self.state[name]
        self._values.update(zip(graph.inputs, map(load, self.inputs), strict=True))
        self._returned = set(graph.outputs)
        stored = _stored_nodes(graph, policy)
        for node in graph.nodes:
            if node.op != "input":
                self._values[node] = value = self._lower(node)
                if node in stored or (node.op in opset.POINTWISE and len(walk([value])) > policy.max_expression // 2):
                    self._store(node)
        self._write_outputs()

    def _lower(self, node: Node) -> Expr:
        if isinstance(node, Constant):
            return self._constant(node)
        if node.op in opset.VIEWS:
            return self._view(node.inputs[0], layouts.of_view(node))
        if node.op == "size":
            return Expr("literal", node.dtype, value=node.attrs["value"])
        if node.op == "cast":
            return self._cast(node)
        if node.op in opset.POINTWISE:
            args = tuple(self._view(x, layouts.broadcast(x.shape, node.shape)) for x in node.inputs)
            return Expr(node.op, node.dtype, args, source=node.source)
        if node.op in _GATHERS:
            return self._gather(node)
        special = {"concat": self._concat, "pad": self._pad, "scatter": self._scatter}
        return special.get(node.op, self._anchor)(node)

    def _constant(self, node: Constant) -> Expr:
        if (value := ops.scalar_value(node)) is not None:
            return Expr("literal", dtypes.widened(node.dtype), value=value)
        return load(self._constants.setdefault(node.key, Buffer("constant", node.dtype, node.size, node)))

    def _cast(self, node: Node) -> Expr:
        value, wide = self._values[node.inputs[0]], dtypes.widened(node.dtype)
        if value.dtype != wide:
            value = Expr("cast", wide, (value,), source=node.source)
        return value if wide == node.dtype else Expr("narrow", wide, (value,), node.dtype, source=node.source)

    def _view(self, node: Node, first: Layout) -> Expr:
        if first.is_contiguous and always(first.size, node.size):
            return self._values[node]
        viewed = reindex([self._values[node]], first) or reindex([self._row_major(node)], first)
        assert viewed is not None  # A row-major layout takes any view.
        return viewed[0]

    def _map(self, place: Place, value: Expr) -> None:
        """Write `value`, walking the destination in memory order."""
        order = place.layout.memory_order()
        layout, values = place.layout.after(order), reindex([value], order)
        if layout is not None and values is not None:
            place, value = Place(place.buffer, layout), values[0]
        self.kernels.append(Kernel(place.layout.size, [Write.of(place, value)]))

    def _temporary(self, node: Node, layout: Layout | None = None) -> Place:
        return Place(Buffer("temporary", node.dtype, node.size), layout or Layout.contiguous(node.size))

    def _store(self, node: Node) -> None:
        place = self._temporary(node, _precedence(self._values[node], node.size).memory_order().inverse())
        self._map(place, self._values[node])
        self._values[node] = load(*place)

    @unguarded
    def _memory_order(self, node: Node) -> list[int]:
        order = list(range(node.ndim))
        if axes := _precedence(self._values[node], node.size).split(node.shape):
            moving = [axis for axis in order if axes[axis]]
            for slot, axis in zip(moving, sorted(moving, key=lambda axis: -axes[axis][-1][1]), strict=True):
                order[slot] = axis
        return order

    def _joined(self, node: Node, like: Node) -> Place:
        """Room for a concat or a pad, with one stride an axis, in the memory order of its part `like`."""
        return self._temporary(node, Layout.dense(node.shape, self._memory_order(like)))

    def _copy(self, node: Node) -> Expr:
        """A load of a row-major temporary that holds `node`."""
        value = self._values[node]
        key = value.plain or value
        if key not in self._copies:
            # A widened half loses nothing by staying a half.
            buffer = Buffer("temporary", value.plain.buffer.dtype if value.plain else node.dtype, node.size)
            self._map(Place(buffer, Layout.contiguous(node.size)), value)
            self._copies[key] = load(buffer)
        return self._copies[key]

    def _row_major(self, node: Node) -> Expr:
        value = self._values[node]
        return value if value.plain and value.plain.layout.is_contiguous else self._copy(node)

    def _gather(self, node: Node) -> Expr:
        (table, indices), axis = node.inputs, node.attrs["axis"]
        place = self._values[table].plain
        axes = place.layout.split(table.shape) if place else None
        if place is None or axes is None or len(axes[axis]) > 1:
            place = self._copy(table).plain
            axes = place.layout.split(table.shape) if place else None
        assert place is not None and axes is not None
        stride = axes[axis][0][1] if axes[axis] else 0
        if node.op == "gather":
            axes[axis] = ((indices.size, 0),)
            index = self._view(indices, layouts.broadcast(indices.shape + (1,) * (table.ndim - axis - 1), node.shape))
        else:
            axes[axis] = ((indices.shape[axis], 0),)
            index = self._values[indices]
        layout = Layout.of((dim for dims in axes for dim in dims), place.layout.offset)
        wide = dtypes.widened(node.dtype)
        return Expr("load", wide, (index,), (table.shape[axis], stride), Place(place.buffer, layout), node.source)

    def _fill(self, node: Node, place: Place, starts: list[int], sizes: list[int], value: Expr) -> None:
        box = place.layout.after(layouts.window(node.shape, starts, sizes))
        assert box is not None  # A dense layout has one stride an axis.
        self._map(Place(place.buffer, box), value)

    def _concat(self, node: Node) -> Expr:
        place, starts = self._joined(node, like=max(node.inputs, key=lambda x: now(x.size))), [0] * node.ndim
        for part in node.inputs:
            self._fill(node, place, starts, list(part.shape), self._values[part])
            starts[node.attrs["axis"]] += part.shape[node.attrs["axis"]]
        return load(*place)

    def _pad(self, node: Node) -> Expr:
        (x,), place = node.inputs, self._joined(node, like=node.inputs[0])
        border = Expr("literal", dtypes.widened(node.dtype), value=node.attrs["value"], source=node.source)
        starts, sizes = [0] * node.ndim, list(node.shape)
        for axis, (before, after) in enumerate(node.attrs["widths"]):
            for start, width in ((0, before), (before + x.shape[axis], after)):
                if width:
                    starts[axis], sizes[axis] = start, width
                    self._fill(node, place, starts, sizes, border)
            starts[axis], sizes[axis] = before, x.shape[axis]
        self._fill(node, place, starts, sizes, self._values[x])
        return load(*place)

    def _operand(self, node: Node, position: int) -> Expr:
        x = node.inputs[position]
        return self._values[x] if optional(self._policy.reads)(node, position, self._values[x]) else self._row_major(x)

    def _anchor(self, node: Node) -> Expr:
        operands = [self._operand(node, position) for position in range(len(node.inputs))]
        place = self._temporary(node)
        self.kernels.append(Kernel(node.size, [Write(place, Expr("result", node.dtype))], node, operands))
        return load(*place)

    def _owned_state(self, node: Node) -> Place | None:
        """The place of `node`, if it is the whole of a piece of state whose old value nothing else reads."""
        place = self._values[node].plain
        if place is None or (place.buffer.role, place.buffer.dtype) != ("state", node.dtype):
            return None
        whole = node.size == place.buffer.size and place.layout.inverse() is not None
        while whole and len(self._graph.users[node]) == 1 and node not in self._returned:
            if node.op == "input":
                return place
            node = node.inputs[0]
        return None

    def _scatter(self, node: Node) -> Expr:
        x = node.inputs[0]
        operands = [self._operand(node, 1), self._operand(node, 2)]
        place = self._owned_state(x)
        if place is None or place.layout.strides(node.shape) is None:
            place = self._temporary(node)
            self._map(place, self._values[x])
        result = Expr("result", dtypes.widened(node.dtype))
        self.kernels.append(Kernel(node.inputs[1].size, [Write(place, result)], node, operands))
        return load(*place)

    def _write_outputs(self) -> None:
        # New state waits in temporaries until the end, because anything may still read the old.
        late = []
        for node, buffer in zip(self._graph.outputs, self.outputs, strict=True):
            place = Place(buffer, Layout.contiguous(node.size))
            if node.size == 0 or self._values[node].plain == place:
                continue
            if buffer.role == "state":
                late.append((place, self._copy(node)))
            else:
                self._map(place, self._values[node])
        for place, value in late:
            self._map(place, value)
