"""A Program made ready on a device."""

from __future__ import annotations

from typing import Any, NoReturn

from devfw.backends import choice
from devfw.backends.names import Device
from devfw.errors import Error, InputError
from devfw.program import Program
from devfw.runtime import fallbacks
from devfw.runtime.check import CheckReport
from devfw.runtime.explain import explain
from devfw.runtime.method import ReadyMethod
from devfw.runtime.placement import Placement
from devfw.runtime.session import Session
from devfw.support.wording import printable, suggestion
from devfw.target import Target


class Model:
    """What `devfw.compile` and `devfw.load` return. Any thread may call it, and calls take turns."""

    def __init__(self, program: Program, placement: Placement, from_module: bool = False) -> None:
        self._session = Session(program, placement)
        try:
            self._methods = {
                name: ReadyMethod(method, self._session, from_module) for name, method in program.methods.items()
            }
            self._session.report([found for method in self._methods.values() for found in method._prepare()])
            if placement.absent and placement.chosen_by == choice.DETECTED:
                absent = printable(", ".join(placement.absent))
                fallbacks.warn(f"the program is annotated for {absent}, which is not here. It runs on {self.target}.")
        except BaseException:
            self.close()
            raise
        only = next(iter(self._methods.values())) if len(self._methods) == 1 else None
        self._default = self._methods.get("forward", only)

    @property
    def device(self) -> Device:
        return self.target.device

    @property
    def target(self) -> Target:
        return self._session.placement.site.target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, or the only method. Torch tensors in give torch tensors out, and numpy gives numpy."""
        return (self._default or self.method())._call(args, kwargs)

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose outputs are `DeviceTensor`s, which any model takes as inputs."""
        return self.method().on_device(*args, **kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> CheckReport:
        """Compare a call with the reference, op by op. The report names the first op that departs. State is kept."""
        return self.method().check(*args, **kwargs)

    def method(self, name: str | None = None) -> ReadyMethod:
        """The method of that name, or else the one that calling the model runs."""
        found = self._default if name is None else self._methods.get(name)
        if found is None:
            wanted = "forward" if name is None else name
            raise InputError(f"the model has no method {wanted!r}. {suggestion(wanted, self._methods)}")
        return found

    def explain(self) -> str:
        """What runs where, for the latest input shapes, and the reason for each fallback."""
        with self._session.lock:
            return explain(self._session, {name: method._procedure for name, method in self._methods.items()})

    def reset(self) -> None:
        """Put the state back to its first value."""
        self._session.reset()

    def close(self) -> None:
        """Free the device, once a running call has ended. Closing twice is harmless."""
        self._session.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise Error("a Model is bound to this process and cannot be pickled. Send its Program, and compile that there.")

    def __repr__(self) -> str:
        return f"<devfw.Model on {self.target}{', closed' if self._session.is_closed else ''}>"
