"""From a graph to stages of launches. Nothing here touches the driver."""

from __future__ import annotations

from typing import NamedTuple

from devfw import kit
from devfw.ir import Graph
from devfw.kit import Kernel, Schedule
from devfw_vulkan import kernels
from devfw_vulkan.choices import Chooser
from devfw_vulkan.gates import fuse_gates
from devfw_vulkan.launch import Launch
from devfw_vulkan.linker import Shader
from devfw_vulkan.policy import ShaderPolicy
from devfw_vulkan.rewrites import legalize
from devfw_vulkan.stacks import overlap_layers


class Step(NamedTuple):
    kernel: Kernel
    launch: Launch
    shader: Shader
    problem: str  # What the tuner knows the kernel's configuration by, if it has a choice.

    @property
    def nbytes(self) -> int:
        return self.kernel.traffic(self.launch.buffers)

    @property
    def flops(self) -> int:
        node = self.kernel.anchor
        return (
            2 * node.size * node.inputs[0].shape[-1]
            if node is not None and node.op == "normed_matmul"
            else self.kernel.flops
        )


def schedule(graph: Graph, chooser: Chooser, *, fuse: bool) -> Schedule:
    scheduled = kit.schedule(legalize(overlap_layers(graph), chooser.device, fuse=fuse), ShaderPolicy(fusion=fuse))
    return fuse_gates(scheduled) if fuse else scheduled


def steps_of(kernel: Kernel, chooser: Chooser) -> list[Step]:
    asked = len(chooser.asked)
    launches = kernels.launches(kernel, chooser)
    problem = chooser.asked[-1][0] if len(chooser.asked) > asked else ""
    return [Step(kernel, launch, launch.shader(), problem) for launch in launches]
