"""Softmax, layer norm and RMS norm, along any one axis."""

import math

from devfw.ir import Node, dtypes, ops
from devfw.passes.patterns.matching import operand, quotient, reduced_axis, reduced_rows, scaled, with_number
from devfw.sizes import always


def _less_maximum(shifted: Node | None, axis: int | None) -> Node | None:
    """The `x` of `x - max(x)`. Without that step a large `x` overflows, where softmax would not."""
    if shifted is None or shifted.op != "sub" or axis is None:
        return None
    x, top = shifted.inputs
    return x if reduced_axis(top, "max", x) == axis else None


def _unpermuted(rows: Node | None) -> Node | None:
    return rows.inputs[0] if rows is not None and rows.op == "permute" else rows


def softmax(node: Node) -> Node | None:
    """`exp(y) / sum(exp(y))`, or `y - log(sum(exp(y)))`, where `y` is `x - max(x)`."""
    if node.op == "sub":
        total = operand(node.inputs[1], "log")
        powers = _unpermuted(reduced_rows(total, "sum"))
        if powers is None or operand(powers, "exp") is not node.inputs[0]:
            return None
    elif parts := quotient(node):
        powers, total = parts
    else:
        return None
    axis = reduced_axis(total, "sum", powers)
    x = _less_maximum(operand(powers, "exp"), axis)
    return None if x is None or axis is None or x.shape != node.shape else ops.softmax(x, axis, log=node.op == "sub")


def _averaged(node: Node) -> tuple[Node, float] | None:
    """The sum that `node` scales, and how many times the mean that makes. The length of the rows may vary."""
    found = scaled(node)
    total = found[0] if found else operand(node, "div")
    if (rows := reduced_rows(total, "sum")) is None or total is None:
        return None
    if found is not None:
        multiple = found[1] * rows.shape[-1]
        return total, 1 if _is_about_one(multiple) else multiple
    count = operand(node.inputs[1], "cast")
    is_mean = count is not None and count.op == "size" and always(count.attrs["value"], rows.shape[-1])
    return (total, 1) if is_mean else None


def _less_mean(y: Node, axis: int) -> Node | None:
    """The `x` of `x - mean(x)`."""
    mean = _averaged(y.inputs[1]) if y.op == "sub" else None
    return y.inputs[0] if mean and mean[1] == 1 and reduced_axis(mean[0], "sum", y.inputs[0]) == axis else None


def _is_about_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=1e-7)  # A constant 1 / n has been rounded to float32.


def norm(node: Node) -> Node | None:
    """`y / sqrt(factor * sum(y * y) + eps)`, where `y` may be centered, and may have been multiplied by a weight."""
    parts = quotient(node) if node.dtype in dtypes.FLOATS else None
    padded = with_number(operand(parts[1], "sqrt"), "add") if parts else None
    variance = _averaged(padded[0]) if padded and 0 <= padded[1] < math.inf else None
    if parts is None or padded is None or variance is None:
        return None
    (numerator, _), (_, eps), (total, multiple) = parts, padded, variance
    squares = _unpermuted(reduced_rows(total, "sum"))
    if squares is None or squares.op != "mul" or squares.inputs[0] is not squares.inputs[1]:
        return None
    y, axis = squares.inputs[0], reduced_axis(total, "sum", squares)
    weighted = numerator.op == "mul" and y in numerator.inputs
    if axis is None or y.shape != node.shape or not (numerator is y or weighted):
        return None

    # An unbiased variance is a multiple of the mean square, and the multiple can be taken out of the root.
    x = _less_mean(y, axis)
    rows = ops.norm(ops.move_axis(y if x is None else x, axis, -1), eps / multiple, center=x is not None)
    result = ops.move_axis(rows, -1, axis) * (1 / math.sqrt(multiple))
    return result if numerator is y else result * numerator.inputs[numerator.inputs[0] is y]
