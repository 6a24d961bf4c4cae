"""Fused attention. No score matrix is written, and the keys beyond `limit` cost nothing."""

import math
from collections.abc import Callable

from devfw.ir import Shape
from devfw.ir.dtypes import INT32, INT64
from devfw.kit import Expr, Layout, ceil_div, load
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.elementary import softmax_weight, tanh
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value, concatenate, join
from devfw_cpu.kernels.access import Cursor, evaluate, finish
from devfw_cpu.kernels.maps import staged
from devfw_cpu.kernels.step import Build, Span
from devfw_cpu.kernels.tiles import Product, microkernel
from devfw_cpu.memory import round_up, spread

_MOST_KEYS = 128  # In a block, whose scores then stay in the L1 cache.
_MOST_QUERIES = 256  # In a task. They share one copy of each block of keys and values.
_MOST_SUMS = 8  # Vectors of one query's result that are summed in registers.


class _Attention:
    def __init__(self, build: Build, operands: dict[str, Expr]) -> None:
        self.build, self.code, self.operands, node = build, build.step(), operands, build.anchor
        self.shapes = {name: source.shape for name, source in zip(operands, node.inputs, strict=True)}
        self.dtype, (self.batches, self.heads, self.queries, self.width) = node.dtype, node.shape
        _, key_heads, self.keys, self.depth = self.shapes["k"]
        self.sharing, self._cap = self.heads // key_heads, node.attrs["softcap"]
        self.scale = self.code.number(node.attrs["scale"] / (self._cap or 1), node.dtype)

    def capped(self, score: Value) -> Value:
        return tanh(score) * self.code.number(self._cap, self.dtype) if self._cap else score

    def read(self, name: str, coordinates: tuple[Index, ...], lanes: int = 1, axis: int = -1) -> Value:
        return evaluate(self.code, self.operands[name], Cursor(self.shapes[name], coordinates, lanes, axis))

    def limits(self, batch: Index, query: Index, lanes: int = 1) -> Value:
        """How many keys each query sees."""
        keys = self.code.number(self.keys, INT32).splat(lanes)
        return self.read("limit", (batch, query), lanes).at_most(keys) if "limit" in self.operands else keys

    def write_result(self, coordinates: tuple[Index, ...], result: Value) -> None:
        finish(self.code, self.build.kernel.writes, Cursor(self.build.anchor.shape, coordinates, result.lanes), result)


def _finite(top: Value) -> Value:
    """What to subtract from scores whose maximum is `top`."""
    return top.equals(-math.inf).select(0.0, top)


def _reciprocal(total: Value) -> Value:
    return 1.0 / total.equals(0.0).select(1.0, total)


