"""Why Vulkan has no usable GPU, or a slow one, and what to do about it on each system."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from devfw import Error, Target
from devfw.kit import Finding
from devfw_vulkan.absence import NoDriver, NoLoader, TooOld
from devfw_vulkan.families import FAMILIES

_NO_LOADER = Finding(
    "No Vulkan loader is installed.",
    {
        "Linux": "install libvulkan1 (Debian, Ubuntu), vulkan-loader (Fedora) or vulkan-icd-loader (Arch).",
        "Windows": "install your GPU vendor's current driver, which includes vulkan-1.dll.",
        "macOS": "run `brew install molten-vk vulkan-loader`, or install LunarG's Vulkan SDK.",
    },
)
_NO_DRIVER = Finding(
    "The Vulkan loader finds no driver.",
    {
        "Linux": "install mesa-vulkan-drivers (AMD, Intel) or NVIDIA's driver with its graphics libraries. "
        "You need access to /dev/dri: join the group render, and give a container --device /dev/dri.",
        "Windows": "install the driver from your GPU's vendor. Windows' own basic driver has no Vulkan.",
        "macOS": "run `brew install molten-vk`.",
    },
)
_SOFTWARE_ONLY = _NO_DRIVER._replace(title="Vulkan has a software driver only, so devfw prefers the cpu backend.")
_TOO_OLD = Finding(
    "The Vulkan driver or loader is too old, or is missing a feature that devfw needs.",
    {
        "Linux": "upgrade Mesa or NVIDIA's driver, and the Vulkan loader.",
        "Windows": "install your GPU vendor's current driver.",
        "macOS": "run `brew upgrade molten-vk vulkan-loader`.",
    },
)
_CONTAINER = Finding(
    "This container has NVIDIA's runtime without the graphics capability, which Vulkan needs.",
    {"Any system": "start it with `--gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics`."},
)
_CAUSES = {NoLoader: _NO_LOADER, NoDriver: _NO_DRIVER, TooOld: _TOO_OLD}
_FAST_FEATURES = {"supports_float16": "float16", "cooperative_matrix_shapes": "cooperative matrices"}
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT", "VK_LOADER_DRIVERS_DISABLE")


def findings(drivers: Sequence[Target], absence: Error | None = None) -> Iterator[Finding]:
    """`absence` is why there are no `drivers`, if so."""
    gpus = [target for target in drivers if target.attrs["device_type"] != "software"]
    for gpu in gpus:
        missing = [name for key, name in _FAST_FEATURES.items() if not gpu.attrs.get(key)]
        if missing and FAMILIES[gpu.attrs.get("family", "default")].matrices is not False:  # Else no driver helps.
            yield _TOO_OLD._replace(title=f"{gpu} works, but is missing {' and '.join(missing)}, which make fp16 fast.")
    causes = (
        [_SOFTWARE_ONLY] if drivers else [finding for kind, finding in _CAUSES.items() if isinstance(absence, kind)]
    )
    if gpus or not causes:
        return
    yield causes[0]
    if _lacks_graphics_capability():
        yield _CONTAINER
    for name in _DRIVER_VARIABLES:
        if os.environ.get(name):
            yield Finding(f"{name} limits which drivers are tried.", {"Any system": "unset it to try them all."})


def _lacks_graphics_capability() -> bool:
    granted = os.environ.get("NVIDIA_DRIVER_CAPABILITIES", "").replace(",", " ").split()
    if granted:
        return not {"all", "graphics"} & set(granted)
    # NVIDIA's runtime grants compute and utility by default.
    is_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(
        map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))
    )
    return is_container and os.path.exists("/dev/nvidiactl")
