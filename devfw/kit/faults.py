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
        self._numbers: dict[IndexCheck, int] = {}

    def number(self, check: IndexCheck) -> int:
        return self._numbers.setdefault(check, len(self._numbers) + 1)

    def error(self, number: int) -> InputError:
        return index_out_of_range(*list(self._numbers)[number - 1])
