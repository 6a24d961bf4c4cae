"""A user's class, which a sample pickle names by this module."""

from typing import Any, NamedTuple


class Extremes(NamedTuple):
    low: Any
    high: Any
