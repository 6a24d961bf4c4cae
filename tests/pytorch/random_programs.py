"""Seeded random programs of views, broadcasts, reductions and products, on mixed types and odd sizes.

Most values are small whole numbers, on which every backend must agree exactly. Once a value has been through a
function that rounds, it meets no comparison or cast, which would turn a last-digit difference into a large one.
"""

import random
from dataclasses import dataclass

import numpy as np

from devfw.ir import dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT32, INT64
from devfw.lowering.scope import Scope
from devfw.program import Call, Method, Program, Ref, Spec, Tree, WeightRef

TYPES = [FLOAT32] * 4 + [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT32, INT64, dtypes.INT8, dtypes.UINT8, BOOL]
SIZES = (1, 2, 3, 4, 5, 7, 8, 17, 33)
MOST_ELEMENTS = 5000


@dataclass(frozen=True)
class Value:
    ref: Ref | WeightRef
    shape: tuple
    dtype: np.dtype
    exact: bool = True


class Builder:
    """Each step is a method that takes a value and gives a new one."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        shape = self.random.choices(SIZES[:7], k=self.random.randint(1, 3))
        shape.insert(self.random.randint(0, len(shape)), self.random.choice(SIZES))
        self.inputs = [self.array(shape, FLOAT32), self.array(self.broadcastable(shape), self.random.choice(TYPES))]
        self.values = [Value(Ref(index), x.shape, x.dtype) for index, x in enumerate(self.inputs)]
        self.weights, self.calls = {}, []
        self.scope = Scope(self.weights, {x.ref: ops.placeholder(x.shape, x.dtype) for x in self.values})

    def array(self, shape, dtype, low=-3, high=4):
        return np.asarray(self.numbers.integers(low, high, shape)).astype(dtype)

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return Value(WeightRef(name), array.shape, array.dtype)

    def broadcastable(self, shape):
        return [self.random.choice((size, size, 1)) for size in shape[self.random.randint(0, len(shape)) :]]

    def call(self, op, *args, exact=True):
        def plain(arg):
            return arg.ref if isinstance(arg, Value) else tuple(map(plain, arg)) if isinstance(arg, list) else arg

        operands = [x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Value)]
        result = Ref(len(self.inputs) + len(self.calls))
        self.calls.append(Call(f"aten.{op}" if "." in op else f"aten.{op}.default", plain(list(args)), (result.id,)))
        self.scope.lower(self.calls[-1:])
        node = self.scope.resolve(result)
        return Value(result, node.shape, node.dtype, exact and all(x.exact for x in operands))

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def bounded(self, x):
        return x if x.dtype == BOOL else self.call("clamp", x, 0 if x.dtype == dtypes.UINT8 else -9, 9)

    def partner(self, x):
        """An earlier value that broadcasts to `x`, or else a new weight."""
        fitting = [
            y
            for y in self.values
            if y.exact and len(y.shape) <= len(x.shape)
            if all(size in (1, full) for size, full in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.weight(self.array(self.broadcastable(x.shape), self.random.choice(TYPES)))

    def arithmetic(self, x):
        op = self.random.choice(["add.Tensor", "mul.Tensor", "maximum", "minimum"])
        return self.bounded(self.call(op, x, self.partner(x)))

    def choice(self, x):
        return self.call("where.self", self.call("gt.Scalar", self.partner(x), 0), x, self.partner(x))

    def cast(self, x):
        return self.call("_to_copy", self.call("abs", x), self.random.choice(TYPES)) if x.exact else x

    def permute(self, x):
        return self.call("permute", x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        cut = self.random.randint(0, len(x.shape))
        return self.call("view", x, self.random.choice([[*x.shape[::-1]], [*x.shape[:cut], -1], [-1, *x.shape[cut:]]]))

    def slice(self, x):
        axis = self.axis(x)
        start = self.random.randrange((x.shape[axis] + 1) // 2)
        return self.call("slice.Tensor", x, axis, start, None, self.random.randint(1, 3))

    def flip(self, x):
        return self.call("flip", x, [self.axis(x)])

    def expand(self, x):
        x = self.call("unsqueeze", x, self.axis(x)) if len(x.shape) < 6 else x
        return self.call("expand", x, [3 if size == 1 and self.random.random() < 0.6 else size for size in x.shape])

    def join(self, x):
        return self.call("cat", [x, self.flip(x)], self.axis(x))

    def pad(self, x):
        return self.call("constant_pad_nd", x, self.random.choices(range(3), k=2 * (len(x.shape) - self.axis(x))), 1)

    def gather(self, x):
        axis = self.axis(x)
        index = self.array([self.random.choice(SIZES[:6])], INT64, 0, x.shape[axis])
        return self.call("index_select", x, axis, self.weight(index))

    def scatter(self, x):
        axis = self.axis(x)
        index = self.weight(self.array(x.shape, INT64, 0, x.shape[axis]))
        return self.call("scatter.src", x, axis, index, self.flip(x))

    def reduce(self, x):
        op = self.random.choice(["amax", "amin", "sum.dim_IntList"])
        return self.bounded(self.call(op, x, [*{self.axis(x), self.axis(x)}], True))

    def order(self, x):
        op, keep = self.random.choice([("argmax", [True]), ("cumsum", []), ("sort", [])])
        return self.bounded(self.call(op, x, self.axis(x), *keep)) if x.exact else x

    def product(self, x):
        weight = self.weight(self.array((self.random.choice(SIZES), x.shape[-1]), FLOAT32, -1, 2))
        return self.bounded(self.call("linear", self.call("_to_copy", x, FLOAT32), weight))

    def smooth(self, x):
        op, *rest = self.random.choice([("tanh",), ("sigmoid",), ("gelu",), ("_softmax", self.axis(x))])
        return self.call(op, self.call("_to_copy", x, FLOAT32), *rest, exact=False)


STEPS = [Builder.arithmetic] * 4 + [Builder.permute, Builder.reshape] * 2
STEPS += [Builder.choice, Builder.cast, Builder.slice, Builder.flip, Builder.expand, Builder.join, Builder.pad]
STEPS += [Builder.gather, Builder.scatter, Builder.reduce, Builder.order, Builder.product, Builder.smooth]


def random_program(seed, steps=14):
    """A program, and inputs for it."""
    builder = Builder(seed)
    sources = set()
    for _ in range(steps):
        small = [x for x in builder.values if np.prod(x.shape) <= MOST_ELEMENTS and x.shape] or builder.values[:1]
        source = builder.random.choice(small[-3:])
        sources.add(source)
        builder.values.append(builder.random.choice(STEPS)(builder, source))
    outputs = [x for x in builder.values[2:] if x not in sources or builder.random.random() < 0.1]
    outputs = outputs or builder.values[-1:]
    names = tuple(f"in{index}" for index in range(len(builder.inputs)))
    method = Method(
        "forward",
        inputs=tuple(Spec(name, x.dtype, x.shape) for name, x in zip(names, builder.inputs, strict=True)),
        outputs=tuple(Spec(f"out{index}", x.dtype, x.shape) for index, x in enumerate(outputs)),
        parameters=Tree("dict", (Tree("leaf"),) * len(names), names),
        returns=Tree("list", (Tree("leaf"),) * len(outputs)),
        calls=tuple(builder.calls),
        results=tuple(x.ref for x in outputs),
    )
    return Program({"forward": method}, builder.weights), builder.inputs
