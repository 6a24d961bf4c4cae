"""Random bits, as a hash of a key and of each element's position. Nothing is kept between draws.

The hash is made of int32 ops, so it gives the same bits on every backend, and fuses with what reads it. Philox needs
the high half of a product, and Threefry over a hundred ops, which is several kernels. This takes about twenty.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from devfw.lowering.aten.common import Ints, full_name, iota, progression, require, select
from devfw.lowering.table import RANDOM, Lowering, lowers
from devfw.program import Argument, Block, Call, Ref
from devfw.sizes import now

DRAWING = "random:"  # Before a name, it marks a call that does draw: dropout, for one, may not.
KEYS = "devfw.keys"  # (key, the number of the first draw) -> a source of keys, one for each draw
KEYED = "keyed:"  # Before a name in RANDOM, it takes such a source as its first argument.
KEY_WORDS = 4

# The shifts and multipliers of Chris Wellons's "triple32". Flipping any bit of a word flips half of its result's.
_ROUNDS = ((17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB))
_LAST_SHIFT = 14


@lowers(KEYS)
def _keys(key: Node, first: int = 0) -> Iterator[Node]:
    """They are counted out while lowering, so each copy of an unrolled loop has its own."""
    return (key + ops.constant((0, 0, 0, number), INT32) for number in itertools.count(first))


def draws(*names: str, only_marked: bool = False) -> Callable[[Lowering], Lowering]:
    """`aten` for a lowering that takes a `key`. With `only_marked`, a call of the plain name draws nothing."""

    def enter(function: Lowering) -> Lowering:
        for name in map(full_name, names):
            for entry in (DRAWING + name,) if only_marked else (DRAWING + name, name):
                RANDOM.add(entry)
                lowers(entry)(function)
                lowers(KEYED + entry)(functools.partial(_with_next_key, function))
        return function

    return enter


def _with_next_key(function: Callable[..., Any], keys: Iterator[Node], *args: Any) -> Any:
    return function(*args, key=next(keys))


def with_keys(call: Call, keys: Ref) -> Call:
    """`call`, with each draw in it taking a key from the source `keys`."""

    def inside(argument: Argument) -> Argument:
        if isinstance(argument, Block):
            return Block(tuple(with_keys(inner, keys) for inner in argument.calls), argument.results)
        return argument

    if call.op in RANDOM:
        return dataclasses.replace(call, op=KEYED + call.op, args=(keys, *call.args))
    return dataclasses.replace(call, args=tuple(map(inside, call.args)))


def _folded(x: Node, shift: int) -> Node:
    return x ^ (ops.pointwise("shr", x, shift) & ((1 << 32 - shift) - 1))


def _mixed(x: Node, midway: Node | None = None) -> Node:
    """A permutation of the 32-bit words, and another for each value of `midway`."""
    for number, (shift, factor) in enumerate(_ROUNDS):
        x = _folded(x ^ midway if number == 1 and midway is not None else x, shift) * factor
    return _folded(x, _LAST_SHIFT)


def _positions(shape: Ints) -> Node:
    """Row-major numbers, as the sum of the two shortest tables that the axes allow."""
    sizes = now(tuple(shape))
    cut = min(range(len(shape) + 1), key=lambda axis: math.prod(sizes[:axis]) + math.prod(sizes[axis:]))
    rows, columns = math.prod(shape[:cut]), math.prod(shape[cut:])
    numbers = iota(columns)
    if cut:
        numbers = ops.table((rows, 1), INT32, progression, 0, columns, rows) + numbers
    return ops.reshape(numbers, shape)


def words(key: Node, shape: Ints, stream: int = 0) -> Node:
    """Random int32s, no two of them equal. Each `stream` of a key is independent of the others."""
    require((key.shape, key.dtype) == ((KEY_WORDS,), INT32), f"a key is four int32s, not {key}")
    salts = _mixed(ops.reshape(iota(2 * KEY_WORDS) + (2 * KEY_WORDS * stream + 1), (2, KEY_WORDS)))
    digest = ops.reduce(_mixed(key + salts), "sum", [1])
    return _mixed(_positions(shape) + select(digest, 0, 0), select(digest, 0, 1))


def long_words(key: Node, shape: Ints) -> Node:
    high, low = (ops.cast(words(key, shape, stream), INT64) for stream in (0, 1))
    return ops.pointwise("shl", high, 32) ^ (low & (2**32 - 1))


def fractions(key: Node, shape: Ints, dtype: DType = FLOAT32, *, stream: int = 0, inner: bool = False) -> Node:
    """Evenly spaced numbers in [0, 1) that `dtype` holds exactly, in its arithmetic type. If `inner`, none is 0."""
    require(dtype in FLOATS, f"these random numbers are floats, and not {dtype}")
    bits = int(ml_dtypes.finfo(dtype).nmant) + (not inner)
    middle = 0.5 + inner * 2.0 ** -(bits + 1)
    if dtype == FLOAT64:
        high, low = words(key, shape, 2 * stream), words(key, shape, 2 * stream + 1) & (2 ** (bits - 32) - 1)
        return ops.cast(high, dtype) * 2.0**-32 + middle + ops.cast(low, dtype) * 2.0**-bits
    signed = ops.pointwise("shr", words(key, shape, 2 * stream), 32 - bits)
    return ops.cast(signed, dtypes.widened(dtype)) * 2.0**-bits + middle
