"""Making a Program ready on a device, and calling it."""

from devfw.runtime.api import compile, export, load
from devfw.runtime.model import Model

__all__ = ["Model", "compile", "export", "load"]
