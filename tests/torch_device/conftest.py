"""A process can have one torch device, and taking it changes torch. So `on_device_*.py` run in processes of their own:

DEVFW_TEST_DEVICES=vulkan:0 pytest tests/torch_device/on_device_*.py
"""

import functools

import pytest
import torch

import devfw


@functools.cache
def _name_for_torch(device):
    """torch has a `cpu` of its own."""
    if device != "cpu":
        return device
    import devfw_cpu

    devfw.register_backend("ours", devfw_cpu)
    return "ours"


@pytest.fixture
def there(device):
    """The torch device, on which a fallback is an error."""
    opened = devfw.torch_device(_name_for_torch(device), strict=True)
    torch.manual_seed(0)
    return opened


@pytest.fixture
def lenient(there):
    return devfw.torch_device(there, strict=False)


@pytest.fixture
def module(there):
    return torch.get_device_module(there)


@pytest.fixture
def plans(monkeypatch):
    """The cause of each plan that is made."""
    from devfw.runtime.session import Session

    causes = []
    monkeypatch.setattr(Session, "note_plan", lambda self, cause, count: causes.append(cause))
    return causes
