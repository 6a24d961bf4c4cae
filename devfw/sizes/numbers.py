"""Numbers that remember how they follow from the symbols."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from devfw.sizes import polynomials
from devfw.sizes.guards import FAR, assume, exclude
from devfw.sizes.polynomials import Terms
from devfw.sizes.symbols import Symbols, name_of

_MOST_TERMS = 256  # A longer polynomial is given a name: repeated products would double it again and again.


def _applying(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, int | float | np.number) for other in others):
            return NotImplemented
        return apply(function, *others, self) if swap else apply(function, self, *others)

    return method


def _is_same_float(a: float, b: float) -> bool:
    return repr(a) == repr(b)  # Tells 0.0 from -0.0, and finds NaN again.


class Number:
    """A float that varies, and the base of `Size`.

    Neither derives from the built-in type, whose value `range` and numpy would take without a word. They only pass for
    it in `isinstance`. They hash by expression, so a cache that outlives a call must not have them in its keys.
    """

    __slots__ = ("symbols", "text")

    def __init__(self, symbols: Symbols, text: str) -> None:
        self.symbols, self.text = symbols, text

    @staticmethod
    def symbol(symbols: Symbols, meaning: str, value: float) -> Any:
        name = symbols.add(meaning, value)
        return Number(symbols, name) if isinstance(value, float) else Size(symbols, polynomials.variable(name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    @property
    def value(self) -> Any:
        return self.symbols[self.text]

    def pinned(self) -> Any:
        apply(_is_same_float, self, self.value)
        return self.value

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash((id(self.symbols), self.text))

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __str__(self) -> str:
        return str(self.pinned())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __float__(self) -> float:
        return float(self.pinned())

    def __int__(self) -> int:
        return operator.index(apply(int, self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    __eq__, __ne__ = _applying(operator.eq), _applying(operator.ne)
    __lt__, __le__ = _applying(operator.lt), _applying(operator.le)
    __gt__, __ge__ = _applying(operator.gt), _applying(operator.ge)
    __neg__, __pos__, __abs__ = _applying(operator.neg), _applying(operator.pos), _applying(abs)
    __floor__, __ceil__ = _applying(math.floor), _applying(math.ceil)
    __trunc__, __round__ = _applying(math.trunc), _applying(round)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Number, f"__{_name}__", _applying(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _applying(getattr(operator, f"__{_name}__"), swap=True))


def _exact(
    name: str, function: Callable[[Symbols, Terms, Terms], Any], *, swap: bool = False
) -> Callable[[Size, Any], Any]:
    """A method that keeps to polynomials where the other operand is an integer."""
    otherwise = getattr(Number, f"__{name}__")

    def method(self: Size, other: Any) -> Any:
        if type(other) is Size:
            terms = other.terms
        elif isinstance(other, int | np.integer):
            terms = polynomials.constant(int(other))
        else:
            return otherwise(self, other)
        return function(self.symbols, terms, self.terms) if swap else function(self.symbols, self.terms, terms)

    return method


def _named(symbols: Symbols, text: str) -> Terms:
    return polynomials.variable(symbols.define(text))


def _size(symbols: Symbols, terms: Terms) -> Any:
    varying, fixed = polynomials.split_constant(terms)
    if not varying:
        return fixed
    return Size(symbols, terms if len(terms) <= _MOST_TERMS else _named(symbols, polynomials.text(terms)))


def _add(symbols: Symbols, a: Terms, b: Terms) -> Any:
    return _size(symbols, polynomials.add(a, b))


def _subtract(symbols: Symbols, a: Terms, b: Terms) -> Any:
    return _size(symbols, polynomials.add(a, b, -1))


def _multiply(symbols: Symbols, a: Terms, b: Terms) -> Any:
    return _size(symbols, polynomials.multiply(a, b))


def _floor_divide(symbols: Symbols, a: Terms, b: Terms) -> Any:
    if not (divisor := _size(symbols, b)):
        raise ZeroDivisionError("integer division by zero")
    quotient, rest = polynomials.divide(a, b)
    left = _size(symbols, rest)
    if not varies((left, divisor)):
        return _size(symbols, quotient) + left // divisor
    if not rest or (type(divisor) is Size and 0 <= now(left) < divisor.value and 0 <= left < divisor):
        return _size(symbols, quotient)
    return _size(symbols, quotient) + _quotient(symbols, rest, divisor)


def _quotient(symbols: Symbols, terms: Terms, divisor: Any) -> Any:
    """`(x // a + c) // b` is `(x + c * a) // (a * b)`, so a size is one expression however it was halved."""
    inner, offset = polynomials.split_constant(terms)
    if type(divisor) is int and divisor > 0 and (earlier := symbols.quotients.get(inner)):
        return (Size(symbols, earlier[0]) + offset * earlier[1]) // (earlier[1] * divisor)
    named = _named(symbols, "//".join(_enclosed(x) for x in (polynomials.text(terms), repr(divisor))))
    if type(divisor) is int and divisor > 0:
        symbols.quotients[named] = terms, divisor
    return Size(symbols, named)


def _enclosed(text: str) -> str:
    return text if text.isalnum() else f"({text})"


def _modulo(symbols: Symbols, a: Terms, b: Terms) -> Any:
    return _size(symbols, a) - _floor_divide(symbols, a, b) * _size(symbols, b)


def _is_within(low: int, high: int, symbols: Symbols, a: Terms, b: Terms) -> bool:
    """Whether `a - b` lies in [low, high], where at most one bound is finite, or the two are one number."""
    varying, fixed = polynomials.split_constant(polynomials.add(a, b, -1))
    # A size that is not 0 or 1 is larger, and a range is the quicker test.
    is_gap = low == high and b not in ((), polynomials.constant(1), polynomials.constant(-1))
    low, high = low - fixed, high - fixed
    if not varying:
        return low <= 0 <= high
    if varying[0][1] < 0:
        varying, low, high = polynomials.add((), varying, -1), -high, -low
    text = polynomials.text(varying)
    value = symbols[text]
    if low <= value <= high:
        assume(symbols, text, range(low, high + 1))
        return True
    if is_gap:
        exclude(symbols, text, low)
    else:
        assume(symbols, text, range(high + 1, FAR) if value > high else range(-FAR, low))
    return False


class Size(Number):
    """An integer that varies. Its sums and products are in normal form, so most facts about it need no guard."""

    __slots__ = ("terms",)

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms, self.text = symbols, terms, polynomials.text(terms)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def pinned(self) -> int:
        value: int = self.value
        assume(self.symbols, self.text, range(value, value + 1))
        return value

    __index__ = __int__ = pinned
    __hash__ = Number.__hash__

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def _itself(self) -> Size:
        return self

    __pos__ = __floor__ = __ceil__ = __trunc__ = _itself

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __add__, __radd__ = _exact("add", _add), _exact("radd", _add)
    __mul__, __rmul__ = _exact("mul", _multiply), _exact("rmul", _multiply)
    __sub__, __rsub__ = _exact("sub", _subtract), _exact("rsub", _subtract, swap=True)
    __floordiv__, __rfloordiv__ = _exact("floordiv", _floor_divide), _exact("rfloordiv", _floor_divide, swap=True)
    __mod__, __rmod__ = _exact("mod", _modulo), _exact("rmod", _modulo, swap=True)
    __eq__ = _exact("eq", functools.partial(_is_within, 0, 0))
    __ne__ = _exact("ne", lambda *sides: not _is_within(0, 0, *sides))
    __lt__ = _exact("lt", functools.partial(_is_within, -FAR, -1))
    __le__ = _exact("le", functools.partial(_is_within, -FAR, 0))
    __gt__ = _exact("gt", functools.partial(_is_within, 1, FAR))
    __ge__ = _exact("ge", functools.partial(_is_within, 0, FAR))


_VARYING = (Size, Number)


def _literal(value: object) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"an expression cannot hold {value!r}")
    return repr(value)


def apply(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)`, as an expression if any of them varies. A truth value comes plain, with its guard.

    `function` lasts for good, depends on its arguments alone, and always gives the same type.
    """
    symbols = next((number.symbols for number in numbers if type(number) in _VARYING), None)
    if symbols is None:
        return function(*numbers)
    text = f"{name_of(function)}({', '.join(map(_literal, numbers))})"
    name = symbols.define(text)
    value = symbols[name]
    if isinstance(value, bool):
        assume(symbols, name, range(value, value + 1))
        return value
    exclude(symbols, name, None)
    return Size(symbols, polynomials.variable(name)) if isinstance(value, int) else Number(symbols, name)


