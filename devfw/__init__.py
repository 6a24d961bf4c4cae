"""Run PyTorch and ExecuTorch models on any GPU, or on the CPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from devfw import cache, ir, moved
from devfw.backends.names import Device, device
from devfw.backends.registry import register_backend
from devfw.backends.selection import devices
from devfw.errors import (
    BackendError,
    ConfigError,
    DeviceError,
    Error,
    FallbackWarning,
    InputError,
    OutOfMemory,
    ProgramError,
    Unsupported,
)
from devfw.hookspecs import INTERFACE_VERSION, hookimpl
from devfw.program import Program
from devfw.store import DeviceTensor, Store
from devfw.target import Target

if TYPE_CHECKING:
    from devfw.language import LanguageModel, generate
    from devfw.pytorch.api import torch_device
    from devfw.runtime import Model, compile, export, load

__version__ = "0.2.0"

__all__ = [
    "INTERFACE_VERSION",
    "BackendError",
    "ConfigError",
    "Device",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "FallbackWarning",
    "InputError",
    "LanguageModel",
    "Model",
    "OutOfMemory",
    "Program",
    "ProgramError",
    "Store",
    "Target",
    "Unsupported",
    "cache",
    "compile",
    "device",
    "devices",
    "export",
    "generate",
    "hookimpl",
    "ir",
    "load",
    "register_backend",
    "torch_device",
]

sys.meta_path.append(moved.Importer())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "onnx" or f"devfw.{name}" in moved.HOMES:
            return importlib.import_module(f"devfw.{name}")
        # The runtime brings in pydantic and every lowering, which a script that only lists devices need not wait for.
        if name not in __all__:
            raise AttributeError(f"module 'devfw' has no attribute {name!r}")
        home = {"LanguageModel": "language", "generate": "language", "torch_device": "pytorch.api"}.get(name, "runtime")
        return getattr(importlib.import_module(f"devfw.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
