import threading

import pytest

from devfw.support.parallel import parallel_map


def test_results_keep_their_order():
    assert parallel_map(str, range(500)) == [str(number) for number in range(500)]
    assert parallel_map(str, []) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_work_and_leaves_no_thread(error):
    started = []

    def fail(item):
        started.append(item)
        raise error

    with pytest.raises(error):
        parallel_map(fail, range(10_000))
    assert len(started) < 10_000
    assert "devfw-worker" not in [thread.name for thread in threading.enumerate()]


def test_it_works_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert parallel_map(abs, [-1, -2, -3]) == [1, 2, 3]
