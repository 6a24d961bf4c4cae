"""devfw as a user installs it: outside the checkout, in a new environment, without torch."""

import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(*command, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, **settings)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def borrow_packages(python):
    """The tests' own packages, torch among them, go behind a new environment's, to spare installing them."""
    own = output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    Path(own, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert output_of(python, "-c", "import devfw; print(devfw.__file__)", cwd=python.parent).startswith(own)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (path,) = folder.iterdir()
    return path


def test_the_wheel_is_pure_and_whole(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {"devfw", "devfw_cpu", "devfw_cuda", "devfw_reference", "devfw_vulkan"}
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    shaders = {path.relative_to(ROOT / "plugins").as_posix() for path in (ROOT / "plugins").rglob("*.spv")}
    assert shaders and shaders <= set(names)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_examples(source, wheel, vulkan, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    python, examples = programs / "python", ROOT / "examples"
    output_of(python, "-m", "pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert "torch==" not in output_of(python, "-m", "pip", "freeze", cwd=tmp_path)
    for device in (vulkan, "cpu"):
        arguments = ("run", examples / "sort.pte", "--input", examples / "digits.npy", "--strict", "--device", device)
        assert "[[1 1 2 3 3 4 5 5 6 9]]" in output_of(programs / "devfw", *arguments, cwd=tmp_path)

    borrow_packages(python)
    printed = output_of(python, examples / "classify.py", cwd=tmp_path)
    assert printed.splitlines()[0].endswith("analog clock")
    assert ("device: cpu:0" in printed) == ("No GPU was used" in printed)
