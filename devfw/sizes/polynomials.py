"""Polynomials with integer coefficients, in one normal form, so that equal ones look equal.

Their variables are pieces of Python text: a symbol's name, or whatever no polynomial expresses, such as a quotient.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # Highest degree first.

_KEPT = 1 << 14  # A model's layers repeat the same few sums and products.


def _normal(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    return tuple(sorted((term for term in totals.items() if term[1]), key=lambda term: (-len(term[0]), term[0])))


def constant(number: int) -> Terms:
    return (((), number),) if number else ()


def variable(text: str) -> Terms:
    return (((text,), 1),)


def split_constant(terms: Terms) -> tuple[Terms, int]:
    return (terms[:-1], terms[-1][1]) if terms and not terms[-1][0] else (terms, 0)


@lru_cache(_KEPT)
def add(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return _normal((*a, *((monomial, sign * coefficient) for monomial, coefficient in b)))


@lru_cache(_KEPT)
def multiply(a: Terms, b: Terms) -> Terms:
    return _normal((tuple(sorted(left + right)), first * second) for left, first in a for right, second in b)


@lru_cache(_KEPT)
def divide(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """A quotient and a rest, such that `dividend == quotient * divisor + rest`. The rest is empty if it can be."""
    (leading, unit), quotient, rest = divisor[0], [], []
    while dividend:
        monomial, coefficient = dividend[0]
        factor = tuple((Counter(monomial) - Counter(leading)).elements())
        fits = len(factor) + len(leading) == len(monomial) and (coefficient % unit == 0 or not monomial)
        if fits and coefficient // unit:
            quotient.append((factor, coefficient // unit))
            dividend = add(dividend, multiply((quotient[-1],), divisor), -1)
        else:
            rest.append(dividend[0])
            dividend = dividend[1:]
    return _normal(quotient), _normal(rest)


@lru_cache(_KEPT)
def text(terms: Terms) -> str:
    products = (
        "*".join(monomial if coefficient == 1 and monomial else (str(coefficient), *monomial))
        for monomial, coefficient in terms
    )
    return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ") or "0"
