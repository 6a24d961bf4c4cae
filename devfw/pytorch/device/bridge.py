"""Tensors of the torch device into a `devfw.Model`, and a `DeviceTensor` onto the torch device."""

from typing import Any

import torch

from devfw.backends.names import Device
from devfw.ir.dtypes import Array
from devfw.pytorch import private
from devfw.pytorch.device import transfers
from devfw.pytorch.device.storage import Layout, is_ours, new_tensor, queue_of, queues
from devfw.pytorch.values import torch_type
from devfw.runtime.tensors import HostTensor
from devfw.store import DeviceTensor


class Bridge:
    """No data is ever written to once it is made, so both sides can hold the same."""

    def serves(self, device: Device) -> bool:
        return device.index in queues and queues[device.index].site.target.device == device

    def owns(self, tensor: torch.Tensor) -> bool:
        return is_ours(tensor.device)

    def data_of(self, tensor: torch.Tensor) -> Array | DeviceTensor:
        if not transfers.storage_of(tensor).value.layout.is_that_of(tensor) or tensor.is_conj():
            tensor = tensor.detach().clone()
        value = tensor.untyped_storage().value
        return value.layout.queue.computed(value)  # type: ignore[no-any-return]

    def tensor_of(self, data: Array | DeviceTensor, device: Any) -> torch.Tensor:
        queue = queue_of(torch.device(str(device)))
        layout = Layout.of(queue, data.shape, torch_type(data.dtype))
        return new_tensor(queue.holding(layout, data.array if isinstance(data, HostTensor) else data))

    def capsule_of(self, data: DeviceTensor, versioned: bool) -> Any:
        tensor = self.tensor_of(data, data.device)
        transfers.lent[tensor.data_ptr()] = tensor.untyped_storage()
        return private.capsule_of(tensor, versioned)
