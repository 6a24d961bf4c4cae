"""Seeded random programs over a tensor [batch, length, channels], of which the first two sizes vary.

Each step takes such a tensor and gives another, and is valid for any sizes, as an exported model's calls are.
"""

import random

import numpy as np

from devfw.ir.dtypes import FLOAT32, FLOAT64, INT64
from devfw.program import Dim, Method, Program, Ref, Spec, Tree, WeightRef
from devfw.program.builder import Builder

CHANNELS = (1, 3, 4, 8, 12, 16, 20, 32, 48)
# 0, 1, primes, and both sides of the vectors, the tiles, the buckets and the limits of the kernels' rules.
BATCHES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9)
LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 47, 48, 63, 64, 65, 127, 128, 129, 257)
LONG_LENGTHS = (1023, 1025, 4096, 4099, 16383, 16385, 17408)


class Writer:
    def __init__(self, seed, *, long):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.weights = Builder(3), {}
        self.first_channels = self.channels = self.random.choice(CHANNELS[:4] if long else CHANNELS)
        # The others take memory or time that grows with the square of the length.
        self.steps = LINEAR_STEPS if long else LINEAR_STEPS + SQUARE_STEPS

    def call(self, op, *args):
        return self.builder.call(
            op if op.startswith("operator.") else f"aten.{op}{'' if '.' in op else '.default'}", *args
        )

    def size(self, x, axis):
        return self.call("sym_size.int", x, axis)

    def weight(self, *shape):
        values = self.numbers.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        self.weights[name := f"w{len(self.weights)}"] = values.astype(FLOAT32)
        return WeightRef(name)

    def swap(self, x, first=1, second=2):
        return self.call("transpose.int", x, first, second)

    def linear(self, x):
        before, self.channels = self.channels, self.random.choice(CHANNELS)
        y = self.call("linear", x, self.weight(self.channels, before), self.weight(self.channels))
        return self.call(self.random.choice(["relu", "tanh", "alias"]), y)

    def deep_linear(self, x):
        wide = self.call("linear", x, self.weight(384, self.channels), None)
        return self.call(
            "linear", self.call("linear", wide, self.weight(384, 384), None), self.weight(self.channels, 384), None
        )

    def conv(self, x):
        taps, stride, groups = (
            self.random.choice((1, 2, 3, 5)),
            self.random.choice((1, 2)),
            self.random.choice((1, self.channels)),
        )
        weight = self.weight(self.channels, self.channels // groups, taps)
        return self.swap(self.call("conv1d", self.swap(x), weight, None, (stride,), (taps // 2,), (1,), groups))

    def as_picture(self, x, apply):
        """The two sizes that vary as the height and the width."""
        picture = apply(self.call("unsqueeze", self.call("permute", x, (2, 0, 1)), 0))
        return self.call("permute", self.call("squeeze.dim", picture, 0), (1, 2, 0))

    def conv2d(self, x):
        taps, stride, groups = (
            self.random.choice((1, 3, 3)),
            self.random.choice((1, 1, 2)),
            self.random.choice((1, 1, self.channels)),
        )
        weight, geometry = (
            self.weight(self.channels, self.channels // groups, taps, taps),
            ((stride,), (taps // 2,), (1,)),
        )
        return self.as_picture(x, lambda picture: self.call("conv2d", picture, weight, None, *geometry, groups))

    def transposed_conv(self, x):
        weight = self.weight(self.channels, self.channels, 3)
        return self.swap(self.call("conv_transpose1d", self.swap(x), weight, None, (2,), (1,), (1,), 1, (1,)))

    def pool(self, x):
        ceil, counts_padding = self.random.random() < 0.3, self.random.random() < 0.5
        op, last = self.random.choice([("max_pool2d", ((1,), ceil)), ("avg_pool2d", (ceil, counts_padding, None))])
        return self.as_picture(x, lambda picture: self.call(op, picture, (3,), (2,), (1,), *last))

    def adaptive_pool(self, x):
        return self.swap(self.call("adaptive_avg_pool1d", self.swap(x), (self.random.choice((1, 3, 4)),)))

    def resize(self, x):
        size = (self.call("operator.add", self.size(x, 1), self.random.randint(1, 9)),)
        op, *rest = self.random.choice(
            [
                ("upsample_nearest1d.vec", size, None),
                ("upsample_nearest1d.vec", None, (2.0,)),
                ("upsample_linear1d.vec", size, False, None),
            ]
        )
        return self.swap(self.call(op, self.swap(x), *rest))

    def norm(self, x):
        if self.channels > 1 and self.random.random() < 0.5:
            return self.call("layer_norm", x, (self.channels,), self.weight(self.channels), None, 0.1, True)
        return self.swap(
            self.call("group_norm", self.swap(x), self.random.choice((1, self.channels)), None, None, 0.1, True)
        )

    def softmax(self, x):
        return self.call("softmax.int", x, self.random.randrange(3), None)

    def less_mean(self, x):
        return self.call(
            "sub.Tensor", x, self.call("mean.dim", x, self.random.choice([(0,), (1,), (0, 1)]), True, None), 1
        )

    def running_sum(self, x):
        return self.call("tanh", self.call("mul.Tensor", self.call("cumsum", x, self.random.randrange(2), None), 0.01))

    def sort(self, x):
        return self.builder.call_for(2, "aten.sort.default", x, 1, False)[0]

    def cut(self, x):
        bounds = self.random.choice([(1, None, 1), (None, -1, 1), (None, None, 2), (-9, None, 1), (None, 40, 3)])
        return self.call("slice.Tensor", x, 1, *bounds)

    def join(self, x):
        axis = self.random.randrange(3)
        self.channels *= 2 if axis == 2 else 1
        return self.call("cat", (x, self.call("flip", x, (self.random.randrange(2),))), axis)

    def pad(self, x):
        mode = self.random.choice(["constant", "replicate"])
        return self.swap(
            self.call("pad", self.swap(x), (self.random.randrange(3), self.random.randrange(3)), mode, None)
        )

    def trade_axes(self, x):
        if self.random.random() < 0.5:
            return self.swap(x, 0, 1)
        return self.call("view", x, (self.size(x, 1), self.size(x, 0), self.channels))

    def roll(self, x):
        return self.call("roll", x, (self.random.choice((1, -2, Ref(1))),), (1,))

    def positions(self, x):
        steps = self.call("arange.start_step", Ref(1), self.call("operator.add", self.size(x, 1), Ref(1)), 1, INT64)
        return self.call(
            "add.Tensor",
            x,
            self.call("embedding", self.weight(7, self.channels), self.call("remainder.Scalar", steps, 7)),
            1,
        )

    def numbers_as_data(self, x):
        scale = self.call(
            "operator.truediv", Ref(2), self.call("operator.sqrt", self.call("operator.add", self.size(x, 1), 1))
        )
        return self.call("add.Tensor", self.call("mul.Tensor", x, scale), Ref(1), 0.1)

    def overwrite(self, x):
        rows = self.call("slice.Tensor", x, 1, 1, None, 2)
        return self.call("slice_scatter", x, self.call("neg", rows), 1, 1, None, 2)

    def attention(self, x):
        heads = self.random.choice([count for count in (1, 2, 4) if self.channels % count == 0])
        split = (self.size(x, 0), self.size(x, 1), heads, self.channels // heads)
        projections = (self.call("linear", x, self.weight(self.channels, self.channels), None) for _ in range(3))
        q, k, v = (self.swap(self.call("view", y, split)) for y in projections)
        kind = self.random.choice(["plain", "causal", "masked", "spelled"])
        if kind == "spelled":
            mixed = self.call(
                "matmul", self.call("softmax.int", self.call("matmul", q, self.swap(k, 2, 3)), -1, None), v
            )
        else:
            mask = (
                self.call("view", self.call("select.int", x, 2, 0), (split[0], 1, 1, split[1]))
                if kind == "masked"
                else None
            )
            mixed = self.call("scaled_dot_product_attention", q, k, v, mask, 0.0, kind == "causal", None, False)
        return self.call("reshape", self.swap(mixed), (*split[:2], self.channels))

    def gram(self, x):
        squares = self.call("tril", self.call("tanh", self.call("bmm", x, self.swap(x))), 0)
        return self.call("tanh", self.call("bmm", squares, x))

    def program(self):
        x, earlier = Ref(0), []
        for step in self.random.choices(self.steps, k=self.random.randint(2, 5)):
            earlier.append(x := step(self, x))
        results = (x, self.random.choice(earlier))
        inputs = (
            Spec("x", FLOAT32, (Dim("batch", 2), Dim("length", 11), self.first_channels)),
            Spec("count", INT64, (), scalar=True),
            Spec("factor", FLOAT64, (), scalar=True),
        )
        leaves = (Tree("leaf"),) * 3
        parameters = Tree("dict", leaves, ("x", "count", "factor"))
        outputs = (Spec("out", FLOAT32, ()),) * 2
        method = Method(
            "forward", inputs, outputs, parameters, Tree("tuple", leaves[:2]), tuple(self.builder.calls), results
        )
        return Program({"forward": method}, self.weights)


LINEAR_STEPS = [
    *(Writer.linear, Writer.conv, Writer.conv2d, Writer.transposed_conv, Writer.pool, Writer.adaptive_pool),
    *(Writer.resize, Writer.norm, Writer.softmax, Writer.less_mean, Writer.running_sum, Writer.sort, Writer.cut),
    *(Writer.join, Writer.pad, Writer.roll, Writer.positions, Writer.numbers_as_data, Writer.overwrite),
]
SQUARE_STEPS = [Writer.attention, Writer.attention, Writer.gram, Writer.trade_axes, Writer.deep_linear, Writer.conv2d]


def random_case(seed, count):
    """A program, and the arguments of `count` calls."""
    long = seed % 8 == 7
    writer = Writer(seed, long=long)
    program, calls = writer.program(), []
    for _ in range(count):
        batch = writer.random.choice(BATCHES[:6] if long else BATCHES)
        length = writer.random.choice(LONG_LENGTHS + LENGTHS[-2:] if long else LENGTHS)
        x = writer.numbers.standard_normal((batch, length, writer.first_channels)).astype(FLOAT32)
        calls.append((x, writer.random.randrange(6), writer.random.uniform(-2, 2)))
    return program, calls
