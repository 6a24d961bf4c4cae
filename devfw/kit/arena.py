"""A place for every temporary of a schedule, which lasts while sizes vary."""

import operator
from collections.abc import Hashable, Mapping, Sequence

from devfw.errors import Unsupported
from devfw.fusion import Buffer, Kernel, plan_memory
from devfw.ir.dtypes import UINT8
from devfw.sizes import now, reader, varies

_SPARE = 4  # Room grows a quarter beyond the need, so that rising sizes seldom move anything.


class Arena:
    """`offsets` has the byte offset of each temporary of `levels`, and of each of `lasting`, which never share room.

    Lifetimes count in levels, so reuse needs no barrier of its own. Nothing crosses a multiple of `page`.
    """

    def __init__(
        self, levels: Sequence[Sequence[Kernel]], alignment: int, page: int = 1 << 62, lasting: Sequence[Buffer] = ()
    ) -> None:
        self._levels, self._alignment, self._page, self._lasting = levels, alignment, page, lasting
        self._used = [[buffer for kernel in level for buffer in _temporaries(kernel)] for level in levels]
        self._buffers = list(dict.fromkeys([*lasting, *(buffer for level in self._used for buffer in level)]))
        self._varying = [buffer for buffer in self._buffers if varies(buffer.size)]
        self._needs = reader([buffer.nbytes for buffer in self._varying])
        self._room: dict[Hashable, int] = {}
        self._varying_room: list[int] | None = None
        self.offsets: dict[Hashable, int] = {}
        self.size = 0

    def fit(self, scratch: Mapping[Kernel, Sequence[int]] | None = None) -> bool:
        """Make room for the present sizes, and say whether that moved anything. It comes before any use of `offsets`.

        `scratch` has the bytes of any further buffers that a kernel needs while it runs, known by (kernel, index).
        """
        extra = {(kernel, at): need for kernel, needs in (scratch or {}).items() for at, need in enumerate(needs)}
        room, is_first = self._room, self._varying_room is None
        if not (is_first or any(map(operator.gt, self._needs(), self._varying_room or ()))) and all(
            now(need) <= room.get(key, -1) for key, need in extra.items()
        ):
            return False
        for key, need in ({buffer: buffer.nbytes for buffer in self._buffers} | extra).items():
            if now(need) > self._page:
                self.forget()
                raise Unsupported(
                    f"a kernel's buffer takes {now(need):,} bytes, and the device allocates {self._page:,} at most"
                )
            spare = now(need) // _SPARE if varies(need) and not is_first else 0
            room[key] = max(room.get(key, 0), now(need), min(now(need) + spare, self._page))
        self._varying_room = [room[buffer] for buffer in self._varying]
        self._place()
        return True

    def forget(self) -> None:
        """Let the next `fit` take no more than it needs, as after memory has run out."""
        self._room, self._varying_room = {}, None

    def _place(self) -> None:
        blocks = {key: Buffer("temporary", UINT8, nbytes) for key, nbytes in self._room.items()}
        levels = [[blocks[buffer] for buffer in level] for level in self._used]
        level_of = {kernel: level for kernels, level in zip(self._levels, levels, strict=True) for kernel in kernels}
        for key, block in blocks.items():
            if isinstance(key, tuple):
                level_of[key[0]].append(block)
        lasting = [blocks[buffer] for buffer in self._lasting]
        self.size, offsets = plan_memory([lasting, *levels, lasting], self._alignment, self._page)
        self.offsets = {key: offsets[block] for key, block in blocks.items()}


def _temporaries(kernel: Kernel) -> list[Buffer]:
    buffers = (*kernel.reads(), *(write.place.buffer for write in kernel.writes))
    return [buffer for buffer in buffers if buffer.role == "temporary"]
