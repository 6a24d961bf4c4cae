"""Seeded layers of odd sizes between random views, with small caches so that every kind of block is split."""

import numpy as np
import pytest

from devfw.ir import ops
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32
from devfw_cpu import isa
from tests.cpu.graphs import Maker, assert_close, fenced, plan_for


class RandomLayers(Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick(FLOAT32, FLOAT32, FLOAT32, FLOAT16, BFLOAT16, FLOAT64)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, most):
        return self.pick(int(self.random.integers(1, most + 1)), 1 << int(self.random.integers(most.bit_length())))

    def operand(self, *shape, dtype=None):
        """A tensor of this shape that may be a weight, or lie in memory in some other way."""
        dtype, axis = dtype or self.dtype, int(self.random.integers(len(shape)))
        order = self.random.permutation(len(shape))

        def resized(size):
            return self.input(*shape[:axis], size, *shape[axis + 1 :], dtype=dtype)

        return self.pick(
            lambda: self.input(*shape, dtype=dtype),
            lambda: self.weight(*shape, dtype=dtype),
            lambda: ops.permute(self.input(*(shape[i] for i in order), dtype=dtype), np.argsort(order)),
            lambda: ops.strided_slice(resized(2 * shape[axis] + 1), axis, 1, shape[axis], self.pick(1, 2)),
            lambda: ops.flip(resized(shape[axis]), axis),
            lambda: ops.expand(resized(1), shape),
        )()

    def epilogue(self, y):
        axis = int(self.random.integers(y.ndim))
        return self.pick(
            lambda: y * self.weight(y.shape[-1], dtype=y.dtype),
            lambda: y + self.operand(*y.shape, dtype=y.dtype),
            lambda: ops.permute(y, self.random.permutation(y.ndim)),
            lambda: ops.concat([self.operand(*y.shape, dtype=y.dtype), y], axis),
            lambda: ops.reshape(y, y.shape[::-1]),
        )()

    def matmul(self):
        batch, rows, depth, columns = self.size(3), self.size(130), self.size(600), self.size(600)
        return ops.matmul(self.operand(batch, rows, depth), self.operand(*self.pick((), (batch,)), depth, columns))

    def _sliding(self, rank):
        window, stride, dilation = (
            [self.pick(*choices) for _ in range(rank)] for choices in ((1, 2, 3, 5), (1, 2, 3), (1, 1, 2))
        )
        if rank == 2 and self.pick(True, False):
            window, stride, dilation = [3, 3], [1, 1], [1, 1]
        padding = [(self.pick(0, 1, 2, 6), self.pick(0, 1, 3)) for _ in range(rank)]
        sizes = [(w - 1) * d + self.size(48 // rank**2 + 6) for w, d in zip(window, dilation, strict=True)]
        return sizes, window, (stride, padding, dilation)

    def conv(self):
        sizes, window, sliding = self._sliding(self.pick(1, 2, 2, 3))
        groups, depth, outputs = self.pick((1, self.size(40), self.size(70)), (self.size(40), 1, 1), (3, 5, 9))
        x = self.operand(self.size(2), *sizes, groups * depth)
        return ops.conv(
            x,
            self.pick(self.operand, lambda *s: self.weight(*s, dtype=x.dtype))(groups * outputs, *window, depth),
            *sliding,
            groups,
        )

    def pool(self):
        sizes, window, sliding = self._sliding(self.pick(1, 2, 3))
        return ops.pool(self.operand(self.size(2), *sizes, self.size(40)), "sum", window, *sliding)

    def attention(self):
        batch, groups, sharing, queries, keys, depth = map(self.size, (2, 2, 3, 70, 300, 70))
        q = self.operand(batch, groups * sharing, queries, depth)
        k, v = (self.operand(batch, groups, keys, size) for size in (depth, self.size(70)))
        mask = self.operand(self.pick(1, batch), self.pick(1, q.shape[1]), self.pick(1, queries), keys)
        limit = self.given(self.random.integers(-1, keys + 2, (batch, queries)).astype(INT32))
        extras = {"mask": self.pick(None, mask), "limit": self.pick(None, limit), "softcap": self.pick(0, 0, 2)}
        return ops.attention(q, k, v, depth**-0.5, **extras)

    def row_op(self):
        x = ops.widen(self.operand(self.size(5), self.size(70), self.size(70)))
        x, axis = self.pick(x, x * x), self.pick(0, 1, 2)
        return self.pick(
            lambda: ops.softmax(x, axis, log=self.pick(True, False)),
            lambda: ops.norm(ops.move_axis(x, axis, -1), 0.1, center=False),
            lambda: ops.reduce(x, self.pick("sum", "max", "min"), {axis, self.pick(0, 1, 2)}),
            lambda: ops.cast(ops.reduce(x, "argmax", [axis]), x.dtype),
            lambda: ops.scan(x, "sum", axis),
        )()


def check(seed):
    m = RandomLayers(seed)
    layer = m.pick(m.matmul, m.conv, m.conv, m.pool, m.attention, m.row_op)()
    graph = m.graph(m.epilogue(m.epilogue(layer)), *m.pick((), (), (layer,)))
    path, cache = m.pick(*isa.runnable().values()), m.pick(1 << 13, 1 << 19)
    plan, at_end = plan_for(graph, path, m.pick(1, 3, 16), l2_bytes=cache), m.pick(True, False)
    assert_close(graph, m.arrays, plan.run([fenced(array, at_end=at_end) for array in m.arrays]))


@pytest.mark.parametrize("seed", range(40))
def test_a_few(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 1000))
def test_many(seed):
    check(seed)
