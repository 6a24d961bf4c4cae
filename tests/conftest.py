"""The `device` fixture, the markers, and an environment that the developer's own settings cannot reach."""

import os
import subprocess
import sys
import textwrap

import pytest

import devfw
from devfw.backends import registry

DEVICES = os.environ.get("DEVFW_TEST_DEVICES", "reference,cpu,vulkan:0").replace(",", " ").split()

DRIVERLESS_LOADER = """
import vulkan

class Loader:
    def __getattr__(self, name, real=vulkan.lib):
        return (lambda *_: vulkan.VK_ERROR_INCOMPATIBLE_DRIVER) if name == "vkCreateInstance" else getattr(real, name)

vulkan.lib = Loader()
"""


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def _compares_the_reference_with_itself(item):
    return item.get_closest_marker("against_reference") and item.callspec.params["device"].startswith("reference")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _compares_the_reference_with_itself(item)]
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DEVFW_CONFIG", "DEVFW_DEVICE", "DEVFW_PLUGINS"):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        if "DEVFW_CACHE_DIR" not in os.environ:
            patch.setenv("DEVFW_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def _require(name):
    """A missing Vulkan driver skips a test, except in CI. Any other missing device is a failure."""
    try:
        devfw.Target.from_device(name)
    except devfw.DeviceError as error:
        if name.startswith("vulkan") and os.environ.get("CI", "").lower() not in ("1", "true"):
            pytest.skip(str(error))
        raise
    return name


@pytest.fixture(params=DEVICES, ids=lambda name: name.removesuffix(":0"))
def device(request):
    """Each device under test, as a string. DEVFW_TEST_DEVICES chooses them."""
    return _require(request.param)


@pytest.fixture(scope="session")
def vulkan():
    """The Vulkan device, for tests of that backend alone."""
    return _require("vulkan:0")


@pytest.fixture
def no_driver(vulkan, tmp_path, monkeypatch):
    """The interpreters that this test starts find a Vulkan loader, but no driver."""
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "absent.json"))
    # Windows' loader ignores the variables for an administrator, and Wine's is the host's, which never sees them.
    if sys.platform == "win32":
        (tmp_path / "sitecustomize.py").write_text(DRIVERLESS_LOADER)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.fixture
def register():
    """`devfw.register_backend`, undone after the test. Gives the plugin back."""
    names = []

    def add(name, plugin):
        devfw.register_backend(name, plugin)
        names.append(name)
        return plugin

    yield add
    for name in names:
        registry.unregister_backend(name)


@pytest.fixture
def python(pytestconfig):
    """`python(script)` or `python("-m", ...)` runs a fresh interpreter, checks its status, and gives the result."""

    def run(*args, status=0):
        arguments = ["-c", textwrap.dedent(args[0])] if len(args) == 1 and isinstance(args[0], str) else args
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
        finished = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished

    return run


@pytest.fixture
def install(python, tmp_path, monkeypatch):
    """`install(project)` has pip install a project for the interpreters that `python` starts in this test."""
    site = tmp_path / "site-packages"

    def run(project):
        python(
            "-m",
            "pip",
            "install",
            "--no-build-isolation",
            "--no-deps",
            "--no-index",
            "--upgrade",
            "--target",
            site,
            project,
        )
        monkeypatch.setenv("PYTHONPATH", str(site))

    return run
