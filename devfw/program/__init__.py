"""A portable program: its data, the ways to walk and build one, quantization, and the `.dfw` file."""

from devfw.program.data import (
    Argument,
    Block,
    Call,
    Declaration,
    Dim,
    Method,
    Path,
    Program,
    Ref,
    Spec,
    StateRef,
    Tree,
    WeightRef,
)

__all__ = [
    "Argument",
    "Block",
    "Call",
    "Declaration",
    "Dim",
    "Method",
    "Path",
    "Program",
    "Ref",
    "Spec",
    "StateRef",
    "Tree",
    "WeightRef",
]
