import json
from array import array

import pytest

from devfw_vulkan import linker
from scripts import build_shaders


def test_the_spirv_was_built_from_the_present_sources():
    built_from = json.loads(build_shaders.MANIFEST.read_text(encoding="utf-8"))
    assert built_from == build_shaders.fingerprints(), "run python scripts/build_shaders.py"
    assert {path.stem for path in build_shaders.OUTPUT.glob("*.spv")} == set(built_from)


@pytest.mark.parametrize("name", ["gemm", "gemm_cooperative", "attention", "attention_cooperative"])
def test_the_barriers_around_the_counter_of_split_tiles_order_buffers(name):
    control_barrier, constant, uniform_memory = 224, 43, 0x40
    module = linker._module(name)
    numbers = {part[2]: part[3] for part in module.preamble if linker._opcode(part) == constant}
    called = module.by_name["arrives_last"].callees
    code = sum(
        (module.functions[key].code for key in called), array("I", [0] * 5) + module.by_name["arrives_last"].code
    )
    semantics = [numbers[part[3]] for part in linker._instructions(code) if linker._opcode(part) == control_barrier]
    assert semantics and all(flags & uniform_memory for flags in semantics)
