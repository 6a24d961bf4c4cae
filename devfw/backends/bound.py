"""One plugin, checked against the hook specifications, with its hooks bound for direct calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import pluggy

from devfw import hookspecs
from devfw.backends.names import Device
from devfw.errors import BackendError, DeviceError, Error, OutOfMemory
from devfw.ir import Node, opset
from devfw.support.wording import cause, suggestion
from devfw.target import Target

_REQUIRED_HOOKS = ("is_available", "init", "execute", "destroy")


class Backend:
    """Raises `BackendError` for a plugin that does not fit the interface."""

    def __init__(self, name: str, plugin: object) -> None:
        self.name = name
        _check_interface(getattr(plugin, "INTERFACE_VERSION", 1))
        self.opset_version = getattr(plugin, "OPSET_VERSION", 1)
        if not isinstance(self.opset_version, int):
            raise BackendError(f"its OPSET_VERSION must be a whole number, not {self.opset_version!r}")
        self.is_second_choice = bool(getattr(plugin, "SECOND_CHOICE", False))
        self._hooks = _hooks_of(plugin)

    def has(self, hook: str) -> bool:
        return hook in self._hooks

    def call(self, hook: str, /, **arguments: Any) -> Any:
        """Call a hook with those of `arguments` that it declares. Whatever it raises becomes a `devfw.Error`."""
        function, wanted = self._hooks[hook]
        try:
            return function(**{name: arguments[name] for name in wanted})
        except Error:
            raise
        except Exception as error:
            raise self.failure(hook, error) from error

    def failure(self, hook: str, error: Exception) -> Error:
        """The error to raise for a foreign exception from `hook`."""
        if isinstance(error, MemoryError):
            return OutOfMemory(f"the backend {self.name} ran out of memory in {hook}. Try a smaller batch or model.")
        return BackendError(f"the backend {self.name} failed in {hook}: {cause(error)}")

    def executor(self) -> Callable[[Any, Any, bool], Any]:
        """`execute` as a function of (handle, inputs, on_device), with as little as possible in between."""
        function, wanted = self._hooks["execute"]
        if wanted == ("handle", "inputs", "on_device"):
            return function
        if wanted == ("handle", "inputs"):
            return lambda handle, inputs, on_device: function(handle, inputs)
        return lambda handle, inputs, on_device: self.call("execute", handle=handle, inputs=inputs, on_device=on_device)

    def targets(self) -> list[Target]:
        """The backend's devices. Raises a `devfw.Error` with the reason if it has none."""
        if not self.call("is_available"):
            raise DeviceError(f"the backend {self.name} says that it cannot run on this machine")
        if not self.has("targets"):
            return [Target(Device(self.name))]
        listed = self.call("targets")
        if not isinstance(listed, list | tuple) or not all(isinstance(target, Target) for target in listed):
            raise BackendError(f"the hook targets of {self.name} must return a list of devfw.Target, not {listed!r}")
        if not listed:
            raise DeviceError(f"the backend {self.name} finds no device")
        # The entry point names the devices, so one plugin can be registered under any name.
        return [Target(Device(self.name, index), target.attrs) for index, target in enumerate(listed)]

    def objection(self, node: Node, target: Target, options: object) -> str | None:
        """Why the backend does not run `node`, or None if it does."""
        if self.opset_version < max(opset.VERSION, opset.SINCE[node.op]):
            since, novelty = opset.since(node)
            if since > self.opset_version:
                return f"{novelty} came with op set {since}, and the plugin was written for op set {self.opset_version}"
        answer = self.call("supports", node=node, target=target, options=options) if self.has("supports") else True
        if isinstance(answer, str) and answer:
            return answer
        return None if answer else f"it does not support {node.op}"


def _check_interface(version: object) -> None:
    if version != hookspecs.INTERFACE_VERSION:
        newer = isinstance(version, int) and version > hookspecs.INTERFACE_VERSION
        raise BackendError(
            f"it was written for version {version!r} of the plugin interface, and this devfw has version "
            f"{hookspecs.INTERFACE_VERSION}. Upgrade {'devfw' if newer else 'the plugin'}."
        )


def _hooks_of(plugin: object) -> dict[str, tuple[Callable[..., Any], tuple[str, ...]]]:
    """Each hook's function and the arguments that it takes. A manager for each plugin keeps their faults apart."""
    manager = pluggy.PluginManager("devfw")
    manager.add_hookspecs(hookspecs)
    specified = list(vars(manager.hook))
    try:
        manager.register(plugin, "backend")
    except (pluggy.PluginValidationError, ValueError) as error:
        raise BackendError(f"a hook does not fit its specification: {' '.join(str(error).split())}") from error
    hooks = {}
    for name, caller in vars(manager.hook).items():
        for implementation in caller.get_hookimpls():
            if name in specified:
                # pluggy would withhold an argument that has a default, so read the signature here.
                declared = inspect.signature(implementation.function).parameters
                hooks[name] = implementation.function, tuple(key for key in declared if key in caller.spec.argnames)
            elif not implementation.optionalhook:
                raise BackendError(f"there is no hook {name!r}. {suggestion(name, specified)}")
    if missing := [name for name in _REQUIRED_HOOKS if name not in hooks]:
        raise BackendError(f"it lacks the required hooks {', '.join(missing)}. Mark each one with @devfw.hookimpl.")
    return hooks
