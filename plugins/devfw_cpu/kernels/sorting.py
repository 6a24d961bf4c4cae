"""argsort, as a stable merge sort of each row."""

from devfw.ir.dtypes import INT64
from devfw_cpu.codegen.values import Pointer, Value
from devfw_cpu.kernels.access import Cursor, evaluate, finish
from devfw_cpu.kernels.step import Build, Step


def _smaller(a: Value, b: Value) -> Value:
    return (a < b) | (b.is_nan() & ~a.is_nan())


def _merge(code: Step, keys: Pointer, old: Pointer, new: Pointer, bounds: list[Value], descending: bool) -> None:
    """Merge the two sorted runs of positions that lie between three `bounds`."""
    start, middle, stop = bounds
    left, right = code.variable(start), code.variable(middle)
    with code.loop(start, stop) as slot:
        first, second = ((old + side.value.at_most(stop - 1)).load() for side in (left, right))
        a, b = (keys + first).load(), (keys + second).load()
        overtakes = _smaller(a, b) if descending else _smaller(b, a)
        from_right = (left.value >= middle) | ((right.value < stop) & overtakes)
        (new + slot).store(from_right.select(second, first))
        left.value += from_right.select(0, 1)
        right.value += from_right.select(1, 0)


def generate_argsort(build: Build) -> None:
    code, node = build.step(), build.anchor
    shape = (node.size // node.shape[-1], node.shape[-1])
    keys, length = code.scratch(node.inputs[0].dtype, shape[1]), code.size(shape[1])
    orders = code.scratch(INT64, 2 * shape[1])
    (span,) = code.divide(shape[:1], build.blocks(shape[:1], cost=32 * shape[1]))
    with code.loop(*span) as row:
        with code.loop(0, length) as position:
            (keys + position).store(evaluate(code, build.kernel.operands[0], Cursor(shape, (row, position))))
            (orders + position).store(position)
        run, current = code.variable(1), code.variable(0)
        with code.repeat_while(lambda: run.value < length):
            old, new = orders + current.value, orders + (length - current.value)
            with code.loop(0, length, run.value * 2) as start:
                bounds = [(start + run.value * runs).at_most(length) for runs in range(3)]
                _merge(code, keys, old, new, bounds, node.attrs["descending"])
            run.value *= 2
            current.value = length - current.value
        with code.loop(0, length) as position:
            finish(
                code, build.kernel.writes, Cursor(shape, (row, position)), (orders + current.value + position).load()
            )
