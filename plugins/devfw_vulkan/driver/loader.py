"""Importing the `vulkan` package, which opens the loader, also where the system's own search does not find that."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from devfw_vulkan.absence import NoLoader

_INSTALL = {
    "win32": "Install your GPU vendor's current driver, which includes it.",
    "darwin": "Run `brew install molten-vk vulkan-loader`.",
}.get(sys.platform, "Install it (libvulkan1 on Debian and Ubuntu, vulkan-loader on Fedora) and your GPU's driver.")

_MACOS_PREFIXES = ("/opt/homebrew", "/usr/local", "/opt/local")  # Homebrew, it or LunarG's SDK, and MacPorts.


def macos_libraries() -> list[Path]:
    """The installed libraries that can serve, best first. macOS looks in none of their folders by itself.

    MoltenVK has the whole API, so it does without a loader. That suits an SDK in the home folder, whose loader would
    not find its own driver.
    """
    chosen = filter(None, map(os.environ.get, ("VULKAN_SDK", "HOMEBREW_PREFIX")))
    prefixes = [Path(prefix) for prefix in (*chosen, sys.prefix, *_MACOS_PREFIXES)]
    newest_sdks = sorted(Path(os.path.expanduser("~/VulkanSDK")).glob("*/macOS"), reverse=True)
    loaders = [prefix / "lib" / "libvulkan.1.dylib" for prefix in prefixes]
    drivers = [prefix / "lib" / "libMoltenVK.dylib" for prefix in (*prefixes, *newest_sdks)]
    return [library for library in (*loaders, *drivers) if os.path.isfile(library)]


class _Redirected:
    """An FFI that opens one library, whichever is asked for."""

    def __init__(self, ffi: Any, library: Path) -> None:
        self._ffi, self._library = ffi, library

    def dlopen(self, name: str) -> Any:
        return self._ffi.dlopen(str(self._library))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)


def _import_over(library: Path, declarations: Any) -> Any:
    """The package takes no path, and macOS reads its search path only as a process starts."""
    ffi = declarations.ffi
    declarations.ffi = _Redirected(ffi, library)
    try:
        package: Any = importlib.import_module("vulkan")
    finally:
        declarations.ffi = ffi
    package.ffi = package._vulkan.ffi = ffi
    return package


def import_vulkan(other_libraries: Iterable[Path]) -> Any:
    """The package, over the loader that it finds, or else over the first of `other_libraries` that opens."""
    try:
        return importlib.import_module("vulkan")
    except OSError as error:
        if declarations := sys.modules.get("vulkan._vulkancache"):  # The failed import leaves this part behind.
            for library in other_libraries:
                with contextlib.suppress(OSError):  # It may be for another processor.
                    return _import_over(library, declarations)
        raise NoLoader(f"there is no Vulkan loader. {_INSTALL}") from error