class _OneQuery(_Attention):
    """For decoding: each task streams the keys and then the values of one query, straight from where they lie."""

    def write(self) -> None:
        code, grid = self.code, (self.batches, self.heads, self.queries)
        spans = code.divide(grid, self.build.blocks(grid, cost=self.keys * (self.depth + self.width)))
        scores = code.scratch(self.dtype, self.keys + code.isa.lanes(self.dtype))
        with code.loop(*spans[0]) as batch, code.loop(*spans[1]) as head, code.loop(*spans[2]) as query:
            seen = convert(self.limits(batch, query), INT64).at_least(0)
            top = self._score((batch, head, query), seen, scores)
            self._mix((batch, head, query), seen, scores, self._weigh(scores, seen, top))

    def _score(self, at: tuple[Value, Value, Value], seen: Value, scores: Pointer) -> Value:
        code, lanes = self.code, math.gcd(self.depth, self.code.isa.lanes(self.dtype))
        scaled, (batch, head, _) = code.scratch(self.dtype, self.depth), at
        with code.loop(0, self.depth, lanes) as start:
            (scaled + start).store(self.read("q", (*at, start), lanes) * self.scale)
        top = code.variable(code.constant(-math.inf, self.dtype))
        run = lanes * math.gcd(self.depth // lanes, _MOST_SUMS)
        with code.loop(0, seen) as key:
            total = code.variable(code.constant(0, self.dtype, lanes))
            with code.loop(0, self.depth, run) as start:
                for k in range(0, run, lanes):
                    element = self.read("k", (batch, head // self.sharing, key, start + k), lanes)
                    total.value = element.multiply_add((scaled + start + k).load(lanes), total.value)
            score = self.capped(total.value.sum())
            if "mask" in self.operands:
                score += self.read("mask", (*at, key))
            (scores + key).store(score)
            top.value = top.value.at_least(score)
        return _finite(top.value)

    def _weigh(self, scores: Pointer, seen: Value, top: Value) -> Value:
        code, lanes = self.code, self.code.isa.lanes(self.dtype)
        (scores + seen).store(code.constant(-math.inf, self.dtype, lanes))
        total = code.variable(code.constant(0, self.dtype, lanes))
        with code.loop(0, seen, lanes) as key:
            weight = softmax_weight((scores + key).load(lanes) - top)
            (scores + key).store(weight)
            total.value += weight
        return _reciprocal(total.value.sum())

    def _mix(self, at: tuple[Value, Value, Value], seen: Value, weights: Pointer, scale: Value) -> None:
        code, lanes, (batch, head, _) = self.code, math.gcd(self.width, self.code.isa.lanes(self.dtype)), at
        run, result = lanes * math.gcd(self.width // lanes, _MOST_SUMS), code.scratch(self.dtype, self.width)
        with code.loop(0, self.width, run) as start:
            sums = {offset: code.variable(code.constant(0, self.dtype, lanes)) for offset in range(0, run, lanes)}
            with code.loop(0, seen) as key:
                weight = (weights + key).load()
                for offset, total in sums.items():
                    element = self.read("v", (batch, head // self.sharing, key, start + offset), lanes)
                    total.value = element.multiply_add(weight, total.value)
            for offset, total in sums.items():
                (result + start + offset).store(total.value * scale)
        with code.loop(0, self.width, lanes) as column:
            self.write_result((*at, column), (result + column).load(lanes))


class _ManyQueries(_Attention):
    """Keeps a running maximum and sum over blocks of keys.

    Everything is held transposed, with one query in each lane. The queries then form the microkernel's panel, so do
    the weights that come of them, and the softmax never has to combine lanes.
    """

    def __init__(self, build: Build, operands: dict[str, Expr]) -> None:
        super().__init__(build, operands)
        code, dtype = self.code, self.dtype
        self._lanes, self._panel = code.isa.lanes(dtype), code.isa.panel_width(dtype)
        self._key_block = ceil_div(self.keys, ceil_div(self.keys, _MOST_KEYS))
        parts = max(ceil_div(self.queries, _MOST_QUERIES), self._parts_for_threads())
        self._query_block = round_up(ceil_div(self.queries, parts), self._panel)
        self._value_stride = spread(self.width)
        self._keys = code.scratch(dtype, self._key_block * self.depth)
        self._values = code.scratch(dtype, self._key_block * self._value_stride)
        self._key_table, self._value_table = code.scratch(ADDRESS, self._key_block), code.scratch(ADDRESS, self.width)
        self._scores = code.scratch(dtype, self._key_block * self._panel)
        # For each panel of queries: the queries, their results so far, their maximum and their sum.
        self._state_rows = self.depth + self.width + 2
        self._states = code.scratch(dtype, self._query_block * self._state_rows)

    def _parts_for_threads(self) -> int:
        threads, heads = self.build.machine.threads, self.batches * self.heads
        return 1 if threads == 1 else ceil_div(3 * threads, heads)

    def write(self) -> None:
        code = self.code
        batches, heads, queries = code.divide((self.batches, self.heads, self.queries), (1, 1, self._query_block))
        batch, head, key_block = batches.start, heads.start, code.size(self._key_block)
        with code.loop(0, key_block) as key:
            (self._key_table + key).store((self._keys + key * self.depth).address)
        with code.loop(0, self.width) as column:
            (self._value_table + column).store((self._values + column).address)
        most_seen = code.variable(0)
        with code.loop(*queries, self._panel) as first:
            self._begin(batch, head, first, self._state(queries, first))
            most_seen.value = most_seen.value.at_least(self._seen(batch, first))
        with code.loop(0, most_seen.value, key_block) as start:
            stop = (start + key_block).at_most(most_seen.value)
            self._copy_keys(batch, head // self.sharing, Span(start, stop))
            with code.loop(*queries, self._panel) as first:
                keys = Span(start, stop.at_most(self._seen(batch, first)))
                with code.when(start < keys.stop):
                    self._attend(batch, head, first, keys, self._state(queries, first))
        with code.loop(*queries, self._panel) as first:
            self._end(batch, head, first, self._state(queries, first))

    def _state(self, queries: Span, first: Value) -> Pointer:
        return self._states + (first - queries.start) * self._state_rows

    def _query(self, first: Value, lane: Index) -> Value:
        """The query in the first lane of a vector. Vectors beyond the last repeat it."""
        return (first + lane).at_most(self.code.stride(self.queries - self._lanes))

    def _for_panel(self, first: Value, vector: Callable[[Value], Value]) -> Value:
        """A lane for each query of a panel. Work on so long a vector also gives the processor independent chains."""
        return concatenate([vector(self._query(first, lane)) for lane in range(0, self._panel, self._lanes)])

    def _limits(self, batch: Index, first: Value) -> Value:
        return self._for_panel(first, lambda query: self.limits(batch, query, self._lanes))

    def _seen(self, batch: Index, first: Value) -> Value:
        return convert(self._limits(batch, first).fold(Value.at_least), INT64)

    def _begin(self, batch: Index, head: Index, first: Value, state: Pointer) -> None:
        code, lanes, panel = self.code, self._lanes, self._panel
        with code.loop(0, panel, lanes) as lane, code.loop(0, self.depth) as k:
            query = self.read("q", (batch, head, self._query(first, lane), k), lanes, axis=2)
            (state + lane + k * panel).store(query * self.scale)
        with code.loop(self.depth, self._state_rows) as row:
            (state + row * panel).store(code.constant(0, self.dtype, panel))
        (state + (self.depth + self.width) * panel).store(code.constant(-math.inf, self.dtype, panel))

    def _copy_keys(self, batch: Index, head: Index, keys: Span) -> None:
        code = self.code
        copies = (("k", self._keys, self.depth, self.depth), ("v", self._values, self._value_stride, self.width))
        with code.loop(*keys) as key:
            for name, home, stride, size in copies:
                lanes = code.lanes_for(size, self.dtype)
                with code.vectors(Span(0, size), size, lanes) as (_, column):
                    (home + (key - keys.start) * stride + column).store(
                        self.read(name, (batch, head, key, column), lanes)
                    )

    def _multiply(self, product: Product, element_stride: int) -> None:
        code = self.code
        code.call(code.routine(microkernel(code.isa, self.dtype, code.isa.tile_vectors, element_stride)), *product)

    def _attend(self, batch: Index, head: Index, first: Value, keys: Span, state: Pointer) -> None:
        code, panel, count = self.code, self._panel, keys.stop - keys.start
        results = state + self.depth * panel
        top_home, total_home = results + self.width * panel, results + (self.width + 1) * panel
        self._multiply(Product(self._key_table, count, self.depth, state, self._scores, panel), 1)
        old_top = top_home.load(panel)
        top = self._mask(batch, head, first, keys).at_least(old_top)
        top_home.store(top)
        total = code.variable(code.constant(0, self.dtype, panel))
        with code.loop(0, count) as key:
            home = self._scores + key * panel
            weight = softmax_weight(home.load(panel) - _finite(top))
            home.store(weight)
            total.value += weight
        fade = softmax_weight(old_top - _finite(top))
        total_home.store(total_home.load(panel).multiply_add(fade, total.value))
        with code.when(code.index(keys.start) > 0), code.loop(0, self.width) as column:
            home = results + column * panel
            home.store(home.load(panel) * fade)
        mixing = Product(self._value_table, self.width, count, self._scores, results, panel)
        self._multiply(mixing._replace(accumulate=keys.start), self._value_stride)

    def _mask(self, batch: Index, head: Index, first: Value, keys: Span) -> Value:
        """Apply the cap, the mask and the limits to the scores, and give each query's highest."""
        code, limits = self.code, self._limits(batch, first)
        top = code.variable(code.constant(-math.inf, self.dtype, self._panel))
        with code.loop(*keys) as key:
            home = self._scores + (key - keys.start) * self._panel
            score = self.capped(home.load(self._panel))
            if "mask" in self.operands:
                score += self._for_panel(first, lambda at: self.read("mask", (batch, head, at, key), self._lanes, 2))
            if "limit" in self.operands:
                score = (limits > convert(key, INT32)).select(score, -math.inf)
            if self.build.anchor.attrs["extras"] or self._cap:
                home.store(score)
            top.value = top.value.at_least(score)
        return top.value

    def _end(self, batch: Index, head: Index, first: Value, state: Pointer) -> None:
        code, panel, lanes = self.code, self._panel, self.code.lanes_for(self.width, self.dtype)
        with (
            code.loop(0, (code.stride(self.queries) - first).at_most(panel), self._lanes) as vector,
            code.loop(0, self._lanes) as lane,
        ):
            results = state + vector + lane + self.depth * panel
            scale = _reciprocal((results + (self.width + 1) * panel).load())
            with code.vectors(Span(0, self.width), self.width, lanes) as (_, column):
                result = join([(results + column * panel + ahead * panel).load() for ahead in range(lanes)])
                self.write_result((batch, head, self._query(first, vector) + lane, column), result * scale)


def _queries_adjacent(build: Build, mask: Expr, shape: Shape) -> Expr:
    """The mask, transposed beforehand if all the heads would otherwise gather the same one."""
    (batches, heads, queries, keys), place = shape, mask.plain
    strides = place.layout.strides(shape) if place else None
    if not place or not strides or heads == 1 or strides[1] or not strides[3] or strides[2] in (0, 1):
        return mask
    distinct = batches if strides[0] else 1
    turned = Layout.of([(distinct, strides[0]), (keys, strides[3]), (queries, strides[2])], place.layout.offset)
    copy = staged(build, load(place.buffer, turned), turned.size, mask.dtype).buffer
    return load(
        copy, Layout.of([(batches, keys * queries * (distinct > 1)), (heads, 0), (queries, 1), (keys, queries)])
    )


def generate_attention(build: Build) -> None:
    many = build.anchor.shape[2] >= build.isa.lanes(build.anchor.dtype)
    names = ("q", "k", "v", *build.anchor.attrs["extras"])
    operands = dict(zip(names, build.kernel.operands, strict=True))
    if many and "mask" in operands:
        operands["mask"] = _queries_adjacent(build, operands["mask"], build.anchor.inputs[3].shape)
    (_ManyQueries if many else _OneQuery)(build, operands).write()
