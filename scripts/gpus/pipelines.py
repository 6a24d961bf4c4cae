"""What a GPU's compiler makes of the kernels that devfw's rules choose for that GPU."""

import functools
import hashlib
import pickle
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from devfw.ir import Graph
from devfw_vulkan import steps
from devfw_vulkan.calibration import Findings, corrected
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.linker import Shader
from scripts.gpus import assembly, drivers


class Pipeline(NamedTuple):
    name: str
    detail: str
    width: int  # Of a subgroup.
    registers: int
    spills: int
    spills_in_loops: int
    instructions: int
    loop: assembly.Loop
    seconds: float
    listing: Path  # The assembly.


def _ask(gpu: str, shaders: Sequence[Shader]) -> Any:
    command, given = [sys.executable, "-m", "scripts.gpus.compiler"], pickle.dumps(shaders)
    child = subprocess.run(command, input=given, env=drivers.environment(gpu), capture_output=True)
    if child.returncode:
        raise RuntimeError(f"the compiler of {gpu} ended with status {child.returncode}:\n{child.stderr.decode()}")
    return pickle.loads(child.stdout)


@functools.cache
def attributes(gpu: str) -> Mapping[str, Any]:
    return _ask(gpu, [])[0]


def capabilities(gpu: str) -> Capabilities:
    """As the family's rules have them: nothing can be timed."""
    return corrected(Capabilities.of(attributes(gpu), attributes(gpu), cooperative=True), Findings())


def steps_for(graphs: Iterable[Graph], chooser: Chooser) -> list[steps.Step]:
    kernels = (kernel for graph in graphs for kernel in steps.schedule(graph, chooser, fuse=True).kernels)
    return [step for kernel in kernels for step in steps.steps_of(kernel, chooser)]


def _cache_path(gpu: str, shader: Shader) -> Path:
    module = (resources.files("devfw_vulkan") / "spirv" / f"{shader.name}.spv").read_bytes()
    return drivers.HOME / "compiled" / gpu / hashlib.sha256(module + repr(shader).encode()).hexdigest()[:16]


def compiled(gpu: str, wanted: Iterable[steps.Step]) -> dict[Shader, Pipeline]:
    """One entry for each distinct shader. Only those that have changed are compiled."""
    details = {step.shader: step.launch.detail for step in wanted}
    paths = {shader: _cache_path(gpu, shader) for shader in details}
    if missing := [shader for shader, path in paths.items() if not path.exists()]:
        for shader, (statistics, text, seconds) in zip(missing, _ask(gpu, missing)[1], strict=True):
            paths[shader].parent.mkdir(parents=True, exist_ok=True)
            paths[shader].with_suffix(".s").write_text(text)
            paths[shader].write_bytes(pickle.dumps((statistics, seconds)))
    return {shader: _read(shader.name, details[shader], path) for shader, path in paths.items()}


def _read(name: str, detail: str, path: Path) -> Pipeline:
    (statistics, seconds), listing = pickle.loads(path.read_bytes()), path.with_suffix(".s")
    if "VGPRs" in statistics:
        counts = (
            statistics["VGPRs"],
            statistics["Spilled VGPRs"] + statistics["Spilled SGPRs"],
            statistics["Instructions"],
        )
    else:
        counts = statistics["Max live registers"], statistics["Spill Count"], statistics["Instruction Count"]
    (registers, spills, instructions), text = counts, listing.read_text()
    in_loops, loop = assembly.spills_in_loops(text), assembly.inner_loop(text)
    return Pipeline(
        name, detail, statistics["Width"], registers, spills, in_loops, instructions, loop, seconds, listing
    )
