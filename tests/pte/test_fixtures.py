"""Every file from the real exporter gives eager PyTorch's answers."""

import subprocess
import sys
from pathlib import Path

import pytest

import devfw
from tests.pte.samples import IN_FLOAT64, RUNNABLE, assert_right, pte

pytestmark = pytest.mark.filterwarnings("ignore:the program is annotated")

# Compiling kernels takes most of the time, so by default the other files run only on `reference`, in the next test.
QUICK = {"cnn_xnnpack", "encoder_vulkan", "kvcache_xnnpack", "dtypes_portable", "cond_portable", "groups_xnnpack"}
QUICK |= {"counts_portable", "sequences_portable", "indices_vulkan_0.4.0", "cached_vulkan_0.6.0"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in RUNNABLE])
def test_a_pte_gives_the_right_answers(name, device, recwarn):
    program = devfw.Program.read(pte(name))
    with devfw.compile(program, device=device, strict=name not in IN_FLOAT64) as model:
        assert_right(name, model, program)


@pytest.mark.parametrize("name", RUNNABLE)
def test_conversion_to_dfw_changes_nothing(name, tmp_path):
    original = devfw.Program.read(pte(name))
    original.save(tmp_path / "model.dfw")
    program = devfw.Program.read(tmp_path / "model.dfw")
    assert program.methods == original.methods
    for either in (original, program):
        with devfw.compile(either, device="reference", strict=True) as model:
            assert_right(name, model, either)


_WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, executorch=None)  # Importing either now fails.
import devfw
from tests.pte.samples import IN_FLOAT64, RUNNABLE, assert_right, pte

device, converted = sys.argv[1:]
for name in RUNNABLE:
    devfw.Program.read(pte(name)).save(converted)
    for path in (pte(name), converted):
        with devfw.load(path, device=device, strict=name not in IN_FLOAT64) as model:
            assert_right(name, model, devfw.Program.read(path))
"""


@pytest.mark.slow
def test_both_formats_run_without_torch(device, tmp_path):
    if device.startswith("cuda"):
        pytest.skip("its kernels are torch's")
    command = [sys.executable, "-c", _WITHOUT_TORCH, device, tmp_path / "model.dfw"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
