"""argsort: short rows by counting, and long ones by a radix sort. Both are stable, and neither branches on the data."""

import numpy as np

from devfw.ir.dtypes import INT32, INT64
from devfw_cpu.codegen.values import Pointer, Value
from devfw_cpu.kernels.access import Cursor, evaluate, finish
from devfw_cpu.kernels.step import Build, Span, Step

_COUNTED_VECTORS = 16  # In a longer row, comparing each element with all costs more than the passes of a radix sort.
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def _key(x: Value, descending: bool) -> Value:
    """An integer of the same width that orders as `x` does."""
    if x.is_real:
        bits = x.bits_as(INT32 if x.dtype.itemsize == 4 else INT64)
        highest = int(np.iinfo(bits.dtype).max)
        x = x.is_nan().select(highest, (bits < 0).select(-(bits & highest), bits))
    return ~x if descending else x


def _widened(number: Value) -> Value:
    return number if number.dtype == INT64 else number.change("sext", INT64)


def _narrowed(index: Value, like: Pointer) -> Value:
    return index if like.dtype == INT64 else index.change("trunc", like.dtype)


def _by_counting(code: Step, keys: Pointer, size: int) -> Pointer:
    """An element's place is the number of those that go before it."""
    order, lanes, length = code.scratch(INT32, size), code.lanes_for(size, keys.dtype), code.size(size)
    ranks = code.scratch(keys.dtype, size)
    with code.vectors(Span(0, length), size, lanes) as (_, first):
        own, positions = (keys + first).load(lanes), code.vector(range(lanes), keys.dtype) + _narrowed(first, keys)
        rank = code.variable(code.constant(0, keys.dtype, lanes))
        with code.loop(0, length) as position:
            other = (keys + position).load()
            goes_before = (own > other) | (own.equals(other) & (positions > _narrowed(position, keys)))
            before = rank.value
            rank.value = goes_before.select(before + 1, before)
        (ranks + first).store(rank.value)
    with code.loop(0, length) as position:
        (order + _widened((ranks + position).load())).store(_narrowed(position, order))
    return order


def _by_digits(code: Step, keys: Pointer, size: int) -> Pointer:
    """From the lowest digit up, back and forth between the halves of `keys`. A digit that all share is skipped."""
    orders, starts = code.scratch(INT32 if size < 2**31 else INT64, 2 * size), code.scratch(INT64, _DIGITS)
    length, first, differing = code.size(size), keys.load(), code.variable(code.constant(0, keys.dtype))
    with code.loop(0, length) as position:
        differing.value |= (keys + position).load() ^ first
        (orders + position).store(_narrowed(position, orders))
    current = code.variable(0)
    with (
        code.loop(0, 8 * keys.dtype.itemsize, _DIGIT_BITS) as shift,
        code.when((_widened(differing.value) >> shift & _DIGITS - 1).nonzero()),
    ):
        old = current.value
        current.value = new = length - old

        def start_of(key: Value) -> Pointer:
            return starts + (_widened(key ^ int(np.iinfo(key.dtype).min)) >> shift & _DIGITS - 1)

        with code.loop(0, _DIGITS) as digit:
            (starts + digit).store(0)
        with code.loop(old, old + length) as slot:
            count = start_of((keys + slot).load())
            count.store(count.load() + 1)
        total = code.variable(new)
        with code.loop(0, _DIGITS) as digit:
            before = total.value
            total.value = before + (starts + digit).load()
            (starts + digit).store(before)
        with code.loop(old, old + length) as slot:
            key = (keys + slot).load()
            place = start_of(key).load()
            start_of(key).store(place + 1)
            (keys + place).store(key)
            (orders + place).store((orders + slot).load())
    return orders + current.value


def generate_argsort(build: Build) -> None:
    code, node = build.step(), build.anchor
    size, dtype = node.shape[-1], INT32 if node.inputs[0].dtype.itemsize == 4 else INT64
    shape, keys, lanes = (node.size // size, size), code.scratch(dtype, 2 * size), code.lanes_for(size, dtype)
    (span,) = code.divide(shape[:1], build.blocks(shape[:1], cost=32 * size))
    with code.loop(*span) as row:
        with code.vectors(Span(0, code.size(size)), size, lanes) as (_, position):
            x = evaluate(code, build.kernel.operands[0], Cursor(shape, (row, position), lanes))
            (keys + position).store(_key(x, node.attrs["descending"]))
        is_short = size <= _COUNTED_VECTORS * code.isa.lanes(dtype)
        order = (_by_counting if is_short else _by_digits)(code, keys, size)
        with code.loop(0, code.size(size)) as position:
            finish(code, build.kernel.writes, Cursor(shape, (row, position)), _widened((order + position).load()))
