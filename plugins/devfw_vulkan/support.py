"""What the Vulkan backend declines, and why."""

from devfw.ir import Node, dtypes, opset
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.kernels import RULES, gemm, windows

_FUSED = opset.POINTWISE | opset.VIEWS | opset.MOVES
_MAX_ELEMENTS = 2**31 - 1  # Shaders index in 32 bits.
_MAX_SOFTWARE_STEPS = 20_000  # Mesa ends an invocation's loops after 65,535 iterations in all.


def reason_against(node: Node, device: Capabilities) -> str | None:
    if node.op not in RULES and node.op not in _FUSED:
        return f"there is no shader for {node.op}"
    for x in (node, *node.inputs):
        if x.dtype == dtypes.FLOAT64:
            return "the shaders have no float64"
        if x.size > _MAX_ELEMENTS:
            return f"a tensor has {x.size:,} elements, and the shaders count to {_MAX_ELEMENTS:,}"
        if x.op != "expand" and x.nbytes > device.allocation_bytes:
            return f"a tensor takes {x.nbytes:,} bytes, and the device allocates {device.allocation_bytes:,} at most"
    if node.op == "matmul" and node.dtype in dtypes.INTEGERS and node.size * node.inputs[0].shape[-1] > _MAX_ELEMENTS:
        return "the integer matmul is too large"
    direct = node.op == "pool" or (node.op == "conv" and not gemm.suits(node))
    if direct and device.software and windows.steps_per_result(node) > _MAX_SOFTWARE_STEPS:
        return "the window is too large for a software driver"
    return None
