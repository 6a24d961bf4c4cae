"""Lowerings for the calls in .pte files that ATen has no equivalent of. Importing this enters them in the table."""

from devfw.lowering.executorch import language, quantized, vulkan, vulkan_quantized, xnnpack

__all__ = ["language", "quantized", "vulkan", "vulkan_quantized", "xnnpack"]
