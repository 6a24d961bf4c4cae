"""What the Vulkan backend declines, and why."""

import math

from devfw.ir import Node, dtypes, opset
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.kernels import RULES, attention, gemm, windows

_FUSED = opset.POINTWISE | opset.VIEWS | opset.MOVES | {"size"}
_MAX_ELEMENTS = 2**31 - 1  # Shaders index in 32 bits.
_MAX_SOFTWARE_STEPS = 20_000  # Mesa ends an invocation's loops after 65,535 iterations in all.


def too_large(what: str, size: int, nbytes: int, device: Capabilities) -> str | None:
    if size > _MAX_ELEMENTS:
        return f"{what} has {size:,} elements, and the shaders count to {_MAX_ELEMENTS:,}"
    if nbytes > device.allocation_bytes:
        return f"{what} takes {nbytes:,} bytes, and the device allocates {device.allocation_bytes:,} at most"
    return None


def reason_against(node: Node, device: Capabilities) -> str | None:
    if node.op not in RULES and node.op not in _FUSED:
        return f"there is no shader for {node.op}"
    for x in (node, *node.inputs):
        if x.dtype == dtypes.FLOAT64:
            return "the shaders have no float64"
        if reason := too_large("a tensor", x.size, 0 if x.op == "expand" else x.nbytes, device):
            return reason
    if node.op == "attention" and not attention.fits(node, device):
        scores = math.prod(node.shape[:3]) * node.inputs[1].shape[2]
        return too_large("the score matrix of heads this wide", scores, 4 * scores, device)
    if node.op == "matmul" and node.dtype in dtypes.INTEGERS and node.size * node.inputs[0].shape[-1] > _MAX_ELEMENTS:
        return "the integer matmul is too large"
    direct = node.op == "pool" or (node.op == "conv" and not gemm.suits(node))
    if direct and device.software and windows.steps_per_result(node) > _MAX_SOFTWARE_STEPS:
        return "the window is too large for a software driver"
    return None
