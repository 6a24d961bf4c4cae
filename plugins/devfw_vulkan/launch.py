"""One dispatch of a shader: its constants, its hooks and its parameters."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from devfw.ir.dtypes import INT32, UINT8
from devfw.kit import Buffer, IndexCheck, apply
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.linker import FIRST_CALL, Call, Operand, Shader, Value

# The word that a shader sets to the number of a failed index check. Each plan gives it a place that the host can read.
FAULT_FLAG = Buffer("output", INT32, 1)


class AddressWord(NamedTuple):
    """Half of an address that is not known yet."""

    buffer: Buffer
    shift: int


Word = int | AddressWord | IndexCheck


def float_bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0])


def _rounded_up(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def power_of_two(at_least: int) -> int:
    return int(apply(_rounded_up, at_least))


def _multiplier(divisor: int) -> int:
    return ((_rounded_up(divisor) - divisor) << 32) // divisor + 1


class Scratch(Buffer):
    """Room that one kernel needs while it runs."""


def scratch(nbytes: int) -> Buffer:
    return Scratch("temporary", UINT8, nbytes)


class Launch:
    """What may vary between input shapes is a parameter, so that a new shape can use the pipelines that exist."""

    def __init__(self, shader: str, device: Capabilities, groups: int, threads: int, **constants: int) -> None:
        self.name, self.device, self.groups = shader, device, groups
        self.constants = {"THREADS": threads, "PUSH_WORDS": device.push_words, **constants}
        self.words: list[Word] = [0]  # The first workgroup.
        self.zeroed: list[Buffer] = []  # Buffers of its own that must start as zeros, and that it leaves so.
        self.rereads = 0  # Reads of single elements that its operands' sizes do not show. They count for the watchdog.
        self.detail = ""
        self._slots: dict[Hashable, int] = {}
        self._bodies: dict[str, list[Call]] = {}  # Not the hooks: they point back here, and cycles linger.

    def slot(self, key: Hashable, *words: Word) -> int:
        """Where the parameters known as `key` start."""
        if key not in self._slots:
            self._slots[key] = len(self.words)
            self.words += words
        return self._slots[key]

    def hook(self, name: str) -> Hook:
        hook = Hook(self)
        self._bodies[name] = hook.calls
        return hook

    def sizes(self, **values: int) -> None:
        for name, value in values.items():
            self.hook(name).number(name, value)

    def fixed(self, **values: int) -> None:
        """Sizes that are baked into the shader."""
        for name, value in values.items():
            self.hook(name).call("same", int(value))

    def divisors(self, **values: int) -> None:
        for name, value in values.items():
            self.hook(name).divisor(name, value)

    def addresses(self, **buffers: Buffer) -> None:
        for name, buffer in buffers.items():
            self.hook(name).address(buffer)

    def split(self, tiles: int, splits: int, part_bytes: int) -> None:
        """What shaders/lib/splits.glsl needs, for `splits` workgroups on each of at most `tiles` tiles."""
        self.zeroed.append(arrivals := Buffer("state", INT32, tiles))
        self.addresses(arrivals=arrivals, partial_sums=scratch(tiles * splits * part_bytes))
        self.divisors(splits=splits)

    def triples(self, *, fixed: bool, **values: Sequence[int]) -> None:
        for name, triple in values.items():
            hook = self.hook(name)
            hook.call("triple", *(int(x) if fixed else hook.number((name, axis), x) for axis, x in enumerate(triple)))

    @property
    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.words if isinstance(word, AddressWord) and not word.shift]

    def shader(self) -> Shader:
        constants = tuple((name, int(value)) for name, value in self.constants.items())
        hooks = tuple((name, tuple(calls)) for name, calls in self._bodies.items())
        subgroup_size = self.device.subgroup_size if "SUBGROUP" in self.constants else 0
        return Shader(self.name, constants, hooks, subgroup_size, self.device.preserves_inf_nan)


class Hook:
    """The body of one hook. A call that is made twice is made once, unless it is marked as having an effect."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self.device = launch, launch.device
        self._known: dict[Call, Value] = {}
        self.calls: list[Call] = []

    def effect(self, function: str, *operands: Operand) -> Value:
        self.calls.append((function, operands))
        return (FIRST_CALL + len(self.calls) - 1,)

    def call(self, function: str, *operands: Operand) -> Value:
        known = self._known.get((function, operands))
        if known is None:
            known = self._known[function, operands] = self.effect(function, *operands)
        return known

    def _parameter(self, slot: int) -> Value:
        pushed = self._launch.device.push_words - 2
        return self.call("parameter", slot) if slot < pushed else self.call("spilled_parameter", slot - pushed)

    def _pair(self, slot: int) -> Value:
        return self.call("pair", self._parameter(slot), self._parameter(slot + 1))

    def number(self, key: Hashable, value: int | IndexCheck) -> Value:
        return self._parameter(self._launch.slot(key, value))

    def divisor(self, key: Hashable, value: int) -> Value:
        return self._pair(self._launch.slot(key, value, apply(_multiplier, value)))

    def address(self, buffer: Buffer) -> Value:
        return self._pair(self._launch.slot(buffer, AddressWord(buffer, 0), AddressWord(buffer, 32)))
