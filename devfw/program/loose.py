"""Sizes that a file leaves open without an example, as ONNX does.

The name of such a size binds nothing: files give one name to sizes that differ, and run all the same. Its example is a
guess, which the model may reject.
"""

from devfw.program.data import Dim, Spec

_NO_LEAST = -1  # The mark of a loose size, in a field that every .dfw file and pickle has.


def loose(name: str, guess: int) -> Dim:
    return Dim(name, guess, _NO_LEAST)


UNNAMED = "?"
ANY_SHAPE = (loose("...", 1),)  # Of a tensor whose rank is open too.


def is_loose(size: int | Dim) -> bool:
    return isinstance(size, Dim) and size.min == _NO_LEAST


def is_guessed(spec: Spec) -> bool:
    """Whether the input has no real example."""
    return spec.scalar or any(map(is_loose, spec.shape))
