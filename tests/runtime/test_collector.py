"""However pauses overlap, the garbage collector ends as the user had it."""

import gc
import itertools
import os
import weakref

import pytest

from devfw.runtime import collector


class Cycle:
    def __init__(self):
        self.itself = self


def collects():
    """Whether the collector comes by itself."""
    gc.collect(0)
    witness = weakref.ref(Cycle())
    held = [Cycle() for _ in range(10_000)]
    return bool(held) and witness() is None


@pytest.fixture(autouse=True)
def _as_it_was():
    threshold = gc.get_threshold()
    yield
    gc.enable()
    gc.set_threshold(*threshold)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_pauses_may_end_in_any_order(order):
    gc.set_threshold(500, 11, 12)
    pauses = [collector.paused() for _ in order]
    for pause in pauses:
        pause.__enter__()
    assert not collects()
    for position in order:
        pauses[position].__exit__(None, None, None)
    assert collects() and gc.get_threshold()[:2] == (500, 11)


def test_a_pause_that_begins_as_another_ends_leaves_the_collector_running(monkeypatch):
    first, get_threshold = collector.paused(), gc.get_threshold
    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "get_threshold", lambda: (get_threshold(), first.__exit__(None, None, None))[0])
        with collector.paused():
            pass
    assert collects()


def test_a_user_may_turn_the_collector_off_meanwhile():
    with collector.paused():
        gc.disable()
    assert not collects()
    gc.enable()
    assert collects()


def test_an_error_ends_the_pause():
    with pytest.raises(KeyError), collector.paused():
        raise KeyError
    assert collects()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("enabled", [True, False])
def test_a_child_forked_during_a_pause_has_the_collector_as_the_user_had_it(enabled):
    (gc.enable if enabled else gc.disable)()
    with collector.paused():
        child = os.fork() or os._exit(collects() != enabled)
    assert os.waitpid(child, 0)[1] == 0
