"""What a trace has assumed of its sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

from devfw.errors import Error
from devfw.sizes.symbols import Symbols

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FAR = 1 << 200  # Stands for no bound.
_NO_VALUE = (ArithmeticError, Error, RecursionError, TypeError, ValueError)  # After a division by zero, say.


class _AllBut(NamedTuple):
    value: int | None

    def __contains__(self, value: object) -> bool:
        return value != self.value


class Guards:
    """`cause` names the part of the model that is being traced, for people."""

    def __init__(self) -> None:
        self.cause = ""
        self.symbols: Symbols | None = None
        self._log: list[tuple[str, range | _AllBut, str]] = []

    @contextlib.contextmanager
    def recording(self, wanted: bool = True) -> Iterator[None]:
        """Collect the guards of a block here, and not in those of any block around it."""
        token = _current.set(self if wanted else None)
        try:
            yield
        finally:
            _current.reset(token)
        self._settle()

    def _settle(self) -> None:
        """Make one expression of them all. Layers that are alike get the same one, which is then worked out once."""
        bounds: dict[str, range] = {}
        tests: dict[str, None] = {}
        self._log = list(dict.fromkeys(self._log))
        for text, allowed, _ in self._log:
            if isinstance(allowed, range):
                known = bounds.get(text, allowed)
                bounds[text] = range(max(known.start, allowed.start), min(known.stop, allowed.stop))
            else:
                tests[f"{text} != {allowed.value}"] = None
        narrowest_first = sorted(bounds.items(), key=lambda entry: entry[1].stop - entry[1].start)
        self._test = " and ".join([*(f"{x.start} <= {text} < {x.stop}" for text, x in narrowest_first), *tests])

    def hold(self) -> bool:
        """Whether the present sizes meet them all."""
        try:
            return self.symbols is None or self.symbols[self._test or "True"]
        except _NO_VALUE:
            return False

    def complaint(self) -> str:
        """The first guard that the present sizes break, in words."""
        for text, allowed, cause in self._log:
            assert self.symbols is not None
            with contextlib.suppress(*_NO_VALUE):
                if self.symbols[text] in allowed:
                    continue
            return f"{cause or 'the plan'} assumed that {self.symbols.in_words(text)} {_in_words(allowed)}"
        return ""


def _in_words(allowed: range | _AllBut) -> str:
    if isinstance(allowed, _AllBut):
        return "can be computed" if allowed.value is None else f"is not {allowed.value}"
    low, high = allowed.start, allowed.stop - 1
    bounds = [f"at least {low}"] * (low > -FAR // 2) + [f"at most {high}"] * (high < FAR // 2)
    return f"is {low}" if low == high else f"is {' and '.join(bounds)}"


_current: ContextVar[Guards | None] = ContextVar("devfw_guards", default=None)


def is_recording() -> bool:
    return _current.get() is not None


def assume(symbols: Symbols, text: str, allowed: range | _AllBut) -> None:
    if (guards := _current.get()) is not None:
        guards.symbols = symbols
        guards._log.append((text, allowed, guards.cause))


def exclude(symbols: Symbols, text: str, value: int | None) -> None:
    """With None, the guard is only that the expression has a value."""
    assume(symbols, text, _AllBut(value))


def _dropping_guards(
    function: Callable[Parameters, Result], drops: Callable[[Result], bool]
) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def traced(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        guards = _current.get()
        if guards is None:
            return function(*args, **kwargs)
        mark, result = len(guards._log), function(*args, **kwargs)
        if drops(result):
            del guards._log[mark:]
        return result

    return traced


def optional(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For an optimisation that gives None or False to decline. Declining is right at any size, so it needs no guard."""
    return _dropping_guards(function, lambda result: result is None or result is False)


def unguarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a heuristic whose answer is right at any size, if not the best."""
    return _dropping_guards(function, lambda result: True)
