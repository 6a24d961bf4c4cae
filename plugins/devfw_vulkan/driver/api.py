"""The `vulkan` package's structs, with its raw C functions behind one check of their result."""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from devfw import BackendError, DeviceError, OutOfMemory
from devfw_vulkan.driver import loader

vk: Any = loader.import_vulkan(loader.macos_libraries() if sys.platform == "darwin" else ())
ffi: Any = vk.ffi
lib: Any = vk.lib
NULL: Any = ffi.NULL

_OUT_OF_MEMORY = {
    vk.VK_ERROR_OUT_OF_HOST_MEMORY: "host",
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: "device",
    vk.VK_ERROR_TOO_MANY_OBJECTS: "device",
    vk.VK_ERROR_MEMORY_MAP_FAILED: "mappable",
}


class DeviceLost(DeviceError):
    """Nothing made on the logical device works any more."""


def check(result: int, function: str) -> None:
    if result >= 0:
        return
    if result in _OUT_OF_MEMORY:
        raise OutOfMemory(
            f"Vulkan is out of {_OUT_OF_MEMORY[result]} memory ({function}). "
            'Close other models, or try a smaller batch or precision="fp16".'
        )
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLost(f"the Vulkan device was lost ({function}): the driver reset it. Load the model again.")
    name = next((key for key, code in vars(vk).items() if key.startswith("VK_ERROR_") and code == result), result)
    raise BackendError(f"{function} failed with {name}")


def call(function: str, *args: Any) -> None:
    check(getattr(lib, function)(*args), function)


def create(function: str, parent: Any, info: Any, kind: str) -> Any:
    """Call a function of the usual vkCreate form, and give the new handle."""
    handle = ffi.new(f"{kind}*")
    call(function, *([] if parent is None else [parent]), ffi.addressof(info), NULL, handle)
    return handle[0]


def listing(function: Callable[..., int | None], kind: str, *args: Any, structure_type: int | None = None) -> Any:
    """Call a function that first gives a count and then fills an array. Indexing the result keeps nothing alive."""
    count = ffi.new("uint32_t*")
    check(function(*args, count, NULL) or 0, f"listing {kind}")
    items = ffi.new(f"{kind}[]", count[0])
    if structure_type is not None:
        for item in items:
            item.sType = structure_type
    check(function(*args, count, items) or 0, f"listing {kind}")
    # A driver may give fewer than it counted.
    return items if count[0] == len(items) else ffi.new(f"{kind}[]", list(items[0 : count[0]]))


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode("utf-8", "replace"))


def chain(*structs: Any) -> Any:
    """Link `structs` by pNext and give the first one's address. The caller keeps them all alive."""
    for struct, following in itertools.pairwise(structs):
        struct.pNext = ffi.addressof(following)
    return ffi.addressof(structs[0])


def on_release(owner: object, release: Callable[[], None]) -> Callable[[], object]:
    """Run `release` once: when the result is called, when `owner` is collected, or at exit.

    At exit the newest run first, so children go before their device. A forked child owns none of them.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: release() if os.getpid() == process else None)
