"""The meaning of ONNX's operators in the IR, where no ATen call has it. Nothing here imports `onnx`."""

from devfw.lowering.onnx import (  # noqa: F401
    arithmetic,
    attention,
    boxes,
    indexing,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    windows,
)
