"""NVIDIA's driver library. Loading it starts nothing."""

import ctypes
import functools
import sys

from devfw import DeviceError, OutOfMemory

_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Interrupted(DeviceError):
    """The whole GPU was synchronized while a stream was recording."""


_ERRORS = {2: OutOfMemory, 901: Interrupted}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_NAME)
    except OSError as error:
        raise DeviceError(
            f"there is no NVIDIA driver: {_NAME} cannot be loaded. The device 'vulkan' reaches every vendor's GPUs."
        ) from error


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, ctypes.byref(text))
        kind = _ERRORS.get(status, DeviceError)
        raise kind(f"CUDA failed in {function}: {(text.value or b'').decode()} ({status})")


def create(function: str, *arguments: object) -> ctypes.c_void_p:
    """The handle that `function` gives through its first parameter."""
    handle = ctypes.c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle
