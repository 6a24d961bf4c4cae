"""Every file from the real exporter gives eager PyTorch's answers."""

import subprocess
import sys
from pathlib import Path

import pytest

import devfw
from tests.pte.samples import IN_FLOAT64, RUNNABLE, assert_right, pte

pytestmark = pytest.mark.filterwarnings("ignore:the program is annotated")


@pytest.mark.parametrize("name", RUNNABLE)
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
    with devfw.compile(program, device="reference") as model:
        assert_right(name, model, program)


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
    command = [sys.executable, "-c", _WITHOUT_TORCH, device, tmp_path / "model.dfw"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