def is_size(value: object) -> TypeGuard[Size]:
    return type(value) is Size


def varies(value: object) -> bool:
    """Whether `value`, which may be a nest of tuples and lists, holds a number that varies."""
    return any(map(varies, value)) if isinstance(value, tuple | list) else type(value) in _VARYING


def now(value: Any) -> Any:
    """The present value of a number, or of a nest of plain tuples, with no guard."""
    return value.value if type(value) in _VARYING else tuple(map(now, value)) if type(value) is tuple else value


def always(a: Any, b: Any) -> bool:
    """Whether two integers, or shapes, are equal at any size, as far as their expressions show. It adds no guard.

    That suits a shortcut: a plan that took one for sizes that happen to be equal would serve few others.
    """
    if type(a) is tuple:
        return len(a) == len(b) and all(map(always, a, b))
    if type(a) is Size or type(b) is Size:
        return type(a) is type(b) and a.terms == b.terms
    return bool(a == b)


def bucket(size: int, least: int = 1) -> int:
    """A plain number for a heuristic to read: `size` if it is fixed, else the next power of two, from `least`."""
    if not is_size(size):
        return size
    bound = max(least, 1 << (size.value - 1).bit_length())
    assume(size.symbols, size.text, range(0 if bound == least else bound // 2 + 1, bound + 1))
    return bound


def may_shape(value: Any) -> bool:
    """Whether `value`, a number or a nest of tuples, may stand as it is in a graph's shapes and attributes."""
    if type(value) is tuple:
        return all(map(may_shape, value))
    return value.symbols.shapes_vary if type(value) is Size else type(value) is not Number


def pinned(value: Any) -> Any:
    """`now`, with the guard that the values stay as they are."""
    return value.pinned() if type(value) in _VARYING else tuple(map(pinned, value)) if type(value) is tuple else value


def reader(numbers: Sequence[int]) -> Callable[[], Sequence[int]]:
    """A quick function that gives the present values of `numbers`, of which any may vary."""
    symbols = next((number.symbols for number in numbers if is_size(number)), None)
    if symbols is None:
        return lambda: numbers
    return symbols.reader([number.text if is_size(number) else int(number) for number in numbers])
