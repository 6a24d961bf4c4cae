"""Timing calls, the same way in every tool and benchmark."""

import statistics
import time
from collections.abc import Callable

_MEASURING_SECONDS = 3.0


def median_seconds(call: Callable[[], object], *, warm_up: float = 2.0, calls: int = 60) -> float:
    """The median of up to `calls` calls. The warm-up is by time: a GPU takes seconds to reach its full clock."""
    start = time.perf_counter()
    call()
    while time.perf_counter() - start < warm_up:
        call()
    times: list[float] = []
    while len(times) < calls and (len(times) < 3 or sum(times) < _MEASURING_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
