"""Products of matrices and tensors."""

import functools
import math

from devfw.ir import Node, ops
from devfw.lowering.aten.common import absolute, along, equal, iota, pieces, require, select
from devfw.lowering.aten.products import wide_matmul
from devfw.lowering.aten.views import diagonal, transpose
from devfw.lowering.onnx.entry import MICROSOFT, onnx
from devfw.lowering.table import lowers

Term = tuple[Node, str]  # A tensor, with a letter for each axis.


@lowers("devfw.matrices_transposed")
def transposed(x: Node) -> Node:
    return transpose(x, -1, -2) if x.ndim > 1 else x


@onnx(MICROSOFT + "FusedMatMul", MICROSOFT + "TransposeMatMul")
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, swaps: int, has_rows_first: int) -> Node:
        x = ops.move_axis(x, 0, -2) if has_rows_first else x
        return transposed(x) if swaps else x

    return ops.cast(wide_matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha, a.dtype)


def _term(x: Node, letters: str) -> Term:
    """The axes under an ellipsis get letters that no equation has, counted from the last, as they broadcast."""
    hidden = x.ndim - len(letters.replace("...", ""))
    letters = letters.replace("...", "".join(chr(ord("0") - index) for index in range(hidden, 0, -1)))
    require(len(letters) == x.ndim, f"the equation does not fit {x}")
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        first = letters.index(repeated[0])
        x = diagonal(x, 0, first, letters.index(repeated[0], first + 1))
        letters = letters.replace(repeated[0], "", 2) + repeated[0]
    return x, letters


def _arranged(term: Term, *groups: str) -> Node:
    """The axes in the order of `groups`, with all others summed."""
    x, letters = term
    wanted = "".join(groups)
    x = ops.reduce(x, "sum", [axis for axis, letter in enumerate(letters) if letter not in wanted])
    kept = [letter for letter in letters if letter in wanted]
    return ops.permute(x, [kept.index(letter) for letter in wanted])


def _contracted(a: Term, b: Term, needed: str) -> Term:
    def having(term: Term, other: Term, *, shared: bool, kept: bool) -> str:
        return "".join(letter for letter in term[1] if (letter in other[1]) == shared and (letter in needed) == kept)

    batch, summed = having(a, b, shared=True, kept=True), having(a, b, shared=True, kept=False)
    rows, columns = having(a, b, shared=False, kept=True), having(b, a, shared=False, kept=True)
    left, right = _arranged(a, batch, rows, summed), _arranged(b, batch, columns, summed)
    inner = ops.broadcast_shapes(*(x.shape[x.ndim - len(summed) :] for x in (left, right)))
    outer = [x.shape[len(batch) : x.ndim - len(summed)] for x in (left, right)]

    def matrices(x: Node, own: tuple[int, ...]) -> Node:
        leading = x.shape[: len(batch)]
        return ops.reshape(ops.expand(x, leading + own + inner), (*leading, math.prod(own), math.prod(inner)))

    product = ops.cast(ops.matmul(matrices(left, outer[0]), transposed(matrices(right, outer[1]))), left.dtype)
    return ops.reshape(product, product.shape[:-2] + outer[0] + outer[1]), batch + rows + columns


@onnx("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_term(x, letters) for x, letters in zip(operands, given.split(","), strict=True)]
    hidden = "".join(sorted({letter for _, letters in terms for letter in letters if not letter.isalpha()}))
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    wanted, result = wanted.replace("...", hidden), terms[0]
    for index, term in enumerate(terms[1:], 2):
        result = _contracted(result, term, wanted + "".join(letters for _, letters in terms[index:]))
    return _arranged(result, wanted)


@onnx("Det")
def determinant(x: Node) -> Node:
    """Gaussian elimination, in which each step takes the largest pivot of the first column and drops that column."""
    rest, factors = ops.widen(x), list[Node]()
    for _ in pieces(x.shape[-1]):
        column = ops.narrow(rest, -1, 0, 1)
        best = ops.reduce(absolute(column), "argmax", [-2], keep=True)
        row = ops.gather_elements(rest, ops.expand(best, (*best.shape[:-1], rest.shape[-1])), -2)
        pivot = ops.narrow(row, -1, 0, 1)
        factors.append(ops.where(equal(best, 0), pivot, -pivot))
        is_best = equal(along(iota(rest.shape[-2], best.dtype), -2, x.ndim), best)
        rest = _without_first(ops.where(is_best, ops.narrow(rest, -2, 0, 1), rest), -2)
        rest = _without_first(rest - ops.where(equal(pivot, 0), 0, ops.narrow(rest, -1, 0, 1) / pivot) * row, -1)
    product = functools.reduce(Node.__mul__, factors, ops.full((*x.shape[:-2], 1, 1), 1, rest.dtype))
    return ops.cast(select(select(product, -1, 0), -1, 0), x.dtype)


def _without_first(x: Node, axis: int) -> Node:
    return ops.narrow(x, axis, 1, x.shape[axis] - 1)
