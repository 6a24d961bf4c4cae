"""The ops that autograd calls, by the subject of their forward op.

Each gives every gradient that exists, whatever its `output_mask` says: a graph drops what nothing reads. Where an
element's gradient has several sources it gathers them, since a scatter whose indices repeat runs poorly in parallel.
"""

from devfw.lowering.aten.backward import (  # noqa: F401
    activations,
    attention,
    convolution,
    indexing,
    normalization,
    pooling,
    resizing,
    sampling,
)
