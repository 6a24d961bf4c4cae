"""The meaning of ATen calls in the IR, by subject. Importing this fills the table. Nothing here imports torch.

A lowering follows torch's type promotion. On halves it computes in float32 and rounds once. Pointwise ops, views and
gathers fuse into their neighbours, so lowerings use them freely and are sparing with reductions and joins.
"""

from devfw.lowering.aten import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    bags,
    boxes,
    caches,
    complex_math,
    complex_parts,
    control,
    convolution,
    counted,
    creation,
    distances,
    distributions,
    dropout,
    flow,
    fourier,
    indexing,
    joins,
    logic,
    losses,
    normalization,
    optimizers,
    ordering,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
    scatters,
    special,
    spectra,
    transcendental,
    transformer,
    views,
)
