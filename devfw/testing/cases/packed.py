"""Products with quantized weights. To a backend that does not look behind them, they are plain constants."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT8, DType
from devfw.testing.cases.case import Case, Draw, family


class Form(NamedTuple):
    """`block` is how many groups share a step where scales and offsets are packed too. If not, they are `numbers`."""

    bits: int
    group: int
    has_offsets: bool = False
    block: int = 0
    numbers: DType = FLOAT16


FORMS = {
    "int4_offsets": Form(4, 32, True),
    "int4_blocks": Form(4, 32, True, block=3),
    "int4_short_groups": Form(4, 16, True, numbers=FLOAT32),
    "int4_odd_groups": Form(4, 6, True),
    "int5": Form(5, 32),
    "int5_blocks": Form(5, 32, True, block=9),
    "int6_blocks": Form(6, 16, block=6),
    "int8_offsets": Form(8, 288, True, numbers=FLOAT32),
}


def packed_weight(draw: Draw, form: Form, columns: int, depth: int) -> Node:
    """A [depth, columns] weight of random codes."""

    def codes(bits: int, count: int) -> Node:
        return ops.cast(draw.weight((columns, count * bits // 8), INT32) * 37 & 255, UINT8)

    def numbers(size: float) -> Node:
        groups = depth // form.group
        if not form.block:
            return ops.cast(draw.weight((columns, groups)) * size, form.numbers)
        steps = ops.cast(draw.weight((columns, groups // form.block)) * (size / 64), form.numbers)
        return ops.dequantize(codes(8, groups), steps, bits=8)

    weight = ops.dequantize(
        codes(8 if form.bits == 8 else 4, depth),
        numbers(2.0**-form.bits),
        bits=form.bits,
        offsets=numbers(0.25) if form.has_offsets else None,
        high=codes(form.bits - 4, depth) if form.bits in (5, 6) else None,
    )
    return ops.permute(weight, (1, 0))


def _product(draw: Draw, form: Form, rows: int, dtype: DType) -> Node:
    return ops.matmul(draw.input((rows, 288), dtype), ops.cast(packed_weight(draw, form, 42, 288), dtype))


def _uneven_rows(draw: Draw, dtype: DType) -> Node:
    """As in a language model, one value dwarfs its neighbours. Another stretch is all zeros."""
    x = draw.values((2, 288))
    x[:, 5], x[:, 64:128] = 300, 0
    weight = packed_weight(draw, FORMS["int4_blocks"], 42, 288)
    return ops.matmul(draw.given(x, dtype), ops.cast(weight, dtype))


def _normed(draw: Draw, form: Form, rows: int) -> Node:
    x = ops.norm(draw.input((rows, 2304)), 1e-5, center=False) * draw.weight((2304,))
    return ops.matmul(x, packed_weight(draw, form, 10, 2304))


def _nan_row(draw: Draw, bits: int) -> Node:
    x = draw.values((2, 288))
    x[1, 77] = np.nan
    return ops.matmul(draw.given(x), packed_weight(draw, Form(bits, 32), 42, 288))


def cases() -> Iterator[Case]:
    for (name, form), (first, second) in zip(FORMS.items(), itertools.cycle([(FLOAT32, FLOAT16), (FLOAT16, FLOAT32)])):
        yield from family(f"matmul-packed-{name}", _product, {"few": (form, 2, first), "many": (form, 35, second)})
    yield from family("matmul-packed-uneven", _uneven_rows, {"float32": (FLOAT32,), "float16": (FLOAT16,)})
    yield from family(
        "matmul-packed-normed", _normed, {"row": (FORMS["int4_blocks"], 1), "rows": (FORMS["int6_blocks"], 3)}
    )
    yield from family("matmul-packed-nan", _nan_row, {"int4": (4,), "int8": (8,)}, optional=True)
