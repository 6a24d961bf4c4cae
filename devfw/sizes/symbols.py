"""The numbers that vary among the calls of one plan, and the present value of every expression over them."""

import math
import operator
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from devfw.sizes.polynomials import Terms

# Expressions are made of literals, symbols, operators and these names alone, so no file can put code into one.
_NAMESPACE: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
_NO_GLOBALS: dict[str, Any] = {"__builtins__": {}}
_naming = threading.Lock()
_WORDED_DEPTH = 8


@lru_cache(None)
def name_of(function: Callable[..., Any]) -> str:
    """What expressions call `function` by. It is kept for good, so it must not be made anew for each use."""
    name = re.sub(r"\W", "", function.__name__).strip("_") + "_"
    with _naming:
        while _NAMESPACE.setdefault(name, function) is not function:
            name += "_"
    return name


@lru_cache(1 << 14)
def _compiled(text: str) -> CodeType:
    return compile(text, "<size>", "eval")


class Symbols(dict[str | int, Any]):
    """Maps an expression to its value, which is worked out once for each binding. An integer stands for itself.

    Unless `shapes_vary`, numbers may only be data: one that reaches a shape or an attribute is pinned.
    """

    def __init__(self, *, shapes_vary: bool) -> None:
        self.shapes_vary = shapes_vary
        self.tables: dict[Hashable, Any] | None = {}  # What `devfw.ir.ops.table` has made over these symbols.
        self.quotients: dict[Terms, tuple[Terms, int]] = {}  # The dividend and the divisor of those by a plain number.
        self._meanings: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}

    def add(self, meaning: str, value: float) -> str:
        name = f"s{len(self._meanings)}"
        self._meanings[name], self[name] = meaning, value
        return name

    def define(self, text: str) -> str:
        """A name for an expression, which keeps those that use it short, and is worked out once for them all."""
        name = self._names.setdefault(text, f"d{len(self._names)}")
        self._definitions[name] = text
        return name

    def bind(self, values: Sequence[float]) -> None:
        """Give the symbols new values, in the order in which they were added."""
        self.clear()
        self.update(zip(self._meanings, values, strict=True))

    def close(self) -> list[Any]:
        """The tables. They are inputs of the graph, so no more can be added."""
        tables, self.tables = self.tables or {}, None
        return list(tables.values())

    def __missing__(self, key: str | int) -> Any:
        if type(key) is not str:
            value = key
        elif key in _NAMESPACE:
            value = _NAMESPACE[key]
        else:
            value = eval(_compiled(self._definitions.get(key, key)), _NO_GLOBALS, self)  # type: ignore[arg-type]
        self[key] = value
        return value

    def reader(self, keys: Sequence[str | int]) -> Callable[[], Sequence[Any]]:
        """A function that gives the present values of `keys`, with no Python between them."""
        if len(keys) < 2:
            return lambda: [self[key] for key in keys]
        read = operator.itemgetter(*keys)
        return lambda: read(self)

    def in_words(self, text: str) -> str:
        for _ in range(_WORDED_DEPTH):
            text = re.sub(r"\bd\d+\b", lambda name: f"({self._definitions[name[0]]})", text)
        return re.sub(r"\bs\d+\b", lambda name: self._meanings[name[0]], re.sub(r"_+\(", "(", text))
