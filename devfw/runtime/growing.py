"""A model whose methods are made when first called, so that a start plans only what its first call needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from devfw.program import Method
from devfw.runtime.method import ReadyMethod
from devfw.runtime.model import Model


class GrowingModel(Model):
    def made(self, name: str, make: Callable[[], Method]) -> ReadyMethod:
        if name not in self._methods:
            self._methods[name] = ReadyMethod(dataclasses.replace(make(), name=name), self._session, False)
        return self._methods[name]

    def prepare(self, method: ReadyMethod, other_calls: Iterable[Sequence[Any]] = ()) -> None:
        """Make the first plan. The sizes in which `other_calls` differ are free in it. A failure closes the model."""
        try:
            for inputs in other_calls:
                method._procedure.first_runner.remember(inputs)
            self._session.report(method._prepare())
        except BaseException:
            self.close()
            raise
