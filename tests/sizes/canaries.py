"""Finding writes outside a plan's buffers, and reads of what it has not written.

Before each call the engines' working memory is filled with a pattern that reads as NaN. Afterwards, every byte that
belongs to no buffer at the present sizes must still hold it.
"""

import contextlib

import numpy as np

from devfw import kit

PATTERN, MARGIN = 0xFF, 256


def assert_untouched(memory, arena):
    free = np.ones(len(memory), bool)
    for key, offset in arena.offsets.items():
        free[offset : offset + (arena._room[key] if isinstance(key, tuple) else kit.now(key.nbytes))] = False
    assert (memory[free] == PATTERN).all(), f"a stray write at byte {np.flatnonzero(free & (memory != PATTERN))[0]}"


class _PaddedNumpy:
    """Gives the CPU's plan outputs that have a margin on both sides."""

    def __init__(self):
        self.blocks = []

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        self.blocks.append(np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize + 2 * MARGIN, PATTERN, np.uint8))
        return self.blocks[-1][MARGIN:-MARGIN].view(dtype).reshape(shape)


def _watch_cpu(patch, watched):
    from devfw_cpu import plan

    def run(self, inputs, run=plan.Plan.run):
        memory, padded = self._workspace.take(self._arena.size).array, _PaddedNumpy()
        memory[:] = PATTERN
        with patch.context() as inner:
            inner.setattr(plan, "np", padded)
            outputs = run(self, inputs)
        assert_untouched(memory, self._arena)
        assert all((block[:MARGIN] == PATTERN).all() and (block[-MARGIN:] == PATTERN).all() for block in padded.blocks)
        watched.append(self)
        return outputs

    patch.setattr(plan.Plan, "run", run)


def _watch_vulkan(patch, watched):
    from devfw_vulkan.driver.transfer import download, upload
    from devfw_vulkan.plan import Plan

    def execute(self, inputs, on_device=False, execute=Plan.execute):
        place, memory = self.placement, self.placement.take()
        pages = [*memory.device.regions, *memory.outbox.regions]
        upload(self._device, [(page, lambda page=page: np.full(page.size, PATTERN, np.uint8)) for page in pages])
        outputs = execute(self, inputs, on_device)
        for space, arena in ((memory.device, place._arena), (memory.outbox, place._outbox)):
            if space.regions:
                assert_untouched(np.concatenate([download(self._device, page) for page in space.regions]), arena)
        watched.append(self)
        return outputs

    patch.setattr(Plan, "execute", execute)


@contextlib.contextmanager
def watching(kind, monkeypatch):
    """Gives the list of the plans that were watched, once for each call."""
    watched = []
    with monkeypatch.context() as patch:
        if watch := {"cpu": _watch_cpu, "vulkan": _watch_vulkan}.get(kind):
            watch(patch, watched)
        yield watched
