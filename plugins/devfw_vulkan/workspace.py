"""The working memory of all a model's plans, which never run at once."""

import itertools
from typing import NamedTuple

from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Memory, Region, allocate

_serials = itertools.count(1)


class Pages(NamedTuple):
    """`size` bytes, in allocations of `page`. What was recorded for one `serial` is void for any other."""

    regions: list[Region]
    size: int
    page: int
    serial: int

    def part(self, offset: int, nbytes: int) -> Region:
        return self.regions[offset // self.page].part(offset % self.page, nbytes)


class Workspace:
    """An entry of the store. Plans hold its pages only during a call, so those that it has outgrown go at once."""

    def __init__(self, device: LogicalDevice, kind: Memory, page: int) -> None:
        self._device, self._kind = device, kind
        self._pages = self._none = Pages([], 0, page, 0)

    def take(self, nbytes: int) -> Pages:
        pages = self._pages
        if pages.size < nbytes:
            pages = self._pages = self._none
            sizes = [min(pages.page, nbytes - start) for start in range(0, nbytes, pages.page)]
            regions = allocate(self._device, sizes, self._kind, pages.page)
            pages = self._pages = Pages(regions, nbytes, pages.page, next(_serials))
        return pages

    def release(self) -> None:
        self._pages = self._none
