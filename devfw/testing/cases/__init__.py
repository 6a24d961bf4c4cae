"""Graphs that cover every op and type of the IR."""

from devfw.testing.cases import composite, heavy, moves, packed, pointwise, rows
from devfw.testing.cases.case import Case

CASES: dict[str, Case] = {
    case.name: case for module in (pointwise, moves, rows, heavy, packed, composite) for case in module.cases()
}

__all__ = ["CASES", "Case"]
