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
