"""Operands of a product that lie in memory across its depth. See shaders/lib/gemm_across.glsl."""

import math
from typing import NamedTuple

from devfw.ir import Node
from devfw.kit import Expr, Layout, always, reindex
from devfw_vulkan import expressions
from devfw_vulkan.launch import Launch


class Across(NamedTuple):
    """An operand by the index that the shader's hook takes, and how many rows one read gives."""

    value: Expr
    width: int

    def describe(self, launch: Launch, name: str) -> None:
        launch.constants[f"ACROSS_{name.upper()}"] = self.width
        expressions.read_quad(launch, f"read_{name}_across", self.value, self.width)


def across(node: Node, position: int, operand: Expr) -> Across | None:
    """For an input of a matmul or a convolution, if it is one load whose rows are neighbours."""
    x = node.inputs[position]
    if operand.plain is None or x.op == "constant":
        return None
    if node.op == "matmul":
        batch, (depth, columns) = math.prod(node.inputs[1].shape[:-2]), node.inputs[1].shape[-2:]
        rows = columns if position else x.size // depth // batch
    else:
        batch = node.attrs["groups"] if position else 1
        rows, depth = x.shape[0] // batch, x.size // x.shape[0]
    turned = Layout.of([(batch, rows * depth), (depth, 1), (rows, depth)])
    moved = [operand] if (node.op, position) == ("matmul", 1) else reindex([operand], turned)
    place = moved[0].plain if moved else None
    if not moved or place is None or rows == 1 or not place.layout.dims or not always(place.layout.dims[-1][1], 1):
        return None
    if always(rows % 4, 0):
        return Across(moved[0], 4)
    return None if (node.op, position) == ("conv", 0) else Across(moved[0], 1)  # Four pictures share one window.
