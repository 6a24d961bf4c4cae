"""Sizes that vary between calls, so that one plan serves many shapes.

Such a size travels through lowering, passes, fusion and the choice of kernels as a `Size`: an expression that has a
present value. Arithmetic extends the expression, a comparison records a guard, and any other use pins the value by a
guard. A plan serves all the sizes that meet its guards. So code that knows nothing of this is slow, but right.
"""

from devfw.sizes.guards import Guards, is_recording, optional, unguarded
from devfw.sizes.numbers import (
    Number,
    Size,
    always,
    apply,
    bucket,
    is_size,
    may_shape,
    now,
    pinned,
    reader,
    varies,
)
from devfw.sizes.symbols import Symbols

__all__ = [
    "Guards",
    "Number",
    "Size",
    "Symbols",
    "always",
    "apply",
    "bucket",
    "is_recording",
    "is_size",
    "may_shape",
    "now",
    "optional",
    "pinned",
    "reader",
    "unguarded",
    "varies",
]
