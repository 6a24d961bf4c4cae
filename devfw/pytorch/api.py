"""The public way to a torch device. Importing this does not import torch."""

from collections.abc import Mapping
from typing import Any

from devfw.runtime import tensors


def torch_device(name: Any = "auto", *, strict: bool | None = None, options: Mapping[str, Any] | None = None) -> Any:
    """The `torch.device` of a backend. From then on its name, such as "vulkan", works wherever torch takes a device.

    "auto" follows the config, and may give torch's own `cpu` or `cuda`. With `strict`, an op that the device lacks is
    an error rather than a fallback. `options` are the backend's own. A process can have one such type of device.
    """
    tensors.require_torch("a torch device needs PyTorch. ")
    from devfw.pytorch.device.opening import open_device

    return open_device(name, strict, options)
