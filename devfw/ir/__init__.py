"""The static graphs that backends run, and their meaning in numpy."""

from devfw.ir import dtypes, ops, opset
from devfw.ir.graph import Graph
from devfw.ir.interpreter import evaluate
from devfw.ir.node import Constant, Node, Scalar, Shape

__all__ = ["Constant", "Graph", "Node", "Scalar", "Shape", "dtypes", "evaluate", "ops", "opset"]
