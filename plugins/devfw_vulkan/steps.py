"""From a graph to stages of launches. Nothing here touches the driver."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from devfw import fusion
from devfw.fusion import Kernel, Schedule
from devfw.ir import Graph
from devfw_vulkan import kernels
from devfw_vulkan.choices import Chooser
from devfw_vulkan.launch import Launch
from devfw_vulkan.linker import Shader
from devfw_vulkan.policy import ShaderPolicy
from devfw_vulkan.rewrites import legalize


class Step(NamedTuple):
    kernel: Kernel
    launch: Launch
    shader: Shader
    problem: str  # What the tuner knows the kernel's configuration by, if it has a choice.

    @property
    def nbytes(self) -> int:
        """The memory traffic if every operand crosses once. A table counts only as far as it is gathered."""
        touched = {write.place.buffer: write.place.layout.size for write in self.kernel.writes}
        touched |= {place.buffer: place.layout.size for place in fusion.places(self.kernel.expressions())}
        if self.kernel.op == "scatter":
            touched[self.kernel.writes[0].place.buffer] = self.kernel.size
        return sum(min(b.size, touched.get(b, b.size)) * b.dtype.itemsize for b in self.launch.buffers)


Stage = list[Step]  # Steps that run at once, between two barriers.


def schedule(graph: Graph, chooser: Chooser, *, fuse: bool) -> Schedule:
    return fusion.schedule(legalize(graph, chooser.device, fuse=fuse), ShaderPolicy(fusion=fuse))


def stages(scheduled: Schedule, chooser: Chooser) -> list[Stage]:
    def steps(kernel: Kernel) -> list[Step]:
        asked = len(chooser.asked)
        launches = kernels.launches(kernel, chooser)
        problem = chooser.asked[-1][0] if len(chooser.asked) > asked else ""
        return [Step(kernel, launch, launch.shader(), problem) for launch in launches]

    return [
        [step for step in stage if step]
        for level in scheduled.levels
        for stage in itertools.zip_longest(*map(steps, level))
    ]
