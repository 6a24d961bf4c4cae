"""Small graphs, each sized to reach one path of the kernels, and a way to run them on any code path."""

import ctypes
import mmap
import sys

import numpy as np

import devfw
from devfw.ir import Graph, evaluate, ops
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from devfw.store import Store
from devfw_cpu import dots
from devfw_cpu.host import Machine
from devfw_cpu.plan import Plan


class Maker:
    """Makes inputs and weights with seeded values."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.arrays = [], []

    def given(self, array):
        self.arrays.append(np.asarray(array))
        self.nodes.append(ops.placeholder(self.arrays[-1].shape, self.arrays[-1].dtype))
        return self.nodes[-1]

    def input(self, *shape, dtype=FLOAT32):
        return self.given(self.random.standard_normal(shape).astype(dtype))

    def weight(self, *shape, dtype=FLOAT32):
        return ops.constant(self.random.standard_normal(shape).astype(dtype))

    def graph(self, *outputs):
        return Graph(self.nodes, outputs)


def plan_for(graph, isa, threads=1, store=None, **changes):
    settings = {"l1_bytes": 32 << 10, "l2_bytes": 512 << 10, "winograd": True, "strassen": True}
    settings |= {"dot": dots.runnable(isa)[0], **changes}
    return Plan(graph, Machine(isa, threads, **settings), devfw.device("cpu"), store or Store(), fuse=True)


def fenced(array, *, at_end):
    """A copy that touches a page which may not be read, so that a stray access crashes."""
    if sys.platform == "win32":
        return array
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, pages + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - array.nbytes if at_end else 0)
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_close(graph, arrays, outputs):
    for got, expected in zip(outputs, evaluate(graph, arrays), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def linear(rows, depth, columns, dtype=FLOAT32):
    def make(m):
        product = ops.matmul(m.input(rows, depth, dtype=dtype), m.weight(depth, columns, dtype=dtype))
        bias, residual = m.weight(columns, dtype=product.dtype), m.input(rows, columns, dtype=product.dtype)
        return ops.maximum(product + bias + residual, 0)

    return make


def quantized(rows, depth, columns, bits, group):
    def make(m):
        codes = ops.constant(m.random.integers(0, 256, (columns, depth * bits // 8)), UINT8)
        weight = ops.dequantize(codes, m.weight(columns, depth // group, dtype=FLOAT16), bits=bits)
        return ops.matmul(m.input(rows, depth), ops.permute(weight, (1, 0)))

    return make


def conv(image, outputs, window, stride=1, padding=(1, 1), dilation=1, groups=1, fixed=True):
    def make(m):
        rank = len(window)
        weight = (m.weight if fixed else m.input)(outputs, *window, image[-1] // groups)
        y = ops.conv(m.input(*image), weight, [stride] * rank, [padding] * rank, [dilation] * rank, groups)
        return ops.maximum(y + m.weight(outputs), 0)

    return make


def attention(queries, keys, depth, mask=None, limits=None, dtype=FLOAT32):
    def make(m):
        q = m.input(2, 4, queries, depth, dtype=dtype)
        k, v = (m.input(2, 2, keys, size, dtype=dtype) for size in (depth, depth + 4))
        bias = (
            m.given(np.where(m.random.random(mask) < 0.3, -np.inf, m.random.random(mask)).astype(FLOAT32))
            if mask
            else None
        )
        limit = None if limits is None else m.given(np.asarray(limits, INT32))
        return ops.permute(ops.attention(q, k, v, 0.2, mask=bias, limit=limit), (0, 2, 1, 3))

    return make


def group_norm(m):
    groups = ops.reshape(ops.permute(m.input(2, 35, 36), (0, 2, 1)), (2, 3, -1))
    return ops.permute(ops.reshape(ops.norm(groups, 1e-5, center=True), (2, 36, 35)), (0, 2, 1)) * m.weight(36)


def scatter(size, count, columns, combine, unique=False):
    def make(m):
        places = m.random.permutation(size)[:count] if unique else m.random.integers(0, size, count) // 9 * 9
        indices = ops.expand(m.given(places[:, None]), (count, columns))
        return ops.scatter(m.input(size, columns), indices, m.input(count, columns), 0, combine, unique=unique)

    return make


CASES = {
    "matmul-ragged": linear(37, 45, 53),
    "matmul-narrow": linear(20, 9, 3),
    "matmul-deep": linear(13, 2101, 70),
    "matmul-in-registers": linear(1201, 23, 64),
    "matmul-strassen": linear(97, 384, 416),
    "matmul-strassen-deep": linear(98, 1088, 512),
    "matmul-float64": linear(17, 33, 21, FLOAT64),
    "matmul-float16": linear(19, 1030, 41, FLOAT16),
    "matmul-two-activations": lambda m: ops.matmul(m.input(3, 40, 50), ops.permute(m.input(3, 70, 50), (0, 2, 1))),
    "matmul-shared-panels": lambda m: ops.matmul(m.input(2, 300, 50), m.input(2, 50, 70)),
    "matmul-shared-narrow-panel": lambda m: ops.matmul(m.input(300, 21), m.input(21, 3)),
    "matmul-own-panels": lambda m: ops.matmul(m.input(2, 4, 2101), m.input(2, 2101, 70)),
    "matmul-own-narrow-panel": lambda m: ops.matmul(m.input(900, 4, 5), m.input(900, 5, 3)),
    "matmul-own-panels-in-registers": lambda m: ops.matmul(m.input(70, 24, 16), m.input(70, 16, 64)) + 1.0,
    "matmul-one-column": lambda m: ops.matmul(m.input(2, 3, 40001), m.input(2, 40001, 1)),
    "matmul-in-pieces": lambda m: ops.matmul(m.input(2, 5, 17_001), m.input(2, 17_001, 7)),
    "matmul-gram": lambda m: ops.matmul(ops.permute(x := m.input(16_384, 9, dtype=FLOAT16), (1, 0)), x),
    "matvec": linear(1, 300, 1000),
    "matvec-bfloat16": linear(3, 129, 75, BFLOAT16),
    "matvec-int4": quantized(1, 256, 100, 4, 32),
    "matvec-int4-rows": quantized(3, 1040, 37, 4, 1040),
    "matvec-int4-odd-group": quantized(2, 36, 20, 4, 6),
    "matvec-int8": quantized(2, 600, 70, 8, 600),
    "matmul-int4": quantized(21, 1152, 50, 4, 128),
    "matmul-int8": quantized(21, 70, 50, 8, 35),
    "conv-few-channels": conv((2, 41, 43, 3), 64, (5, 5), stride=2, padding=(2, 1)),
    "conv-many-taps": conv((1, 9, 8, 300), 20, (3, 3), stride=2),
    "conv-grouped-3d": conv((2, 5, 6, 7, 12), 30, (2, 3, 2), dilation=2, groups=3),
    "conv-varying-weight": conv((1, 30, 10), 19, (4,), fixed=False),
    "conv-own-panels": conv((1, 4, 4, 600), 38, (3, 3), stride=2, groups=2, fixed=False),
    "conv-shared-panels": conv((2, 13, 13, 9), 35, (2, 2), fixed=False),
    "winograd-4": conv((2, 13, 18, 21), 35, (3, 3)),
    "winograd-2": conv((3, 7, 6, 32), 16, (3, 3), padding=(0, 2)),
    "depthwise": conv((2, 9, 29, 37), 37, (3, 3), groups=37),
    "narrow-groups": conv((2, 7, 19, 36), 36, (3, 3), groups=9),
    "narrow-groups-of-two": conv((1, 23, 6), 6, (5,), stride=2, groups=3, fixed=False),
    "narrow-groups-of-eight": conv((1, 6, 9, 24), 24, (3, 3), stride=2, groups=3),
    "depthwise-strided": conv((1, 12, 40, 16), 16, (5, 5), stride=2, padding=(1, 2), groups=16),
    "depthwise-long": conv((2, 50, 6), 6, (15,), padding=(28, 0), dilation=2, groups=6, fixed=False),
    "attention": attention(45, 150, 20),
    "attention-shared-mask": attention(33, 40, 16, mask=(2, 1, 33, 40)),
    "attention-causal": attention(270, 300, 8, mask=(1, 4, 270, 300), limits=np.arange(270), dtype=FLOAT16),
    "attention-decode": attention(1, 90, 64, mask=(2, 1, 1, 90), limits=[[0], [71]], dtype=FLOAT16),
    "mean-of-image": lambda m: ops.reduce(m.input(3, 30, 30, 43), "sum", (1, 2)),
    "softmax": lambda m: ops.softmax(m.input(90, 301) * 3.0, -1),
    "norm": lambda m: ops.norm(m.input(70, 531) + 5.0, 1e-5, center=True) * m.weight(531),
    "group-norm": group_norm,
    "sum-in-pieces": lambda m: ops.reduce(m.input(70_001, 3), "sum", [0]),
    "scan-in-pieces": lambda m: ops.scan(m.given(m.random.integers(-9, 9, (2, 70_001))), "sum", 1),
    "scatter-rows": scatter(101, 3000, 24, "add"),
    "scatter-unique": scatter(50_001, 40_001, 1, "replace", unique=True),
    "gather-runs": lambda m: ops.gather(m.input(5, 101, dtype=FLOAT16), m.given(np.r_[3:0:-1, 0:101, 60:101]), 1),
    "every-other": lambda m: ops.strided_slice(m.input(3, 101), 1, 0, 51, 2) + 1.0,
    "pool": lambda m: ops.pool(m.input(2, 21, 23, 19), "max", (3, 3), (2, 2), [(1, 1)] * 2, (1, 1)),
    "transpose": lambda m: ops.permute(m.input(3, 131, 277), (0, 2, 1)) + 1.0,
    "channels-last": lambda m: ops.permute(m.input(2, 3, 70, 71), (0, 2, 3, 1)),
}


def case(name):
    maker = Maker()
    return maker.graph(CASES[name](maker)), maker.arrays
