"""The keys of the device's random ops. Each is taken as its op is recorded, so no number depends on when tapes run."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from devfw.ir.dtypes import INT32, UINT8
from devfw.lowering.aten.generator import KEY_WORDS
from devfw.pytorch.device.queue import Queue, lock
from devfw.pytorch.device.storage import Layout, is_ours
from devfw.pytorch.device.tape import Value

_TorchGenerator = torch.Generator


class _StandsIn(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _TorchGenerator)


class Generator(_TorchGenerator, metaclass=_StandsIn):  # type: ignore[misc, valid-type]
    """`torch.Generator`, which Python cannot teach a new device. For this one it is the CPU's, and gives keys."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not is_ours(torch.device(device)):
            return _TorchGenerator(device)
        generator = _TorchGenerator.__new__(cls, "cpu")
        generator.claimed = torch.device(device)
        return generator

    @property
    def device(self) -> torch.device:
        return self.claimed


class State:
    """The device's own generator: a seed, and the number of draws since."""

    def __init__(self) -> None:
        self.reset(torch.initial_seed())

    def reset(self, seed: int, draws: int = 0) -> None:
        self.seed, self.draws = seed % 2**64, draws

    def advance(self) -> tuple[int, int]:
        with lock:
            self.draws += 1
            return self.seed, self.draws

    def to_tensor(self) -> torch.Tensor:
        return torch.from_numpy(np.array([self.seed, self.draws], np.uint64).view(UINT8))

    def from_tensor(self, tensor: torch.Tensor) -> None:
        self.reset(*tensor.cpu().contiguous().numpy().view(np.uint64).tolist())


state = State()


class Key(Value):
    """Marked, since a replayed part of a tape needs a new one."""

    __slots__ = ()


def next_key(queue: Queue, generator: Any = None) -> Value:
    if generator is None:
        seed, draw = state.advance()
    else:
        seed, draw = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)), 0
    words = np.array([seed, draw], np.uint64).view(INT32)
    return Key(Layout.of(queue, (KEY_WORDS,), torch.int32)).settle(words, queue.usage)


def generator_among(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return next((x for x in itertools.chain(args, kwargs.values()) if isinstance(x, _TorchGenerator)), None)
