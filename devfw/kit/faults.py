"""A kernel cannot raise an error, so it reports a bad index by the number of its check."""

from typing import NamedTuple

from devfw.errors import InputError, index_out_of_range


class IndexCheck(NamedTuple):
    """That an index of the op `source` lies in an axis of `size`."""

    source: str
    size: int


class IndexFaults:
    """The checks of one handle. They count from 1, so that 0 can mean that all is well."""

    def __init__(self) -> None:
        self._checks: list[IndexCheck] = []

    def number(self, check: IndexCheck) -> int:
        self._checks.append(check)
        return len(self._checks)

    def error(self, number: int) -> InputError:
        return index_out_of_range(*self._checks[number - 1])
