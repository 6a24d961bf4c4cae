"""The earlier names of modules. Programs, pickles and installed entry points still import them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

HOMES = {
    "devfw.backend": "devfw.backends.bound",
    "devfw.config": "devfw.backends.config",
    "devfw.device_names": "devfw.backends.names",
    "devfw.dynamo": "devfw.pytorch.dynamo",
    "devfw.frontends.torch_signature": "devfw.pytorch.signature",  # In the pickle of a Program that gives a dataclass.
    "devfw.quantize": "devfw.program.quantize",
    "devfw.registry": "devfw.backends.registry",
    "devfw.selection": "devfw.backends.selection",
}


class Importer:
    """Gives the very same module under its earlier name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(HOMES[module.__name__])
