"""Spreading work that releases the GIL over the cores."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. The first error, or Ctrl-C, stops the work and is raised once no thread is at it.

    `concurrent.futures` refuses work after the main thread has ended, which is just when many servers' threads run.
    """
    pending = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                position, item = pending.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # With no more threads to be had, the caller does the rest.
            for _ in range(min(len(pending), os.cpu_count() or 1) - 1):
                helper = threading.Thread(target=work, name="devfw-worker")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(results))]
