"""What a backend is: a module of `@devfw.hookimpl` functions, named in the entry-point group `devfw`.

The first four hooks are required. A hook declares only the arguments that it wants, by these names.

A plugin may state what it was written for, in two attributes that both default to 1. One whose `INTERFACE_VERSION` is
not devfw's is refused. One whose `OPSET_VERSION` is behind `devfw.ir.opset.VERSION` is never given a newer op,
attribute or type.

A plugin that is slow to find its devices may set `SECOND_CHOICE = True`. Auto-detection then asks it only where no
other backend has a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

if TYPE_CHECKING:
    from pydantic import BaseModel

    from devfw.ir import Graph, Node
    from devfw.ir.dtypes import Array
    from devfw.store import DeviceTensor, Store
    from devfw.target import Target

# mypy: disable-error-code="empty-body"

INTERFACE_VERSION = 1  # Rises only with a change that breaks plugins. New hooks and arguments do not.

hookspec = pluggy.HookspecMarker("devfw")
hookimpl = pluggy.HookimplMarker("devfw")


@hookspec(firstresult=True)
def is_available() -> bool:
    """Say, cheaply, whether the backend can run here. To give the reason why not, raise `devfw.DeviceError`."""


@hookspec(firstresult=True)
def init(graph: Graph, target: Target, options: Any, store: Store) -> object:
    """Do all the slow work for one static graph, and return a handle. Raise `devfw.Unsupported` to decline it.

    A declined graph comes once more, with its fused ops spelled out, before it falls back.

    `options` is an instance of the class from `options_model`, or None. `store` is shared by the handles of one model
    on this device.
    """


@hookspec(firstresult=True)
def execute(handle: Any, inputs: Sequence[Array | DeviceTensor], on_device: bool) -> Sequence[Array | DeviceTensor]:
    """Run the graph. One handle is never executed twice at once.

    Inputs have the graph's shapes and types, are C-contiguous, and are lent for the call. Outputs belong to the caller.
    A backend only ever receives device tensors of its own device. It may return them for the graph's state, and for
    the other outputs when `on_device` is true.
    """


@hookspec(firstresult=True)
def destroy(handle: Any) -> None:
    """Free the handle. Called exactly once."""


@hookspec(firstresult=True)
def targets() -> Sequence[Target]:
    """The devices, best first and numbered from 0, with what each can do. Default: one, with no attributes."""


@hookspec(firstresult=True)
def supports(node: Node, target: Target, options: Any) -> bool | str:
    """True, or the reason why `node` must run elsewhere. Never asked of inputs and constants. Default: True.

    In the place of a fused op that it declines, a backend is offered the op's decomposition.
    """


@hookspec(firstresult=True)
def resize(handle: Any) -> None:
    """Make the handle ready for the present sizes, before `execute`. Having this hook says that graphs' sizes may vary.

    Such a size acts as an int. Whatever `supports` and `init` learn of one, by comparing or converting it, devfw takes
    as a condition of the handle. Here and in `execute`, `int(size)` is its present value. Default: every set of sizes
    gets a static graph of its own.

    For a backend with this hook, `init` may run while another handle of the same store is executed.
    """


@hookspec(firstresult=True)
def finish(store: Store) -> None:
    """Wait for the work that `execute` has begun, and raise its error, such as that of a bad index.

    With this hook, `execute` may return device tensors before they are computed, if the store `is_queued`. The inputs
    then last until this has returned. Default: `execute` waits.
    """


@hookspec(firstresult=True)
def upload(array: Array, target: Target, options: Any, store: Store) -> DeviceTensor:
    """A copy of `array` on the device, for a torch device. Default: each call that reads it is lent the array."""


@hookspec(firstresult=True)
def memory(target: Target, store: Store, release: bool) -> int:
    """The bytes that the backend holds for the device. With `release`, first give back what `store` only caches."""


@hookspec(firstresult=True)
def options_model() -> type[BaseModel]:
    """The pydantic model of `[backends.NAME]` in the config, and of `options=`. Default: there are no options."""


class KernelTime(NamedTuple):
    """One kernel of a profile. `sources` are the `Node.source`s that it computes, and `nbytes` its memory traffic."""

    name: str
    seconds: float
    sources: tuple[str, ...] = ()
    flops: int = 0
    nbytes: int = 0
    detail: str = ""


@hookspec(firstresult=True)
def profile(handle: Any, inputs: Sequence[Array]) -> Sequence[KernelTime]:
    """Time each kernel of a call with these inputs, in order, for `devfw profile`. Default: the call is timed whole."""


@hookspec(firstresult=True)
def tune(handle: Any, inputs: Sequence[Array], report: Callable[[int, int], None]) -> None:
    """Measure other ways to run the handle's kernels, and remember the best for later `init`s, for `devfw tune`.

    Call `report(done, total)` along the way. Default: there is nothing to tune.
    """


class Finding(NamedTuple):
    """What is wrong, and what to do about it on each system, such as "Linux"."""

    title: str
    remedies: Mapping[str, str]


@hookspec(firstresult=True)
def diagnose() -> Iterable[Finding]:
    """Say why the backend has no device here, or a slow one, for `devfw doctor`. It runs in a process of its own."""
