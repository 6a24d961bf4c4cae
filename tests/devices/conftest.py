import pydantic
import pytest

import devfw
from tests.runtime.helpers import FourHooks


class Options(pydantic.BaseModel):
    level: int = 0
    label: str = ""


class Machine(FourHooks):
    """A backend with one device of each given type. It notes what its `init` receives."""

    def __init__(self, *device_types):
        super().__init__()
        self.device_types = device_types

    @devfw.hookimpl
    def targets(self):
        return [devfw.Target("any", {"device_type": kind, "fast": True, "magic": False}) for kind in self.device_types]

    @devfw.hookimpl
    def options_model(self):
        return Options

    @devfw.hookimpl
    def init(self, graph, target, options=None):
        self.target, self.options = target, options
        return super().init(graph, target)


@pytest.fixture
def machine(register, monkeypatch, tmp_path):
    """`machine(name, *device_types)` adds a backend to a machine with no others, in an empty working folder."""
    monkeypatch.setenv("DEVFW_PLUGINS", "reference")
    monkeypatch.chdir(tmp_path)
    return lambda name, *device_types: register(name, Machine(*device_types))


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """`plugins({name: source})` installs the packages a0, a1... for the interpreters that `python` starts."""

    def add(sources):
        for number, (name, source) in enumerate(sources.items()):
            (tmp_path / f"a{number}.py").write_text(source)
            metadata = tmp_path / f"a{number}-1.0.dist-info"
            metadata.mkdir()
            (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: a{number}\nVersion: 1.0\n")
            (metadata / "entry_points.txt").write_text(f"[devfw]\n{name} = a{number}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return add
